"""The key, a proxy in front, and what the page doesn't serve."""

import contextlib

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.testclient import TestClient

from kobento.server.ui.gateway import PageGateway
from tests.page.visitor import LOST_CONNECTION
from tests.server.process import Server
from tests.server.proxy import nginx
from tests.support import DEMO

pytestmark = pytest.mark.slow

KEY = "sésame 123"


def julia(folder, key="", port=None):
    folder.mkdir(exist_ok=True)
    return Server(folder, port=port, MODEL_ID=DEMO, CPU_THREADS=1, KOBENTO_API_KEY=key)


def test_a_long_chat_outlasts_a_restart_and_a_key_that_is_set_meanwhile_is_asked_for(visit, tmp_path):
    with julia(tmp_path) as server:
        visitor = visit(server.url)
        visitor.expect_errors(f"{LOST_CONNECTION}|status of 401|On the screen")
        visitor.write(visitor.box, "")
        for count in range(1, 31):
            visitor.page.keyboard.type("a\n")
            answers = visitor.wait_for_answers(count)
    alert = visitor.page.get_by_role("alert")
    with julia(tmp_path, KEY, server.port):
        visitor.send("the good")
        visitor.sign_in("wrong")
        expect(alert).to_have_text("That key is not right.")
    visitor.sign_in(KEY)
    expect(alert).to_have_text("The server can't be reached. Try again.")
    with julia(tmp_path, KEY, server.port):
        visitor.sign_in(KEY)
        assert visitor.wait_for_answers(30) == answers
        expect(visitor.box).to_have_value("the good")
        visitor.button("Send").click()
        answers = visitor.wait_for_answers(31)
        visitor.page.reload()
        assert visitor.wait_for_answers(31) == answers
        assert "run-history" not in visitor.stored()


def test_signing_in_to_two_replicas_behind_nginx_with_https(visit, tmp_path):
    replicas = [julia(tmp_path / name, KEY) for name in "ab"]
    with nginx(tmp_path, replicas, https=True) as url:
        with contextlib.ExitStack() as running:
            for replica in replicas:
                running.enter_context(replica)
            visitor, late = visit(url), visit(url)
            for each in (visitor, late):
                each.expect_errors(LOST_CONNECTION)
            visitor.sign_in(KEY)
            for count in range(1, 5):
                visitor.send("the nature of", Max_tokens=8)
                visitor.wait_for_answers(count)
            [cookie] = visitor.page.context.cookies()
            assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Strict")
            assert visitor.details("curl")[0].startswith(f"curl {url}/v1/chat/completions")
        late.sign_in(KEY)
        expect(late.page.get_by_role("alert")).to_have_text("The server is not available (status 502). Try again.")
        visitor.send("the good")
        expect(visitor.page.get_by_text("Connection to the server was lost")).to_be_visible()


def test_two_servers_on_one_host_keep_their_own_sign_ins_which_open_the_docs(visit, tmp_path):
    servers = julia(tmp_path / "a", "first"), julia(tmp_path / "b", "second")
    with servers[0] as first, servers[1] as second:
        docs = visit(f"{first.url}/docs")
        docs.sign_in("first")
        docs.button("Authorize").click()
        docs.write(docs.page.get_by_label("auth-bearer-value"), "first")
        docs.button("Apply credentials").click()
        docs.button("Close").click()

        visitor = visit(second.url, beside=docs)
        visitor.sign_in("second")
        expect(visitor.slider("Max tokens")).to_be_enabled()

        docs.page.get_by_text("/v1/chat/completions", exact=True).click()
        expect(docs.page.locator(".responses-table")).to_contain_text("chat.completion")
        docs.button("Try it out").click()
        docs.button("Execute").click()
        expect(docs.page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")

        visitor.button("Sign out").click()
        expect(visitor.page.get_by_label("API key")).to_be_visible()
        statuses = [visitor.page.request.get(f"{server.url}/openapi.json").status for server in servers]
        assert statuses == [200, 401]


def test_a_page_that_failed_to_start_is_tried_again():
    faults = [MemoryError()]

    def engine():
        """Building the page asks nothing of an engine."""
        if faults:
            raise faults.pop()

    with TestClient(PageGateway(Starlette(), engine, needs_key=False), raise_server_exceptions=False) as client:
        assert [client.get("/config").status_code for _ in range(2)] == [500, 200]


@pytest.mark.parametrize(
    "path", ["/gradio_api/file=service.py", "/gradio_api/proxy=x", "/static/%2e%2e/routes.py", "/file=service.py"]
)
def test_the_page_serves_no_files_and_takes_no_uploads(path, server):
    assert server.http.get(path).status_code == 404
    assert server.http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 415
    assert "site-packages" not in server.http.get("/config").text
