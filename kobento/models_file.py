"""This module reads the models to serve, from a models.yaml or from bare SOURCEs."""

import difflib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import SamplingParams
from kobento.engine.specs import HUMAN_FORMAT, ROUTES, ModelSpec
from kobento.errors import SettingsError
from kobento.runners.base import MOST_PICTURE_TOKENS
from kobento.runners.files.gguf_parts import model_of

MAX_FILE_BYTES = 1 << 20

# What vLLM, llama.cpp, Ollama, TGI and transformers call our keys.
_OTHER_NAMES = {
    "context": ("max_model_len", "ctx_size", "n_ctx", "num_ctx", "context_length", "context_size", "max_total_tokens"),
    "source": ("model", "model_id", "model_path", "model_name_or_path", "path", "hf_repo", "repo", "from"),
    "name": ("served_model_name", "model_name", "id"),
    "aliases": ("alias",),
    "base": ("base_model", "base_model_name", "base_model_name_or_path"),
    "weights": ("dtype", "torch_dtype", "quantization", "quantize", "precision"),
    "system_prompt": ("system",),
    "chat_template": ("template", "chat_template_file"),
    "defaults": ("parameters", "options", "sampling_params", "generation_config", "override_generation_config"),
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "num_predict", "n_predict"),
    "max_image_tokens": ("image_max_tokens", "max_soft_tokens"),
    "repetition_penalty": ("repeat_penalty",),
    "temperature": ("temp",),
    "stop": ("stop_sequences", "stop_strings"),
}
_OUR_NAME = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names}
_KEYS = [field.name for field in fields(ModelSpec)]
_DEFAULTS = [field.name for field in fields(SamplingParams) if field.name != "n"]  # most routes give one answer


def anchor(source: str, folder: Path) -> str:
    """Returns a SOURCE that is a path as an absolute one, from `folder`, and any other as it is.

    `owner/name` is a path only if it exists.
    """
    path = folder / os.path.expanduser(source)
    is_path = source.startswith((".", "/", "~")) or source.endswith((".jld2", ".gguf")) or source.count("/") > 1
    if source.startswith(("bento:", "hf.co/", "huggingface.co/")) or "://" in source:
        return source
    if os.path.exists(path) or (is_path and "@" not in source):
        return os.path.abspath(path)  # not resolved: a symlink keeps its name and its neighbours
    return source


def spec_for(source: str) -> ModelSpec:
    """Returns the spec of a model that is named after its source."""
    source = anchor(source, Path.cwd())
    path = Path(source)
    if not path.is_absolute():
        name = source.split(":")[1] if source.startswith("bento:") else source.partition("@")[0]
        return ModelSpec(name, source)
    if path.name == "best_model.jld2":
        name = path.parent.name
    else:
        name = model_of(path.name) or path.name.removesuffix(".jld2")
    return ModelSpec(name or "model", source)


class _ModelsFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    models: Annotated[list[ModelSpec], Field(min_length=1)]


