"""This module lists the middleware round every route, outermost first."""

from typing import Any

from starlette.middleware.cors import CORSMiddleware

from kobento.server.app import PATHS, app
from kobento.server.middleware.exchange import ExchangeMiddleware
from kobento.server.middleware.guard import Guard
from kobento.server.middleware.origins import OriginGuard
from kobento.server.middleware.private_names import BentoMLPatches
from kobento.server.middleware.uploads import BODY_SECONDS
from kobento.server.ui.gateway import PageGateway
from kobento.settings import Settings


def add_middleware(service: Any, settings: Settings) -> None:
    key = settings.api_key.get_secret_value() if settings.api_key else None
    origins = [origin.rstrip("/") for origin in _listed(settings.cors_origins or "*")]
    body_seconds = min(BODY_SECONDS, settings.wait_seconds)
    service.add_asgi_middleware(BentoMLPatches, known_paths=PATHS)
    if not key:
        hosts = _listed(settings.allowed_hosts)
        service.add_asgi_middleware(OriginGuard, allowed_hosts=hosts, checks_origins=not settings.cors_origins)
    service.add_asgi_middleware(
        CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
    )
    service.add_asgi_middleware(Guard, api_key=key, open_metrics=settings.open_metrics, body_seconds=body_seconds)
    service.add_asgi_middleware(PageGateway, engine=lambda: app.state.engine, needs_key=bool(key))
    service.add_asgi_middleware(ExchangeMiddleware)


def _listed(text: str) -> list[str]:
    """Returns the items of a setting, which commas or spaces separate."""
    return text.replace(",", " ").split()
