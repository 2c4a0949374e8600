"""`kobento build` makes a Bento that carries exact model versions, and a models.yaml that names them."""

import contextlib
import shutil
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import bentoml
import yaml
from bentoml.exceptions import BentoMLException
from pydantic import ValidationError

from kobento.bundle import BUNDLE, PACKAGE
from kobento.converters import sources, store
from kobento.converters.conversion import ImportOptions
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError, SettingsError
from kobento.image import WHEELS, BuildArguments
from kobento.runners.files.versions import read_one_version
from kobento.settings import read_settings


def build_bento(given: list[str], name: str, torch: str, flavour: str | None, base_image: str) -> None:
    wheel = Path(torch).expanduser().absolute() if torch and "://" not in torch else None
    if wheel and not (wheel.is_file() and wheel.suffix == ".whl"):
        raise SettingsError(f"--torch must be a .whl file or an index's URL, and {torch} is neither.")
    try:
        arguments = BuildArguments.model_validate(
            {"torch": wheel.name if wheel else torch, "flavour": flavour, "base_image": base_image}
        )
    except ValidationError as error:
        raise SettingsError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
    specs = _pinned(given)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # BentoML builds only from here
        folder = _assemble(Path(scratch), specs, wheel)
        try:
            bento = bentoml.bentos.build_bentofile(
                name=name, build_ctx=str(folder), args=arguments.model_dump(exclude_none=True)
            )
        except (BentoMLException, ValueError) as error:
            raise SettingsError(f"BentoML can't build it: {error}") from error
    print(f"Built {bento.tag}, with {', '.join(spec.source for spec in specs)}")
    print(f"Serve it with: bentoml serve {bento.tag}\nMake an image: bentoml containerize {bento.tag}")


def _pinned(given: list[str]) -> list[ModelSpec]:
    """Imports the models, and returns their specs with exact versions in the store as their sources.

    A model that fails is left out with a warning, unless it is the default or was given on the command line.
    """
    settings = read_settings()
    specs = settings.model_copy(update={"sources": given or settings.sources}).models()
    pinned = []
    for spec in specs:
        try:
            entry = _imported(spec)
            pinned.append(replace(spec, source=f"{sources.STORE_PREFIX}{entry.tag}", base=None))
        except ModelError as error:
            if given or spec is specs[0]:
                raise
            print(f"Warning: {spec.name} is left out. {error}", file=sys.stderr)
    return pinned


def _imported(spec: ModelSpec) -> store.Entry:
    if spec.source.startswith(sources.STORE_PREFIX):
        return store.get(spec.source.removeprefix(sources.STORE_PREFIX))
    options = ImportOptions(base=spec.base, trust_remote_code=spec.trust_remote_code)
    return read_one_version(lambda: store.find_or_save(spec.name, sources.find(spec.source, options)))


def _assemble(folder: Path, specs: list[ModelSpec], wheel: Path | None) -> Path:
    """Fills `folder` with what the Bento is built from, and returns it.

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
    models = [{key: value for key, value in asdict(spec).items() if value} for spec in specs]
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
    tags = sorted({spec.source.removeprefix(sources.STORE_PREFIX) for spec in specs})
    (folder / "bentofile.yaml").write_text(yaml.safe_dump(bentofile | {"models": tags}))
    return folder
