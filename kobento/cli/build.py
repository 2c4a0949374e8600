"""`kobento build` makes a Bento that serves what `kobento serve` would: the same versions, with the same settings."""

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import bentoml
import yaml
from bentoml.exceptions import BentoMLException
from pydantic import TypeAdapter, ValidationError

from kobento.bundle import BUNDLE, PACKAGE, PREPARED
from kobento.cli.models import Row, megabytes, print_table
from kobento.cli.pinning import PinnedModel, pin_models, write_prepared
from kobento.cli.server_flags import DEFAULT_PORT, ServerFlags
from kobento.converters import store
from kobento.engine.specs import ModelSpec
from kobento.errors import SettingsError
from kobento.image import WHEELS, BuildArguments
from kobento.settings import BUILT_WITH, Settings, variable_of

# The Bento's models.yaml takes the place of these settings.
_CHOOSING_MODELS = {"sources", "model_id", "hf_repo", "config", "lora_modules", "overrides", "watch"}
# Those of these settings that are set go into the Bento. The others belong to a machine, or say who may call it.
_CARRIED = {
    "weights",
    "gpus",
    "kv_cache_mb",
    "gpu_kv_fraction",
    "speculation",
    "idle_seconds",
    "park_seconds",
    "max_requests",
    "wait_seconds",
    "generate_seconds",
}


def build_bento(
    settings: Settings, flags: ServerFlags, name: str, torch: str, flavour: str | None, base_image: str
) -> None:
    wheel = Path(torch).expanduser().absolute() if torch and "://" not in torch else None
    if wheel and not (wheel.is_file() and wheel.suffix == ".whl"):
        raise SettingsError(f"--torch must be a .whl file or an index's URL, and {torch} is neither.")
    try:
        arguments = BuildArguments.model_validate(
            {"torch": wheel.name if wheel else torch, "flavour": flavour, "base_image": base_image}
        )
    except ValidationError as error:
        raise SettingsError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
    models = pin_models(settings)
    specs = [model.spec for model in models]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _assemble(folder, models, wheel)
        _write_settings(folder, specs, settings)
        write_prepared(specs, settings, folder / PREPARED.name)
        tag = _build(folder, name, arguments)
    _print_contents(tag, models, settings)
    _print_next_commands(tag, settings, flags)


def _assemble(folder: Path, models: list[PinnedModel], wheel: Path | None) -> None:
    """Fills `folder` with the Bento's code, and a bentofile that lists its entries of the store.

    It copies only Kobento's own files, so nothing of the user's, such as a .env, can end up in the Bento.
    """
    bentofile = yaml.safe_load((BUNDLE / "bentofile.yaml").read_bytes())
    shutil.copytree(PACKAGE, folder / "kobento", ignore=shutil.ignore_patterns("__pycache__", "_bundle"))
    for name in ("runners", "converters", "service.py"):  # as in a checkout
        shutil.move(folder / "kobento" / name, folder)
    shutil.copy(BUNDLE / "constraints.txt", folder)
    if wheel:
        (folder / WHEELS).mkdir()
        shutil.copy(wheel, folder / WHEELS)
    bentofile["include"].append(f"/{BUILT_WITH}")
    bentofile["models"] = list(_entries_of(models))
    (folder / "bentofile.yaml").write_text(yaml.safe_dump(bentofile))


def _entries_of(models: list[PinnedModel]) -> dict[str, store.Entry]:
    """Returns the entries that the models need, once each, by their tags."""
    entries = {}
    for model in models:
        for entry in filter(None, (model.base, model.entry)):
            entries[entry.tag] = entry
    return entries


def _carried(settings: Settings) -> dict[str, object]:
    """Returns the settings that go into the Bento, where they are the defaults of their variables.

    A flag's precision is among them, so that KOBENTO_WEIGHTS can still change it where the Bento runs.
    """
    carried = settings.model_dump(mode="json", include=_CARRIED & settings.model_fields_set)
    if weights := settings.overrides.get("weights"):
        carried["weights"] = weights
    return carried


def _write_settings(folder: Path, specs: list[ModelSpec], settings: Settings) -> None:
    """Writes the Bento's models.yaml, and the defaults of its variables."""
    # Only a model that names its own precision keeps one. The others follow KOBENTO_WEIGHTS where the Bento runs.
    with_own_weights = set()
    if not settings.overrides.get("weights"):
        with_own_weights = {spec.name for spec in settings.models() if spec.weights}
    listed = TypeAdapter(list[ModelSpec]).dump_python(specs, mode="json", exclude_defaults=True)
    for keys in listed:
        if keys["name"] not in with_own_weights:
            del keys["weights"]
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": listed}, sort_keys=False))
    (folder / BUILT_WITH).write_text(json.dumps(_carried(settings)))


def _build(folder: Path, name: str, arguments: BuildArguments) -> str:
    """Has BentoML build the folder, and returns the Bento's tag.

    BentoML imports the service in this process, so the environment is first made to name the Bento's models.
    """
    for setting in _CHOOSING_MODELS:
        os.environ.pop(variable_of(setting), None)
    os.environ[variable_of("config")] = str(folder / "models.yaml")
    try:
        with contextlib.chdir(folder):  # BentoML builds only from here
            bento = bentoml.bentos.build_bentofile(
                name=name, build_ctx=str(folder), args=arguments.model_dump(exclude_none=True)
            )
    except (BentoMLException, ValueError) as error:
        raise SettingsError(f"BentoML can't build it: {error}") from error
    return str(bento.tag)


def _print_contents(tag: str, models: list[PinnedModel], settings: Settings) -> None:
    entries = _entries_of(models)
    total = sum(store.size_of(entry.folder) for entry in entries.values())
    print(f"Built {tag}, with {megabytes(total)} of models.\n")
    rows: list[Row] = []
    for model in models:
        kind = f"adapter on {model.base.tag}" if model.base else model.entry.metadata["kind"]
        size = megabytes(store.size_of(model.entry.folder))
        rows.append((model.spec.name, model.precision, size, model.entry.tag, kind))
    served_tags = {model.entry.tag for model in models}
    for entry in entries.values():
        if entry.tag not in served_tags:
            rows.append(("(a base)", "", megabytes(store.size_of(entry.folder)), entry.tag, entry.metadata["kind"]))
    print_table(("MODEL", "PRECISION", "FILES", "ENTRY", "KIND"), rows)
    print()

    if carried := _carried(settings):
        variables = " ".join(f"{variable_of(setting)}={value}" for setting, value in carried.items())
        print(f"Unless they are set where it runs, it has {variables}")
    if left_out := settings.model_fields_set - _CARRIED - _CHOOSING_MODELS:
        print(f"These are not in the Bento, so set them where it runs: {', '.join(sorted(map(variable_of, left_out)))}")
    if settings.watch:
        print("A Bento's models never change, so it has the weights that were saved last, and watches nothing.")


def _print_next_commands(tag: str, settings: Settings, flags: ServerFlags) -> None:
    key = "KOBENTO_API_KEY=... " if settings.api_key else ""
    host = "127.0.0.1" if flags.host == "localhost" else flags.host  # BentoML takes only an IP address
    port = "" if flags.port == DEFAULT_PORT else f" --port {flags.port}"
    print(f"Serve it with: {key}bentoml serve {tag} --host {shlex.quote(host)}{port}")
    print(f"Make an image: bentoml containerize {tag}")
