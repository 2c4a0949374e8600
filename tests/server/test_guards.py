"""The key, the limits, hang-ups, logs and metrics."""

import contextlib
import json
import re
import resource
import socket

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode

from kobento.protocol.json_body import MAX_BODY_BYTES
from tests.server.conftest import KEY
from tests.server.documented import assert_documented
from tests.server.process import until
from tests.support import ROOT, user

CHAT = "/v1/chat/completions"
HI = {"messages": [user("Hi")], "max_tokens": 1}
GRADIO = ["/config", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/info", "/assets/index.js"]


def every_path():
    """BentoML's own routes, and those that the service mounts."""
    from kobento.server.app import PATHS
    from kobento.service import Kobento

    paths = {*PATHS, *(route.path for route in Kobento.to_asgi().routes)}
    return sorted(re.sub(r"\{.*\}", "x", path) or "/" for path in paths)


@contextlib.contextmanager
def unread(server, path, body, key=None):
    """Sends a request, reads nothing, and hangs up at the end of the block."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + content)
        yield


def test_only_the_probes_and_health_routes_are_open(guarded):
    assert len(every_path()) > 20 and "/infill" in every_path()
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": KEY}, {"cookie": f"kobento_page={KEY}"}):
        with httpx.Client(base_url=guarded.url, headers=headers) as client:
            asked = [(method, path) for path in (*every_path(), *GRADIO, "/unknown") for method in ("GET", "POST")]
            opened = {path for method, path in asked if client.request(method, path, content="{").status_code != 401}
        assert opened == {"/livez", "/healthz", "/readyz", "/health", "/api/health"}
    assert guarded.post(CHAT, **HI).status_code == 200
    assert KEY not in guarded.log


def test_the_pages_cookie_opens_nothing_else(guarded):
    with httpx.Client(base_url=guarded.url, timeout=120) as client:
        assert client.post("/sign-in", headers={"authorization": f"Bearer {KEY}"}).status_code == 204
        assert (client.get("/config").status_code, client.post(CHAT, json=HI).status_code) == (200, 401)
        assert (client.get("/openapi.json").status_code, client.get("/v1/models").status_code) == (200, 401)
        [name] = client.cookies
        assert httpx.get(f"{guarded.url}/config", headers={"cookie": f"{name}={KEY}"}).status_code == 401
        assert (client.post("/sign-out").status_code, client.get("/config").status_code) == (204, 401)


def test_cors_origins_are_a_setting_and_a_preflight_needs_no_key(guarded):
    def preflight(origin):
        return httpx.options(guarded.url + CHAT, headers={"origin": origin, "access-control-request-method": "POST"})

    assert (preflight("https://app.example").status_code, preflight("https://other.example").status_code) == (200, 400)


def test_past_the_queue_there_is_a_429_and_the_probes_still_answer(guarded):
    slow = {"prompt": ["a" * 200] * 256, "n": 4, "max_tokens": 128}
    with contextlib.ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(unread(guarded, "/v1/completions", slow, KEY))
        until(lambda: guarded.metric("kobento_requests_waiting") + guarded.metric("kobento_requests_running") == 3)
        for path, body in (
            (CHAT, HI),
            ("/generate", {"prompt": "a"}),
            ("/complete", HI),
            ("/v1/chat", {"message": "a"}),
            ("/tokenize", {"prompt": "a"}),
        ):
            reply = guarded.http.post(path, json=body, headers={"origin": "https://app.example"})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert reply.headers["access-control-allow-origin"] == "https://app.example"
        assert {guarded.http.get(path).status_code for path in ("/health", "/readyz", "/v1/models")} == {200}
    until(guarded.is_idle)
    assert guarded.post(CHAT, **HI).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"stream": True}),
        (CHAT, {}),
        (CHAT, {"messages": [user("pear " * 8000)]}),
        ("/chat", {}),
        ("/chat", {"messages": [user("plum " * 8000)]}),
        ("/complete", {}),
    ],
    ids=["streamed", "whole", "in prefill", "method", "method in prefill", "whole method"],
)
def test_hanging_up_frees_the_work(path, body, server):
    cancelled, tokens = (
        server.metric("kobento_requests_total", outcome="cancelled"),
        server.metric("kobento_generated_tokens_total"),
    )
    logged = server.log.count(" cancelled")
    with unread(server, path, HI | {"max_tokens": 4000, "ignore_eos": True} | body):
        until(lambda: server.metric("kobento_kv_blocks_used"))
    until(server.is_idle)
    until(lambda: server.log.count(" cancelled") == logged + 1)  # so the HTTP exchange has ended too
    assert server.metric("kobento_requests_total", outcome="cancelled") == cancelled + 1
    assert server.metric("kobento_generated_tokens_total") - tokens < (1 if "messages" in body else 4000)


def test_a_client_that_stops_reading_holds_nobody_up(five):
    flood = {"prompt": "a", "n": 8, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "stream": True}
    finished = five.metric("kobento_requests_total", outcome="finished")
    with unread(five, "/v1/completions", flood):
        assert five.post(CHAT, **HI).status_code == 200
        until(lambda: five.metric("kobento_requests_total", outcome="finished") == finished + 2)


@pytest.fixture
def capped(five):
    """The worker may take only 1 GB more."""
    worker = five.worker()
    usual = worker.rlimit(resource.RLIMIT_DATA)
    worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + 2**30, usual[1]))
    yield five
    worker.rlimit(resource.RLIMIT_DATA, usual)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [user("a")] * 5000}),
        (CHAT, {"messages": [user("a " * 1_500_000)]}),
        (CHAT, {"n": 10**9}),
        (CHAT, {"messages": [{}] * 900_000}),
        (CHAT, {"max_tokens": 10**30}),
        (CHAT, {"stop": ["a"] * 300}),
        (CHAT, {"stop": "a" * 2000}),
        (CHAT, {"logit_bias": dict.fromkeys(range(2000), 1)}),
        (CHAT, {"guided_json": {"enum": list(range(100_000))}}),
        (CHAT, {"tools": [{"function": {"name": f"f{i}"}} for i in range(513)]}),
        (CHAT, {"n": 128, "max_tokens": 2000, "logprobs": True, "top_logprobs": 20}),
        (CHAT, {"metadata": json.loads("[" * 70 + "]" * 70)}),
        ("/v1/completions", {"prompt": ["a"] * 300}),
        ("/v1/completions", {"prompt": ["a"] * 200, "n": 100}),
        ("/tokenize", {"messages": None, "prompt": "a " * 1_500_000}),
        ("/generate", {"prompt": "a " * 1_500_000}),
        ("/complete", {"stop": ["a"] * 300}),
        ("/v1/chat", {"message": "a", "max_new_tokens": 10**9}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_past_a_limit_the_refusal_names_it(path, fields, capped):
    reply = capped.http.post(path, json=HI | fields, timeout=20)
    assert reply.status_code == (422 if path == "/v1/chat" else 400)
    assert re.search(r"limit of \d", reply.text)


@pytest.mark.parametrize("path", [CHAT, "/generate", "/api/generate", "/gradio_api/queue/join"])
def test_a_body_past_the_limit_is_refused_unread(path, capped):
    with socket.create_connection(("127.0.0.1", capped.port), timeout=20) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**10}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert capped.http.post(path, content=iter([b" " * (MAX_BODY_BYTES + 1)])).status_code == 413


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/tokenize", "/generate", "/chat", "/complete", "/v1/chat", "/api/generate"]
)
def test_odd_json_is_never_a_server_error(path, five):
    texts = '"prompt": {0}, "message": {0}, "messages": [{{"role": "user", "content": {0}}}]'
    for text in (r'"\ud800"', r'"\u0000"', '""', '"' + r"\ufffe\u2028" + '"'):
        assert five.http.post(path, content=f'{{"max_tokens": 1, {texts.format(text)}}}').status_code < 500
    for number in ("NaN", "1e999", "-1e999", "9" * 400, "-" + "9" * 5000, "1e-999", "true"):
        for field in ("temperature", "top_k", "seed", "min_p", "repetition_penalty", "logprobs", "n"):
            body = '{"max_tokens": 1, "max_new_tokens": 1, ' + texts.format('"a"') + f', "{field}": {number}}}'
            assert five.http.post(path, content=body).status_code < 500, body[:200]
    for body in ("[]", "null", '"a"', "[" * 100_000, b"\xff"):
        assert five.http.post(path, content=body).status_code in (400, 422)
    assert five.http.post(path, data={"prompt": "a"}).status_code == 415


WITHOUT_A_BODY = ("/list_models", "/v1/models/{name}/reload")
POOLING_PATHS = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/embed", "/rerank", "/classify")


def assert_no_server_error(server, paths, headers=None):
    """At these paths, which it must have."""
    specification = schemathesis.openapi.from_url(f"{server.url}/docs.json", headers=headers or {})
    operations = [result.ok() for result in specification.get_all_operations()]
    assert {operation.path for operation in operations} >= set(paths)
    for operation in (operation for operation in operations if operation.path in paths):
        has_body = operation.method == "post" and operation.path not in WITHOUT_A_BODY
        for mode in GenerationMode if has_body else [GenerationMode.POSITIVE]:

            @settings(max_examples=12, suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode))
            def never_5xx(case):
                assert case.call(base_url=server.url, headers=headers, timeout=120).status_code < 500

            never_5xx()


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(five):
    paths = five.http.get("/docs.json").json()["paths"]
    assert_no_server_error(five, {*paths, CHAT, "/generate", "/api/generate", "/tokenize", "/infill"})


def test_each_route_with_a_body_has_an_example_that_works(five):
    specification = five.http.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in specification["paths"].items() if "post" in methods}
    surface = (ROOT / "tests/public_surface.txt").read_text()
    assert posts.keys() == {"/" + name for name in re.findall(r"^(?:route POST /|method )(.+)", surface, re.MULTILINE)}
    for path in (*WITHOUT_A_BODY, *POOLING_PATHS):  # tests/pooling has the models for those
        del posts[path]
    for path, operation in posts.items():
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        schema = specification["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2], schema)
        reply = five.post(path, **schema["example"])
        if path == "/infill":  # the body is sound, but none of these models has the tokens
            assert "fill" in reply.json()["error"]["message"].lower()
        else:
            assert reply.status_code == 200
        assert_documented(specification, reply)
        assert_documented(specification, five.post(path, temperature="hot", model=[]))
    for path, methods in specification["paths"].items():
        if "get" in methods:
            assert_documented(specification, five.http.get(path.replace("{name}", "unknown")), path)


def test_metrics_count_each_model_and_do_not_grow_with_unknown_names(server):
    def series():
        return {line.rpartition(" ")[0] for line in server.http.get("/metrics").text.splitlines()}

    def strange(number):
        (
            server.http.get(f"/unknown/{number}"),
            server.http.get(f"/v1/models/{number}"),
            server.post(CHAT, model=str(number), **HI),
        )

    names = [
        "prompt_tokens_total",
        "generated_tokens_total",
        "time_to_first_token_seconds_count",
        "time_per_token_seconds_count",
    ]
    before = [server.metric(f"kobento_{name}", model="smollm2") for name in names]
    usage = server.post(CHAT, **HI | {"max_tokens": 3}).json()["usage"]
    after = [server.metric(f"kobento_{name}", model="smollm2") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [usage["prompt_tokens"], 3, 1, 1]
    strange(0)
    known = series()
    strange(1), strange(2)
    assert series() == known


def test_one_log_line_for_each_request_and_none_of_its_text(server):
    until(server.is_idle)
    start = len(server.log)
    server.post(CHAT, messages=[user("confidential")], max_tokens=2)
    server.post("/generate", prompt=["confidential"])
    server.http.get("/a%0Aforged%1B")
    until(lambda: "forged" in server.log[start:])
    first, second, third = server.log[start:].splitlines()
    assert re.search(
        r"POST /v1/chat/completions 200 \d+ ms model=smollm2 prompt=\d+ cached=\d+ generated=2 finished", first
    )
    assert "POST /generate 400" in second
    assert "GET /a%0Aforged%1B 404" in third
    assert "confidential" not in server.log


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), ("/chat", "messages"), ("/v1/completions", "prompt"), ("/complete", "stop")]
)
def test_a_million_bad_items_get_a_short_refusal(path, field, capped):
    reply = capped.http.post(path, json=HI | {field: [0.5] * 800_000}, timeout=20)
    assert (reply.status_code, len(reply.content) < 2000) == (400, True)
