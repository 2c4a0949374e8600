"""One validated settings model: the environment, and the models that it or a YAML file names."""

import difflib
import math
import os
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import psutil
import yaml
from pydantic import BaseModel, ConfigDict, Field, SecretStr, TypeAdapter, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from engine.engine import Policy
from engine.errors import InvalidRequest
from engine.generation import Deadlines
from engine.requests import Sampling
from engine.specs import HUMAN_FORMAT, ROUTES, ModelSpec, Weights
from runners.base import CACHE_HOME, RunnerOptions

BUNDLE = Path(__file__).parent
JULIAGPT_NAME = "juliagpt-philosophy"
MAX_FILE_BYTES = 1 << 20
MEGABYTE = 1 << 20

Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=24 * 60 * 60)]


class SettingsError(Exception):
    """The message names the setting and what is wrong with it."""


def _cgroup(file: str) -> list[int]:
    """The numbers in a cgroup v2 limit, or none if there is no limit."""
    try:
        return [int(word) for word in (Path("/sys/fs/cgroup") / file).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    return min(cores, math.ceil(quota[0] / quota[1])) if (quota := _cgroup("cpu.max")) else cores


def usable_megabytes() -> int:
    return int(min([psutil.virtual_memory().total, *_cgroup("memory.max")]) // MEGABYTE)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KOBENTO_", env_ignore_empty=True, protected_namespaces=())

    sources: list[str] = []
    model_id: str | None = Field(default=None, validation_alias="MODEL_ID")
    hf_repo: str | None = Field(default=None, validation_alias="HF_REPO")
    config: Path | None = None
    cpu_threads: Annotated[Positive, Field(le=256)] = Field(
        default_factory=usable_cores, validation_alias="CPU_THREADS"
    )
    gpus: Annotated[int, Field(ge=0)] = 1
    weights: Weights = "auto"
    kv_cache_mb: Positive = Field(default_factory=lambda: min(4096, usable_megabytes() // 4))
    memory_mb: Positive = Field(default_factory=lambda: usable_megabytes() * 3 // 4)
    idle_seconds: Seconds | None = None
    park_seconds: Seconds | None = None
    gpu_kv_fraction: Annotated[float, Field(gt=0, lt=1)] = RunnerOptions.gpu_kv_fraction
    speculation: bool = True
    max_requests: Positive = Policy.max_requests
    wait_seconds: Seconds = Deadlines.waiting
    generate_seconds: Seconds = Deadlines.generating
    api_key: SecretStr | None = None
    open_metrics: bool = False
    cors_origins: str = "*"

    def runner_options(self) -> RunnerOptions:
        return RunnerOptions(
            self.weights,
            self.cpu_threads,
            self.kv_cache_mb * MEGABYTE,
            CACHE_HOME,
            self.speculation,
            self.gpu_kv_fraction,
        )

    def policy(self) -> Policy:
        deadlines = Deadlines(self.wait_seconds, self.generate_seconds)
        return Policy(self.memory_mb * MEGABYTE, self.idle_seconds, self.park_seconds, self.max_requests, deadlines)

    def models(self) -> list[ModelSpec]:
        """The first is the default."""
        if sources := self.sources or list(filter(None, [self.model_id])):
            return _distinct([spec_for(source) for source in sources], "the sources")
        if self.hf_repo:
            return [ModelSpec(JULIAGPT_NAME, anchor(self.hf_repo, Path.cwd()))]
        return read_models(self.config or BUNDLE / "models.yaml")


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise SettingsError(f"{name if name.isupper() else f'KOBENTO_{name.upper()}'}: {problem['msg']}.") from error
    except ValueError as error:  # the only variable that is parsed as JSON
        raise SettingsError("KOBENTO_SOURCES: it must be a JSON list.") from error


def anchor(source: str, folder: Path) -> str:
    """A SOURCE that is a path becomes absolute. `owner/name` is a path only if it exists."""
    path = folder / os.path.expanduser(source)
    is_path = source.startswith((".", "/", "~")) or source.endswith((".jld2", ".gguf")) or source.count("/") > 1
    if source.startswith("bento:") or not (os.path.exists(path) or (is_path and "@" not in source)):
        return source
    return os.path.abspath(path)  # not resolved: a symlink keeps its name and its neighbours


def spec_for(source: str) -> ModelSpec:
    """A model that is named after its source."""
    source = anchor(source, Path.cwd())
    if not (path := Path(source)).is_absolute():
        return ModelSpec(source.split(":")[1] if source.startswith("bento:") else source.partition("@")[0], source)
    name = path.parent.name if path.name == "best_model.jld2" else path.name.removesuffix(".jld2")
    return ModelSpec(name or "model", source)


class _ModelsFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    models: Annotated[list[ModelSpec], Field(min_length=1)]


class _NoRepeatedKeys(yaml.SafeLoader):
    """A forgotten dash would otherwise let one model silently replace another."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_models(file: Path) -> list[ModelSpec]:
    file = file.expanduser().absolute()
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{file} is larger than the limit of 1 MB for a settings file.")
        content = yaml.load(file.read_bytes(), _NoRepeatedKeys)
        if not isinstance(content, dict):
            raise SettingsError(f"{file} must have a `models:` list, whose entries each have a name and a source.")
        specs = [_resolved(spec, file.parent) for spec in _ModelsFile.model_validate(content).models]
    except OSError as error:
        raise SettingsError(f"{error.filename} can't be read: {error.strerror}.") from error
    except ValidationError as error:
        raise SettingsError(f"{file}: {_describe(error)}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SettingsError(f"{file}, line {line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{file}: {' '.join(str(error).split())}") from error
    return _distinct(specs, str(file))


def _describe(error: ValidationError) -> str:
    """A mistyped key comes first, since it also shows up as a missing one."""
    problems = error.errors()
    unknown = [problem for problem in problems if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")]
    *parents, key = (unknown or problems)[0]["loc"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in (*parents, key)).lstrip(".")
    if not unknown:
        return f"{where}: {problems[0]['msg']}."
    return (
        f"{where}: {_unknown('key', str(key), [field.name for field in fields(ModelSpec)] if parents else ['models'])}"
    )


def _unknown(kind: str, word: str, known: list[str]) -> str:
    return f"unknown {kind} {word!r}. Did you mean {difflib.get_close_matches(word.lower(), known, 1, 0)[0]!r}?"


def _resolved(spec: ModelSpec, folder: Path) -> ModelSpec:
    """With its values checked, and its paths taken from the settings file's folder."""
    options = [field.name for field in fields(Sampling) if field.name != "n"]  # most routes have room for one answer
    for kind, words, known in (("default", spec.defaults, options), ("route", spec.routes, list(ROUTES))):
        if strange := [word for word in words if word not in known]:
            raise ValueError(f"{spec.name}: {_unknown(kind, strange[0], known)}")
    if not spec.name.strip() or not spec.source.strip() or (spec.context is not None and spec.context < 2):
        raise ValueError(f"{spec.name!r} needs a name, a source and, if it has a context, one of at least 2.")
    try:
        sampling = TypeAdapter(Sampling).validate_python(spec.defaults)
    except (ValidationError, InvalidRequest) as error:
        problem = _describe(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"the defaults of {spec.name}: {problem}") from error
    template = spec.chat_template
    if template and template != HUMAN_FORMAT and "{" not in template:
        template = (folder / Path(template).expanduser()).read_text(encoding="utf-8-sig")
    defaults = {name: getattr(sampling, name) for name in spec.defaults}
    return replace(spec, source=anchor(spec.source.strip(), folder), chat_template=template, defaults=defaults)


def _distinct(specs: list[ModelSpec], where: str) -> list[ModelSpec]:
    claims = Counter(claim for spec in specs for claim in {spec.name, *spec.aliases, *spec.routes})
    if repeated := [claim for claim, count in claims.items() if count > 1]:
        raise SettingsError(f"Two models in {where} both have {repeated[0]!r} as their name, an alias or a route.")
    return specs
