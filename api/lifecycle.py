"""Starts the engine in a worker, and stops the whole server if that can't be done.

BentoML's supervisor would restart a failing worker for ever, so the worker tells it to give up.
"""

import atexit
import ctypes
import gc
import ipaddress
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import psutil
from pydantic import ValidationError

from api.catalog import cards
from engine.engine import Engine
from engine.errors import ModelUnavailable
from engine.loading import FolderLoader
from engine.specs import ModelSpec
from kobento.launch import ANNOUNCE_URL
from settings import Settings, SettingsError, read_settings

logger = logging.getLogger(__name__)

_SUPERVISOR = "_KOBENTO_SUPERVISOR_PID"
_PR_SET_PDEATHSIG = 1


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


def _is_not_about_a_bad_body(record: logging.LogRecord) -> bool:
    """BentoML logs a traceback for one, with the client's text in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], ValidationError))


def _follow_supervisor() -> None:
    """A worker would go on serving after its supervisor is killed."""
    if sys.platform == "linux" and _SUPERVISOR in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def take_own_gpu(worker: int) -> None:
    """BentoML shows every worker all the service's cards. This must come before torch looks for them."""
    if len(visible := os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[(worker - 1) % len(visible)]


def build_engine(settings: Settings) -> Engine:
    for package in ("api", "converters", "engine", "runners"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("opentelemetry.sdk.trace").setLevel(logging.ERROR)  # it warns whenever a client hangs up
    for handler in logging.getLogger("bentoml").handlers:
        handler.addFilter(_is_not_about_a_bad_body)
    if not settings.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _follow_supervisor()
    specs = [replace(spec, weights=spec.weights or settings.weights) for spec in settings.models()]
    return Engine(specs, FolderLoader(_fetch, replace(settings.runner_options(), models=len(specs))), settings.policy())


async def start_or_stop(engine: Engine) -> None:
    _warn_if_exposed()
    gc.disable()  # the imports make a million objects that stay for good: scanning them would slow every start and step
    try:
        await engine.start()
    except ModelUnavailable:  # the engine has logged why
        if _SUPERVISOR in os.environ:
            os.kill(int(os.environ[_SUPERVISOR]), signal.SIGUSR1)
    else:
        if url := os.environ.get(ANNOUNCE_URL):
            print(_welcome(engine, url), flush=True)
    finally:
        gc.freeze()
        gc.enable()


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