class _NoRepeatedKeys(yaml.SafeLoader):
    """This loader refuses a repeated key, or a forgotten dash would let one model silently replace another."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_models(file: Path) -> list[ModelSpec]:
    file = file.expanduser().absolute()
    with _explained(str(file)):
        if file.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{file} is larger than the limit of 1 MB for a settings file.")
        content = yaml.load(file.read_bytes(), _NoRepeatedKeys)
        if not isinstance(content, dict):
            raise SettingsError(f"{file} must have a `models:` list, whose entries each have a name and a source.")
        return distinct(_validated(content, file.parent), str(file))


def overridden(specs: list[ModelSpec], keys: dict[str, Any]) -> list[ModelSpec]:
    """Returns the specs with these keys of the settings file set. A name, aliases and routes go to the first alone."""
    shared = {key: value for key, value in keys.items() if key not in ("name", "aliases", "routes")}
    entries = [asdict(specs[0]) | keys, *(asdict(spec) | shared for spec in specs[1:])]
    with _explained(""):
        return distinct(_validated({"models": entries}, Path.cwd()), "the settings")


def _validated(content: dict[str, Any], folder: Path) -> list[ModelSpec]:
    return [_resolved(spec, folder) for spec in _ModelsFile.model_validate(content).models]


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """Turns a failure to read or validate settings into a SettingsError. `where` is their file, or is empty."""
    try:
        yield
    except OSError as error:
        raise SettingsError(f"{error.filename} can't be read: {error.strerror}.") from error
    except ValidationError as error:
        problem = _describe(error)
        if where:
            raise SettingsError(f"{where}: {problem}") from error
        raise SettingsError(problem.partition(".")[2]) from error  # without "models[N].", as there is no file
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SettingsError(f"{where}, line {line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{where}: {' '.join(str(error).split())}".removeprefix(": ")) from error


def _describe(error: ValidationError) -> str:
    """Describes one problem and its place. A mistyped key comes first, since it also shows up as a missing one."""
    problems = error.errors()
    unknown_keys = [
        problem for problem in problems if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    ]
    *parents, key = (unknown_keys or problems)[0]["loc"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in (*parents, key)).lstrip(".")
    if not unknown_keys:
        return f"{where}: {problems[0]['msg']}."
    if not parents and _our_name(str(key)) in _KEYS:
        return f"{where}: unknown key {key!r}. Did you mean {_our_name(str(key))!r}, in an entry of `models:`?"
    if parents and _our_name(str(key)) in _DEFAULTS:
        return f"{where}: unknown key {key!r}. Did you mean {_our_name(str(key))!r}, under `defaults:`?"
    return f"{where}: {unknown('key', str(key), _KEYS if parents else ['models'])}"


def _our_name(word: str) -> str:
    """Returns Kobento's name for a key that may be another tool's."""
    word = word.lower().replace("-", "_")
    return _OUR_NAME.get(word, word)


def unknown(kind: str, word: str, known: list[str]) -> str:
    """Returns the message for an unknown word, which suggests the closest known one."""
    closest = difflib.get_close_matches(_our_name(word), known, n=1, cutoff=0)[0]
    return f"unknown {kind} {word!r}. Did you mean {closest!r}?"


def template_file(template: str | None, folder: Path) -> Path | None:
    """Returns the file that a `chat_template` setting names, or None if the setting is no path."""
    if not template or template == HUMAN_FORMAT or "{" in template:
        return None
    return folder / Path(template).expanduser()


def _resolved(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Returns the spec with its values checked, and its paths taken from the settings file's folder."""
    for kind, words, known in (("default", spec.defaults, _DEFAULTS), ("route", spec.routes, list(ROUTES))):
        if unknown_words := [word for word in words if word not in known]:
            raise ValueError(f"{spec.name}: {unknown(kind, unknown_words[0], known)}")
    if not spec.name.strip() or not spec.source.strip() or (spec.context is not None and spec.context < 2):
        raise ValueError(f"{spec.name!r} needs a name, a source and, if it has a context, one of at least 2.")
    if not 1 <= spec.max_image_tokens <= MOST_PICTURE_TOKENS:
        raise ValueError(f"the max_image_tokens of {spec.name} must be from 1 to {MOST_PICTURE_TOKENS:,}.")
    try:
        sampling = TypeAdapter(SamplingParams).validate_python(spec.defaults)
    except (ValidationError, InvalidRequest) as error:
        problem = _describe(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"the defaults of {spec.name}: {problem}") from error
    template = spec.chat_template
    if file := template_file(template, folder):
        template = file.read_text(encoding="utf-8-sig")
    defaults = {name: getattr(sampling, name) for name in spec.defaults}
    source = anchor(spec.source.strip(), folder)
    base = spec.base and anchor(spec.base.strip(), folder)
    return replace(spec, source=source, base=base, chat_template=template, defaults=defaults)


def distinct(specs: list[ModelSpec], where: str) -> list[ModelSpec]:
    """Returns the specs, or raises SettingsError if two of them share a name, an alias or a route."""
    claims: Counter[str] = Counter()
    for spec in specs:
        claims.update({spec.name, *spec.aliases, *spec.routes})
    if repeated := [claim for claim, count in claims.items() if count > 1]:
        raise SettingsError(f"Two models in {where} both have {repeated[0]!r} as their name, an alias or a route.")
    return specs
