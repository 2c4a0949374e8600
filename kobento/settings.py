"""The settings are one validated model of the environment, with the models that it or a YAML file names."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, JsonConfigSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from kobento.bundle import BUNDLE
from kobento.engine.models.loading import FolderLoader
from kobento.engine.models.memory import MEGABYTE, SMALLEST_KV_CACHE, MemoryBudget
from kobento.engine.serving.async_engine import Policy
from kobento.engine.serving.generation import Deadlines
from kobento.engine.specs import ModelSpec, Weights
from kobento.errors import SettingsError
from kobento.machine import RUNTIME_MEGABYTES, allowed_cores, usable_cores, usable_megabytes
from kobento.models_file import anchor, distinct, overridden, read_models, spec_for
from kobento.runners.base import CACHE_HOME, AdapterFolders, RunnerOptions
from kobento.runners.pooling.kinds import Kind

if TYPE_CHECKING:
    from kobento.converters.conversion import ImportOptions

logger = logging.getLogger(__name__)

BUILT_WITH = "built_with.json"  # in a Bento, the settings that `kobento build` was run with
JULIAGPT_NAME = "juliagpt-philosophy"

Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=24 * 60 * 60)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KOBENTO_", env_ignore_empty=True, protected_namespaces=())

    sources: list[str] = []
    model_id: str | None = Field(default=None, validation_alias="MODEL_ID")
    hf_repo: str | None = Field(default=None, validation_alias="HF_REPO")
    config: Path | None = None
    lora_modules: dict[str, str] = {}
    watch: bool = False
    overrides: dict[str, Any] = {}
    cpu_threads: Annotated[Positive, Field(le=256)] = Field(
        default_factory=usable_cores, validation_alias="CPU_THREADS"
    )
    gpus: Annotated[int, Field(ge=0)] = 1
    weights: Weights = "auto"
    kv_cache_mb: Positive | None = None
    memory_mb: Positive | None = None
    cache_mb: Annotated[int, Field(ge=0)] = 16 * 1024
    idle_seconds: Seconds | None = None
    park_seconds: Seconds | None = None
    gpu_kv_fraction: Annotated[float, Field(gt=0, lt=1)] = RunnerOptions.gpu_kv_fraction
    speculation: bool = True
    max_requests: Positive = Policy.max_requests
    wait_seconds: Seconds = Deadlines.waiting
    generate_seconds: Seconds = Deadlines.generating
    api_key: SecretStr | None = None
    open_metrics: bool = False
    cors_origins: str = ""
    allowed_hosts: str = ""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Returns where settings come from. The first source that has a setting decides it."""
        return init_settings, env_settings, JsonConfigSettingsSource(settings_cls, BUNDLE / BUILT_WITH)

    @field_validator("api_key")
    @classmethod
    def _stripped(cls, key: SecretStr | None) -> SecretStr | None:
        """Strips the key of whitespace, since a secrets file ends with a new line."""
        if key and not key.get_secret_value().strip():
            raise ValueError("it is only whitespace, which would leave the server open")
        return key and SecretStr(key.get_secret_value().strip())

    def runner_options(self) -> RunnerOptions:
        from kobento.runners.files.cache import Cache  # BentoML's supervisor never needs it

        threads = min(self.cpu_threads, allowed_cores())  # more would only wait for each other
        if threads < self.cpu_threads:
            logger.warning(
                "CPU_THREADS is %d, but only %d cores are allowed, so that many run.", self.cpu_threads, threads
            )
        return RunnerOptions(
            weights=self.weights,
            threads=threads,
            cache=Cache(CACHE_HOME, self.cache_mb * MEGABYTE),
            speculate=self.speculation,
            gpu_kv_fraction=self.gpu_kv_fraction,
            use_gpu=self.gpus > 0,
        )

    def memory_budget(self) -> MemoryBudget:
        """Returns what the runtime leaves of the memory. A higher limit on weights from the user raises that."""
        total = max(usable_megabytes() - RUNTIME_MEGABYTES, usable_megabytes() // 2) * MEGABYTE
        weights = self.memory_mb * MEGABYTE if self.memory_mb else total - SMALLEST_KV_CACHE
        return MemoryBudget(
            total=max(total, weights + SMALLEST_KV_CACHE),
            weights=weights,
            kv_cache=self.kv_cache_mb * MEGABYTE if self.kv_cache_mb else None,
        )

    def loader(self, models: int = 1) -> FolderLoader:
        return FolderLoader(
            self._fetch, self._kind_of, replace(self.runner_options(), models=models), self.memory_budget()
        )

    def import_options(self, spec: ModelSpec) -> "ImportOptions":
        from kobento.converters.conversion import ImportOptions  # BentoML's supervisor never needs it

        return ImportOptions(base=spec.base, trust_remote_code=spec.trust_remote_code, last_saved=self.watch)

    def _fetch(self, spec: ModelSpec, *, merge: bool, reloading: bool) -> Path | AdapterFolders:
        from kobento.converters.sources import folder_to_serve

        options = replace(self.import_options(spec), provisional=self.watch or reloading)
        return folder_to_serve(spec.source, spec.name, options, merge=merge, verify=reloading)

    def _kind_of(self, spec: ModelSpec) -> Kind:
        from kobento.converters.sources import kind_of

        return kind_of(spec.source, spec.base)

    def policy(self) -> Policy:
        return Policy(
            idle_seconds=self.idle_seconds,
            park_seconds=self.park_seconds,
            max_requests=self.max_requests,
            deadlines=Deadlines(waiting=self.wait_seconds, generating=self.generate_seconds),
        )

    def models(self) -> list[ModelSpec]:
        """Returns the models to serve. The first is the default."""
        named = self.sources or self.model_id or self.hf_repo or self.config
        specs = self._listed_models() if named or not self.lora_modules else []
        base = specs[0].source if self.sources or self.model_id else None  # adapters go on the first model, as in vLLM
        specs += [ModelSpec(name, anchor(path, Path.cwd()), base=base) for name, path in self.lora_modules.items()]
        return overridden(specs, self.overrides) if self.overrides or self.lora_modules else specs

    def model_called(self, word: str, keys: dict[str, Any]) -> ModelSpec:
        """Returns the model that has this name or alias, or else the model of this SOURCE, with the `keys` set.

        A file or folder of that name comes before a model that has another source.
        """
        spec = spec_for(word)
        try:
            named = [listed for listed in self.models() if word in (listed.name, *listed.aliases)]
        except SettingsError:
            if "/" not in spec.source and ":" not in spec.source:
                raise
            named = []  # a path, a Hub id or a store entry needs no settings file
        if named and (named[0].source == spec.source or not Path(spec.source).is_absolute()):
            spec = named[0]
        return overridden([spec], keys)[0]

    def _listed_models(self) -> list[ModelSpec]:
        if self.sources:
            return distinct([spec_for(source) for source in self.sources], "the sources")
        if self.model_id:
            return [spec_for(self.model_id)]
        if self.hf_repo:
            return [ModelSpec(JULIAGPT_NAME, anchor(self.hf_repo, Path.cwd()))]
        return read_models(self.config or BUNDLE / "models.yaml")


def variable_of(name: str) -> str:
    """Returns the environment variable of a setting, given its field's name or the variable itself."""
    field = Settings.model_fields.get(name)
    if field and field.validation_alias:
        return str(field.validation_alias)
    return name if name.isupper() else f"KOBENTO_{name.upper()}"


def read_settings(**given: Any) -> Settings:
    """Returns the settings, or raises SettingsError. What is given, and not None, comes before the environment."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        variable = variable_of(str(problem["loc"][0]))
        raise SettingsError(f"{variable}: {problem['msg'].removeprefix('Value error, ')}.") from error
    except ValueError as error:  # from the variables that are parsed as JSON
        name = next((name for name in ("sources", "lora_modules") if f'"{name}"' in str(error)), "overrides")
        kind = "list" if name == "sources" else "object"
        raise SettingsError(f"KOBENTO_{name.upper()}: it must be a JSON {kind}.") from error
