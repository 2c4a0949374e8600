"""Hands this process over to `bentoml serve`, run on the bundle."""

import json
import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

from kobento.bundle import BUNDLE

SERVICE = "kobento.service:Kobento"
DRAIN_SECONDS = 30  # how long running streams may go on after SIGTERM or Ctrl-C


class LaunchError(Exception):
    pass


def free_address(host: str, port: int) -> str:
    """The host as an IP address, which is all that BentoML takes."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise LaunchError(f"Can't listen on {host}:{port}: {reason}. Choose another --port or --host.") from error
    return str(address[0])


def model_environment(sources: list[str]) -> dict[str, str]:
    """The server runs in the bundle's folder, so every path that the user gave is made absolute here."""
    from kobento.models_file import anchor
    from kobento.settings import read_settings

    settings = read_settings()
    here = Path.cwd()
    named = {"MODEL_ID": settings.model_id, "HF_REPO": settings.hf_repo}
    environment = {name: anchor(source, here) for name, source in named.items() if source}
    if sources := sources or settings.sources:
        environment["KOBENTO_SOURCES"] = json.dumps([anchor(source, here) for source in sources])
    if settings.config:
        environment["KOBENTO_CONFIG"] = str(settings.config.expanduser().absolute())
    folders = ("BENTOML_HOME", "HF_HOME", "XDG_CACHE_HOME")
    return environment | {
        name: str(Path(os.environ[name]).expanduser().absolute()) for name in folders if os.environ.get(name)
    }


def serve(sources: list[str], host: str, port: int) -> NoReturn:
    from kobento.settings import ANNOUNCE_URL

    environment = model_environment(sources)
    address = free_address(host, port)
    shown = "127.0.0.1" if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    command = [sys.executable, "-m", "bentoml", "serve", SERVICE, "--host", address, "--port", str(port)]
    command += ["--timeout-graceful-shutdown", str(DRAIN_SECONDS)]
    os.chdir(BUNDLE)
    os.execve(sys.executable, command, os.environ | environment | {ANNOUNCE_URL: f"http://{shown}:{port}"})
