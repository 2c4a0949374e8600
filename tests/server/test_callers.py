"""Who may call a server that has no key, who may command its supervisor, and what an upload may hold."""

import contextlib
import select
import socket
import stat
from pathlib import Path

import psutil
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from kobento.server.middleware.origins import OriginGuard
from tests.server.conftest import PUBLIC_HOST
from tests.server.process import Server, until
from tests.support import DEMO, user

CHAT = "/v1/chat/completions"
HI = {"messages": [user("Hi")], "max_tokens": 1}
FOREIGN = "https://site.example"


def refusal(server, **headers):
    """The setting that the refusal names, or None if the request is answered."""
    reply = server.http.post(CHAT, json=HI, headers={name.replace("_", "-"): value for name, value in headers.items()})
    if reply.status_code == 200:
        return None
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (403, None)
    return next(name for name in ("KOBENTO_CORS_ORIGINS", "KOBENTO_ALLOWED_HOSTS") if name in reply.text)


@pytest.mark.parametrize(
    "origin",
    [
        FOREIGN,
        "null",
        "http://localhost.site.example",
        "http://127.0.0.1.site.example",
        "http://192.168.1.7:3000",
        "chrome-extension://abcdef",
        "http://[",
    ],
)
def test_a_foreign_origin_is_refused(origin, five):
    assert refusal(five, origin=origin) == "KOBENTO_CORS_ORIGINS"


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:5173",
        "https://localhost",
        "http://127.0.0.1:8080",
        "http://[::1]:8080",
        "http://tauri.localhost",
        "tauri://localhost",
        "app://obsidian.md",
        "vscode-webview://1a2b",
        "vscode-file://vscode-app",
        "file://",
    ],
)
def test_local_pages_and_desktop_apps_may_call(origin, five):
    reply = five.http.post(CHAT, json=HI, headers={"origin": origin})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")


@pytest.mark.parametrize("host", ["192.168.1.5:3000", "100.64.0.9", "[fd00::5]:3000", "0.0.0.0:3000", "desk:3000"])
def test_at_a_private_address_only_the_servers_own_origin_may_call(host, five):
    assert refusal(five, host=host, origin=f"http://{host}") is None
    assert refusal(five, host=host, origin=FOREIGN) == "KOBENTO_CORS_ORIGINS"


def test_the_page_works_behind_a_proxy_that_changes_the_host(five):
    assert refusal(five, origin=f"https://{PUBLIC_HOST}", sec_fetch_site="same-origin") is None


@pytest.mark.parametrize("host", ["site.example:3000", "localhost.site.example", "127.0.0.1.site.example", "x", "["])
def test_a_foreign_host_is_refused_on_loopback_whatever_the_origin(host, five):
    rebound = {"origin": f"http://{host}", "sec_fetch_site": "same-origin"}
    assert refusal(five, host=host) == refusal(five, host=host, **rebound) == "KOBENTO_ALLOWED_HOSTS"


@pytest.mark.parametrize("host", ["LOCALHOST.:3000", "host.docker.internal:3000", socket.gethostname()])
def test_the_machines_own_names_are_not_foreign(host, five):
    assert refusal(five, host=host) is None
    assert refusal(five, host=host, origin=FOREIGN) == "KOBENTO_CORS_ORIGINS"


@pytest.mark.parametrize("host", [PUBLIC_HOST, "a.tunnel.example:443"])
def test_on_a_public_name_that_is_allowed_any_origin_may_call(host, five):
    assert refusal(five, host=host, origin=FOREIGN) is None


@pytest.mark.parametrize(("host", "status"), [("me.hf.space", 200), ("nas.local", 403), ("localhost", 403)])
def test_beyond_loopback_any_host_is_answered_and_a_private_one_keeps_pages_out(host, status):
    """As in a container. The client calls the guard in this process, and opens no connection."""
    client = TestClient(OriginGuard(Response(), [], checks_origins=True), base_url="http://172.17.0.2")
    assert client.get("/", headers={"host": host}).status_code == 200
    assert client.get("/", headers={"host": host, "origin": FOREIGN}).status_code == status


@pytest.mark.parametrize(
    "path", [CHAT, "/generate", "/v1/models", "/v1/models/mira/reload", "/metrics", "/config", "/"]
)
def test_no_route_or_method_is_left_out(path, five):
    embedded = {"sec-fetch-mode": "no-cors", "sec-fetch-site": "cross-site"}
    for headers in ({"origin": FOREIGN, "access-control-request-method": "POST"}, {"host": "site.example"}, embedded):
        assert {five.http.request(m, path, headers=headers).status_code for m in ("GET", "POST", "OPTIONS")} == {403}


def test_a_link_from_another_site_may_be_followed(five):
    headers = {"sec-fetch-mode": "navigate", "sec-fetch-site": "cross-site", "referer": FOREIGN}
    assert five.http.get("/docs", headers=headers).status_code == 200


def test_a_key_takes_the_place_of_both_checks(guarded):
    assert refusal(guarded, host="site.example", origin=FOREIGN) is None


def test_the_supervisor_listens_only_where_its_owner_can_reach_it(five):
    sockets = [each for process in five.processes() for each in process.net_connections("all")]
    assert {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN} == {five.port}
    paths = {Path(each.laddr) for each in sockets if each.family == socket.AF_UNIX and each.laddr}
    assert len(paths) == 2
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o700}


@contextlib.contextmanager
def unfinished_upload(server, size):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head.encode() + b" " * size)
        yield connection


def test_stalled_uploads_hold_a_bounded_total_and_keep_nobody_out(five):
    assert refusal(five) is None
    before = five.worker().memory_info().rss
    with contextlib.ExitStack() as stack:
        uploads = [stack.enter_context(unfinished_upload(five, 4_000_000)) for _ in range(100)]
        until(lambda: len(select.select(uploads, [], [], 0)[0]) >= 100 - 33)  # the limit of 128 MiB holds 33
        assert uploads[0].recv(100).startswith(b"HTTP/1.1 429")
        assert five.worker().memory_info().rss - before < (128 + 86) << 20
        assert five.http.post(CHAT, json=HI | {"user": "x" * 4_000_000}).status_code == 200


def test_a_body_has_a_deadline_and_listed_origins_may_call(tmp_path):
    with Server(tmp_path, MODEL_ID=DEMO, KOBENTO_WAIT_SECONDS=3, KOBENTO_CORS_ORIGINS=FOREIGN) as server:
        with unfinished_upload(server, 10) as upload:
            reply = upload.makefile("rb").read()  # which ends when the server hangs up
        assert reply.startswith(b"HTTP/1.1 408") and b"limit of 3 s" in reply
        assert refusal(server, origin=FOREIGN) is None
        assert refusal(server, host="site.example") == "KOBENTO_ALLOWED_HOSTS"
