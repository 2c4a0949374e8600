"""This module builds and starts the engine in a worker."""

import gc
import ipaddress
import json
import logging
import os
import sys
from dataclasses import replace

import psutil

from kobento.engine.errors import ModelUnavailable
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.errors import SettingsError
from kobento.server.process import supervisor
from kobento.server.routes.models import card_of
from kobento.settings import Settings, read_settings

logger = logging.getLogger(__name__)

# The path and the body that the welcome suggests, for each kind of model.
_FIRST_REQUESTS = {
    "generation": ("/generate", {"prompt": "What is a bento?"}),
    "embedding": ("/v1/embeddings", {"input": "A lunch in a box."}),
    "reranking": ("/v1/rerank", {"query": "What is a bento?", "documents": ["A small boat.", "A lunch in a box."]}),
    "classification": ("/classify", {"input": "What a fine lunch!"}),
}


def settings_or_exit() -> Settings:
    try:
        settings = read_settings()
        settings.models()
    except SettingsError as error:
        sys.exit(f"Error: {error}")
    return settings


def take_own_gpu(worker: int, gpus: int) -> None:
    """Hides all GPUs but this worker's own, or all of them if `gpus` is 0.

    BentoML shows every worker all the service's cards, and numbers workers from 1. This must come before torch looks
    for the cards.
    """
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(visible) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[(worker - 1) % len(visible)]


def build_engine(settings: Settings) -> AsyncEngine:
    specs = [replace(spec, weights=spec.weights or settings.weights) for spec in settings.models()]
    return AsyncEngine(specs, settings.loader(len(specs)), settings.policy())


async def start_or_stop(engine: AsyncEngine, has_key: bool) -> None:
    """Starts the engine and prints the welcome, or stops the whole server if the engine's model can't be loaded."""
    addresses = _listening_addresses()
    _warn_if_exposed(addresses, has_key)
    gc.disable()  # the imports make a million objects that stay for good: scanning them would slow every start and step
    try:
        await engine.start()
    except ModelUnavailable:  # the engine has logged why
        supervisor.report_failure()
    else:
        if addresses:
            print(_welcome(engine, _url_of(*addresses[0]), has_key), flush=True)
    finally:
        gc.freeze()
        gc.enable()


def _listening_addresses() -> list[tuple[str, int]]:
    """Returns the hosts and ports that this worker listens on. BentoML hands it a socket, and not its address."""
    connections = psutil.Process().net_connections("tcp")
    return [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]


def _url_of(host: str, port: int) -> str:
    """Returns the URL by which this machine reaches the server."""
    scheme = "https" if "--ssl-certfile" in sys.argv else "http"  # BentoML passes its flag on to the worker
    if host in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    elif ":" in host:  # IPv6
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


def _warn_if_exposed(addresses: list[tuple[str, int]], has_key: bool) -> None:
    """Warns if the server listens beyond loopback with no key."""
    if not has_key and any(not ipaddress.ip_address(host).is_loopback for host, _ in addresses):
        logger.warning(
            "Listening beyond loopback with no key: anyone who can reach this port can use it. Set KOBENTO_API_KEY."
        )


def _welcome(engine: AsyncEngine, url: str, has_key: bool) -> str:
    width = max(len(served.spec.name) for served in engine.models)
    models = []
    for card in map(card_of, engine.models):
        state = f"{card.runner} runner, {card.device}, {card.dtype}" if card.loaded else "loads on first use"
        models.append(f"  {card.id:{width}}  {state}")
    key = ' -H "Authorization: Bearer $KOBENTO_API_KEY"' if has_key else ""
    path, body = _FIRST_REQUESTS[engine.models[0].kind or "generation"]
    request = f"  curl -N {url}{path}{key} -H 'Content-Type: application/json' -d '{json.dumps(body)}'"
    return "\n".join(["", f"Kobento is ready at {url}", "", *models, "", "Try:", request, ""])
