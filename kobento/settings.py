"""One validated settings model: the environment, and the models that it or a YAML file names."""

import math
import os
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from kobento.bundle import BUNDLE
from kobento.engine.serving.async_engine import Policy
from kobento.engine.serving.generation import Deadlines
from kobento.engine.specs import ModelSpec, Weights
from kobento.errors import SettingsError
from kobento.models_file import anchor, distinct, read_models, spec_for
from kobento.runners.base import CACHE_HOME, RunnerOptions

ANNOUNCE_URL = "_KOBENTO_URL"  # `kobento serve` sets it, and the worker prints it once the default model can answer
JULIAGPT_NAME = "juliagpt-philosophy"
MEGABYTE = 1 << 20

Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=24 * 60 * 60)]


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
            return distinct([spec_for(source) for source in sources], "the sources")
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
