"""`kobento serve` checks what it was given, and then hands this process over to `bentoml serve`."""

import contextlib
import json
import os
import re
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from kobento.bundle import BUNDLE
from kobento.cli.server_flags import ServerFlags
from kobento.converters.bases import STARTED_IN
from kobento.engine.specs import ModelSpec
from kobento.errors import SettingsError
from kobento.models_file import anchor, template_file
from kobento.settings import Settings, read_settings

SERVICE = "kobento.service:Kobento"
DRAIN_SECONDS = 30  # how long running streams may go on after SIGTERM or Ctrl-C
_ADAPTER = re.compile(r"[^=]+=.+|\{.*", re.DOTALL)


def free_address(host: str, port: int) -> str:
    """Returns the host as an IP address, which is all that BentoML takes, after checking that the port is free."""
    try:
        # The lowest family is IPv4, so that comes first if the host has both kinds of address.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SettingsError(f"Can't listen on {host}:{port}: {reason}. Choose another --port or --host.") from error
    return str(address[0])


def split_adapters(sources: list[str], lora_modules: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the true sources, and the adapters' paths by their names.

    vLLM's --lora-modules takes several values, and all but its first arrive among the sources.
    """
    more = [word for word in sources if lora_modules and _ADAPTER.fullmatch(word) and not os.path.exists(word)]
    adapters = [_adapter(word) for word in (*lora_modules, *more)]
    if len(dict(adapters)) < len(adapters):
        raise SettingsError("Two of --lora-modules have the same name.")
    return [word for word in sources if word not in more], dict(adapters)


def _adapter(word: str) -> tuple[str, str]:
    """Returns the name and the path in one value of --lora-modules."""
    with contextlib.suppress(ValueError, KeyError):
        if word.startswith("{"):
            module = json.loads(word)
            return str(module["name"]), str(module["path"])
        if _ADAPTER.fullmatch(word):
            name, _, path = word.partition("=")
            return name, path
    raise SettingsError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path, and {word!r} is neither.")


def settings_from(sources: list[str], flags: ServerFlags, keys: dict[str, Any]) -> Settings:
    """Returns the settings for `serve` or `build`. The command line comes before the environment."""
    sources, adapters = split_adapters(sources, flags.lora_modules or [])
    if sources and flags.config:
        raise SettingsError("Give either SOURCE or --config. A settings file names its own sources.")
    if flags.api_key == "":
        raise SettingsError("--api-key is empty, which would leave the server open.")
    settings = read_settings(
        sources=sources or None, api_key=flags.api_key, lora_modules=adapters or None, watch=flags.watch or None
    )
    if flags.config:  # a flag comes before every variable that names models
        only_the_file = {"config": flags.config, "sources": [], "model_id": None, "hf_repo": None}
        settings = settings.model_copy(update=only_the_file)
    settings.overrides |= keys
    if flags.served_model_name:
        settings.overrides |= {"name": flags.served_model_name[0], "aliases": flags.served_model_name[1:]}
    return settings


def is_required(spec: ModelSpec, specs: list[ModelSpec], settings: Settings) -> bool:
    """Whether the command fails if this model does. The later models of a settings file may fail alone."""
    return bool(settings.sources) or spec is specs[0] or spec.name in settings.lora_modules


def launch(settings: Settings, host: str, port: int) -> NoReturn:
    """Checks the models, and replaces this process with the server."""
    _use_a_home_that_opens()
    specs = settings.models()
    address = free_address(host, port)
    for spec in specs:
        if is_required(spec, specs, settings):
            settings.loader().check(spec, loads_next=spec is specs[0])

    environment = os.environ | _environment(settings)
    command = [sys.executable, "-m", "bentoml", "serve", SERVICE, "--host", address, "--port", str(port)]
    command += ["--timeout-graceful-shutdown", str(DRAIN_SECONDS)]
    os.chdir(BUNDLE)  # BentoML imports from its folder, and reads the bentofile there
    os.execve(sys.executable, command, environment)


def _use_a_home_that_opens() -> None:
    """Makes BentoML's folders, or points BENTOML_HOME at a temporary folder if they can't be made.

    BentoML makes these folders before it runs any of Kobento. Only a model that needs converting uses them.
    """
    home = Path(os.path.expandvars(os.environ.get("BENTOML_HOME", "~/bentoml"))).expanduser()
    try:
        for name in ("bentos", "models", "envs", "tmp"):
            (home / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"BENTOML_HOME, {home}, can't be written: {error.strerror}."
        if any(home.glob("models/*")):
            raise SettingsError(f"{problem} BentoML needs the folder {name} in it.") from error
        try:
            os.environ["BENTOML_HOME"] = tempfile.mkdtemp(prefix="kobento-home-")
        except OSError:
            raise SettingsError(f"{problem} Nor can a temporary folder.") from error
        print(f"{problem} This server uses {os.environ['BENTOML_HOME']} instead.", file=sys.stderr, flush=True)


def _environment(settings: Settings) -> dict[str, str]:
    """Returns the variables that carry the settings to the server.

    The server runs in another folder, so every path that the user gave is made absolute here.
    """
    here = Path.cwd()
    overrides = settings.overrides
    if file := template_file(overrides.get("chat_template"), here):
        overrides = overrides | {"chat_template": str(file)}
    if base := overrides.get("base"):
        overrides = overrides | {"base": anchor(base, here)}
    folders = {name: os.environ.get(name) for name in ("BENTOML_HOME", "HF_HOME", "XDG_CACHE_HOME")}
    paths = folders | {"KOBENTO_CONFIG": settings.config}
    absolute_paths = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path}
    return absolute_paths | {
        STARTED_IN: str(here),
        "MODEL_ID": anchor(settings.model_id, here) if settings.model_id else "",
        "HF_REPO": anchor(settings.hf_repo, here) if settings.hf_repo else "",
        "KOBENTO_SOURCES": json.dumps([anchor(source, here) for source in settings.sources]),
        "KOBENTO_LORA_MODULES": json.dumps({name: anchor(path, here) for name, path in settings.lora_modules.items()}),
        "KOBENTO_WATCH": str(settings.watch),
        "KOBENTO_OVERRIDES": json.dumps(overrides),
        "KOBENTO_API_KEY": settings.api_key.get_secret_value() if settings.api_key else "",
    }
