"""Starts the engine in a worker, and stops the whole server if that can't be done.

BentoML's supervisor would restart a failing worker for ever, so the worker tells it to give up.
"""

import atexit
import ipaddress
import logging
import os
import signal
import sys
from pathlib import Path

import psutil

from api.catalog import cards
from engine.engine import Engine
from engine.errors import ModelUnavailable
from engine.loading import FolderLoader
from engine.specs import ModelSpec
from kobento.launch import ANNOUNCE_URL
from settings import Settings, SettingsError, read_settings

logger = logging.getLogger(__name__)

_SUPERVISOR = "_KOBENTO_SUPERVISOR_PID"


def settings_or_exit() -> Settings:
    try:
        settings = read_settings()
        settings.models()
    except SettingsError as error:
        sys.exit(f"Error: {error}")
    return settings


def listen_for_failure() -> None:
    """In the supervisor, before it starts the workers."""

    def give_up(*_: object) -> None:
        atexit.register(os._exit, 1)  # an orderly stop would otherwise exit with 0
        signal.raise_signal(signal.SIGTERM)

    os.environ[_SUPERVISOR] = str(os.getpid())
    signal.signal(signal.SIGUSR1, give_up)


def _fetch(spec: ModelSpec) -> Path:
    from converters.sources import folder_to_serve  # the supervisor never needs it

    return folder_to_serve(spec.source, spec.name, spec.trust_remote_code)


def build_engine(settings: Settings) -> Engine:
    for package in ("api", "converters", "engine", "runners"):
        logging.getLogger(package).setLevel(logging.INFO)
    loader = FolderLoader(_fetch, settings.runner_options())
    return Engine(settings.models(), loader, settings.policy())


async def start_or_stop(engine: Engine) -> None:
    _warn_if_exposed()
    try:
        await engine.start()
    except ModelUnavailable:  # the engine has logged why
        if _SUPERVISOR in os.environ:
            os.kill(int(os.environ[_SUPERVISOR]), signal.SIGUSR1)
    else:
        if url := os.environ.get(ANNOUNCE_URL):
            print(_welcome(engine, url), flush=True)


def _warn_if_exposed() -> None:
    """BentoML hands a worker its socket, not its address."""
    listening = [c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    if not read_settings().api_key and any(not ipaddress.ip_address(address).is_loopback for address in listening):
        logger.warning(
            "Listening beyond loopback with no key: anyone who can reach this port can use it. Set KOBENTO_API_KEY."
        )


def _welcome(engine: Engine, url: str) -> str:
    width = max(len(slot.spec.name) for slot in engine.slots)
    models = [
        f"  {card.id:{width}}  "
        + (f"{card.runner} runner, {card.device}, {card.dtype}" if card.loaded else "loads on first use")
        for card in cards(engine)
    ]
    key = ' -H "Authorization: Bearer $KOBENTO_API_KEY"' if read_settings().api_key else ""
    request = (
        f"  curl -N {url}/generate{key} -H 'Content-Type: application/json' -d '{{\"prompt\": \"What is a bento?\"}}'"
    )
    return "\n".join(["", f"Kobento is ready at {url}", "", *models, "", "Try:", request, ""])
