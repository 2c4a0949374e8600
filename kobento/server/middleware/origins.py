"""This module keeps the web pages that a user visits away from their server, when it has no key.

A page can call a local address from its own origin. It can also point its own host name at 127.0.0.1, which is called
DNS rebinding. The browser then takes the server for the page's own, and only the Host header shows the difference.
"""

import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kobento.protocol.errors import ForeignHost, ForeignOrigin
from kobento.server.errors import error_response

# Electron, Tauri and VS Code with its relatives give their windows these. No page on the web can have one.
_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
_LOCALHOST = ("localhost", "*.localhost")
_HOST_OF_CONTAINERS = ("host.docker.internal", "host.containers.internal")  # their requests can arrive on loopback
_PRIVATE_DOMAINS = ("*.local", "*.localdomain", "*.internal", "*.lan", "*.home", "*.home.arpa", "*.ts.net")


class OriginGuard:
    """This middleware refuses foreign host names on loopback, and foreign pages that call a private address."""

    def __init__(self, app: ASGIApp, allowed_hosts: Sequence[str], checks_origins: bool) -> None:
        """`checks_origins` is false once the user has listed the origins to allow, which leaves them to CORS."""
        self._app = app
        self._own_names = [*_LOCALHOST, *_HOST_OF_CONTAINERS, host_name(socket.gethostname())]
        self._allowed_names = list(map(host_name, allowed_hosts))
        self._checks_origins = checks_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        answer = error_response(scope["path"], refusal) if refusal else self._app
        await answer(scope, receive, send)

    def _refusal(self, scope: Scope) -> ForeignHost | ForeignOrigin | None:
        headers = Headers(scope=scope)
        host = host_name(headers.get("host", "localhost"))
        # A proxy's requests may come on loopback too, but under a name that the user has allowed.
        is_direct = _came_on_loopback(scope) and not _matches(host, self._allowed_names)
        if is_direct and not (_address(host) or _matches(host, self._own_names)):
            return ForeignHost(
                f"This server has no key, so on loopback it doesn't answer to the host name {host!r:.100}. "
                "Add that name to KOBENTO_ALLOWED_HOSTS, or set KOBENTO_API_KEY."
            )
        origin = _calling_origin(headers) if self._checks_origins else None
        if origin is not None and (is_direct or _is_private(host)) and _is_foreign(origin, headers):
            return ForeignOrigin(
                f"This server has no key, so it doesn't answer a web page at {origin!r:.100}. "
                "Add that origin to KOBENTO_CORS_ORIGINS, or set KOBENTO_API_KEY."
            )
        return None


def host_name(text: str) -> str:
    """Returns the name or address in a Host header or a URL, in lower case. It is empty if there is none."""
    try:
        return (urlsplit(text if "//" in text else f"//{text}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _calling_origin(headers: Headers) -> str | None:
    """Returns the origin of the page that made the request, or None if there is none to check.

    A browser names no origin for a picture or a script, so the referrer stands in. It names none for a link either,
    which anyone may follow.
    """
    if "origin" in headers:
        return headers["origin"]
    is_embedded = headers.get("sec-fetch-mode") == "no-cors" and headers.get("sec-fetch-site") == "cross-site"
    return headers.get("referer", "null") if is_embedded else None


def _is_foreign(origin: str, headers: Headers) -> bool:
    """Whether the origin is neither this server's own, nor on this machine, nor a desktop app's."""
    if headers.get("sec-fetch-site") == "same-origin":  # the browser's own word, for when a proxy has changed Host
        return False
    scheme, _, authority = origin.lower().partition("://")
    if scheme not in ("http", "https"):
        return scheme not in _DESKTOP_SCHEMES
    name = host_name(origin)
    address = _address(name)
    is_local = (address.is_loopback or address.is_unspecified) if address else _matches(name, _LOCALHOST)
    return not is_local and authority != headers.get("host", "").lower()


def _is_private(host: str) -> bool:
    """Whether the host is an address or a name that the public internet doesn't have."""
    if address := _address(host):
        return not address.is_global
    return "." not in host or _matches(host, (*_LOCALHOST, *_PRIVATE_DOMAINS))


def _came_on_loopback(scope: Scope) -> bool:
    own_address, _ = scope.get("server") or ("", None)
    address = _address(own_address)
    return bool(address and address.is_loopback)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns the host as an IP address, or None if it is a name. An IPv4 address inside an IPv6 one is unwrapped."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
