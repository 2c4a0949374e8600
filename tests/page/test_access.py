"""The key, a proxy in front, and what the page doesn't serve."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.server.process import Server
from tests.server.proxy import nginx
from tests.support import DEMO

pytestmark = pytest.mark.slow

KEY = "sésame 123"


def julia(folder, key="", port=None):
    folder.mkdir(exist_ok=True)
    return Server(folder, port=port, MODEL_ID=DEMO, CPU_THREADS=1, KOBENTO_API_KEY=key)


def test_a_key_that_is_set_while_the_page_is_open_is_asked_for(visit, tmp_path):
    with julia(tmp_path) as server:
        visitor = visit(server.url)
        visitor.send("the nature of")
        answers = visitor.wait_for_answers(1)
    alert = visitor.page.get_by_role("alert")
    with julia(tmp_path, KEY, server.port):
        visitor.send("the good")
        visitor.sign_in("wrong")
        expect(alert).to_have_text("That key is not right.")
    visitor.sign_in(KEY)
    expect(alert).to_have_text("The server can't be reached. Try again.")
    with julia(tmp_path, KEY, server.port):
        visitor.sign_in(KEY)
        assert visitor.wait_for_answers(1) == answers
        expect(visitor.box).to_have_value("the good")
        visitor.button("Send").click()
        visitor.wait_for_answers(2)


def test_signing_in_to_two_replicas_behind_nginx_with_https(visit, tmp_path):
    replicas = [julia(tmp_path / name, KEY) for name in "ab"]
    with nginx(tmp_path, replicas, https=True) as url:
        with contextlib.ExitStack() as running:
            for replica in replicas:
                running.enter_context(replica)
            visitor, late = visit(url), visit(url)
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


@pytest.mark.parametrize("visit", ["desktop"], indirect=True)
def test_swagger_needs_no_other_host(server, visit):
    expect(visit(f"{server.url}/docs").page.get_by_text("/chat/completions").first).to_be_visible()


@pytest.mark.parametrize(
    "path", ["/gradio_api/file=service.py", "/gradio_api/proxy=x", "/static/%2e%2e/routes.py", "/file=service.py"]
)
def test_the_page_serves_no_files_and_takes_no_uploads(path, server):
    assert server.http.get(path).status_code == 404
    assert server.http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 415
    assert "site-packages" not in server.http.get("/config").text
