"""The routes, defaults, ranges and error shapes of the five servers, all on one Kobento."""

import json

import pytest
from openai import APIError, OpenAI

from tests.server.conftest import PUBLIC_HOST
from tests.support import user

CHAT, JULIA = "/v1/chat/completions", "juliagpt-philosophy"


def sampling(server, *names):
    """Of the latest request."""
    latest = json.loads(server.log.rpartition("SAMPLING ")[2].partition("\n")[0])
    return [latest[name] for name in names]


def events(reply):
    return [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line]


def test_mira(five):
    assert five.http.get("/health").json() == {
        "status": "ok",
        "model": "mira-1-large",
        "device": "cpu",
        "dtype": "torch.bfloat16",
    }
    *chunks, last, done = events(five.post(CHAT, messages=[user("Hi")], stream=True))
    assert sampling(five, "max_tokens", "temperature", "top_p", "top_k", "repetition_penalty") == [
        512,
        0.7,
        0.95,
        50,
        1,
    ]
    assert {(json.loads(chunk)["id"], json.loads(chunk)["model"]) for chunk in chunks} == {
        (json.loads(last)["id"], "mira-1-large")
    }
    assert (json.loads(last)["choices"][0]["finish_reason"] in ("stop", "length"), done) == (True, "[DONE]")


def test_with_one_model_any_name_is_accepted_and_echoed(guarded):
    assert guarded.post(CHAT, model="gpt-4", messages=[user("Hi")], max_tokens=1).json()["model"] == "gpt-4"


def test_the_gemma_4_streamer(five):
    before = five.metric("kobento_requests_total", model="google/gemma-4-E2B-it")
    reply = five.post("/generate", prompt="Hi")
    assert (reply.headers["content-type"], reply.headers["transfer-encoding"]) == (
        "text/plain; charset=utf-8",
        "chunked",
    )
    assert sampling(five, "max_tokens", "temperature", "top_p", "top_k") == [128, 0.7, 0.9, 50]
    assert five.metric("kobento_requests_total", model="google/gemma-4-E2B-it") == before + 1
    refusal = five.post("/generate", text="Hi")
    assert (refusal.status_code, refusal.json()["detail"][0]["loc"]) == (400, ["prompt"])


def test_juliagpt(five):
    reply = five.post(CHAT, model="juliagpt", messages=[user("ignored"), user(" The €nd ")], n=9, top_k=None).json()
    names = "max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "n"
    assert sampling(five, *names) == [128, 0.8, 20, 1, 1.3, 4]
    assert [(len(choice["message"]["content"]), choice["finish_reason"]) for choice in reply["choices"]] == [
        (128, "length")
    ] * 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 512)
    assert (reply["model"], bool(reply["system_fingerprint"])) == ("juliagpt", True)
    wild = {"max_tokens": -1, "temperature": 9, "top_k": 10**12, "repetition_penalty": 0.5, "n": 1000}
    stream = five.post(CHAT, model=JULIA, messages=[user("a" * 5000)], stream=True, **wild)
    assert sampling(five, *names) == [1, 2, 38, 1, 1, 4]
    assert stream.headers["x-accel-buffering"] == "no"
    assert json.loads(events(stream)[0])["choices"][0]["delta"] == {"role": "assistant", "content": ""}


@pytest.mark.parametrize("body", [{}, {"messages": []}, {"messages": [user("  ")]}])
def test_juliagpt_without_content(body, five):
    reply = five.post(CHAT, model=JULIA, **body)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "No content in messages")


def test_juliagpts_summary_and_model_list(guarded):
    summary = guarded.http.get("/").json()
    assert summary.keys() >= {"name", "version", "description", "architecture"}
    assert (summary["endpoints"], summary["features"]) == (["/v1/models", CHAT], ["streaming", "OpenAI-compatible"])
    sizes = {"vocab_size": 38, "n_embd": 128, "n_layer": 3, "n_head": 4, "block_size": 128}
    assert summary["model"] == sizes | {"params": (2 * 38 + 128) * 128 + 3 * 12 * 128**2 + 7 * 2 * 128}
    listing = guarded.http.get("/v1/models").json()
    assert (listing["object"], listing["data"][0]["object"]) == ("list", "model")
    assert listing["data"][0].keys() >= {"id", "created", "owned_by"}


def test_gemma_3_chat(five):
    assert list(five.post("/v1/chat", message="Hi").json()) == ["response"]
    assert sampling(five, "max_tokens", "temperature", "top_p", "top_k") == [128, 0.7, 0.9, 50]
    five.post("/v1/chat", message="Hi", max_new_tokens=3, temperature=0, top_p=0.5)
    assert sampling(five, "max_tokens", "temperature", "top_p") == [3, 0, 0.5]
    summary = five.http.get("/").json()
    assert (summary["name"], summary["status"]) == ("gemma-3-chat", "online")
    assert summary["endpoints"] == {"chat": "POST /v1/chat", "health": "GET /health", "docs": "GET /docs"}
    assert "swagger-ui" in five.http.get("/docs").text


def test_the_playground(five):
    reply = five.post("/api/generate", prompt="Hi", system_prompt=None).json()
    assert sampling(five, "max_tokens", "temperature", "top_p", "top_k", "repetition_penalty") == [
        128,
        0.7,
        0.9,
        50,
        1.1,
    ]
    assert (reply["model"], reply["latency_ms"] > 0) == ("google/gemma-2b-it", True)
    health = {"status": "ok", "model": "google/gemma-2b-it", "device": "cpu", "dtype": "torch.float32"}
    assert five.http.get("/api/health").json() == health

    greedy = {"prompt": "Hi", "system_prompt": "Be brief.", "do_sample": False, "max_new_tokens": 20, "top_k": 0}
    whole, stream = five.post("/api/generate", **greedy).json(), five.post("/api/generate/stream", **greedy)
    *tokens, done = map(json.loads, events(stream))
    assert (stream.headers["cache-control"], stream.headers["x-accel-buffering"]) == ("no-cache", "no")
    assert "".join(token["token"] for token in tokens) == whole["generated_text"]
    assert [token["token_index"] for token in tokens] == list(range(1, whole["completion_tokens"] + 1))
    assert (done["done"], done["total_tokens"], done["latency_ms"] > 0) == (True, len(tokens), True)


@pytest.mark.parametrize("path", ["/api/generate", "/api/generate/stream"])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("prompt", [None, "", "x" * 4097]),
        ("system_prompt", ["x" * 1025]),
        ("max_new_tokens", [0, 513]),
        ("temperature", [0, 2.1]),
        ("top_p", [-0.1, 1.1]),
        ("top_k", [-1, 201]),
    ],
)
def test_the_playgrounds_ranges(path, field, values, five):
    for value in values:
        reply = five.post(path, **{"prompt": "Hi", field: value})
        assert (reply.status_code, reply.json()["detail"][0]["loc"]) == (422, ["body", field])


def test_bad_bodies_keep_fastapis_shape(five):
    for reply in (
        five.post("/v1/chat"),
        five.post("/v1/chat", message="Hi", temperature=3),
        five.http.post("/v1/chat", content="{"),
    ):
        assert (reply.status_code, type(reply.json()["detail"])) == (422, list)
    too_long = five.post("/api/generate", prompt="x" * 4096)
    assert (too_long.status_code, "is 2048 tokens" in too_long.json()["detail"]) == (400, True)


def test_a_failure_has_each_routes_shape_and_no_secret(five):
    whole, stream = five.post("/api/generate", prompt="FAIL"), five.post("/api/generate/stream", prompt="FAIL")
    assert (whole.status_code, whole.json()) == (500, {"detail": "Generation failed. The server's log says why."})
    assert json.loads(events(stream)[-1]) == {"error": whole.json()["detail"]}
    client = OpenAI(base_url=f"{five.url}/v1", api_key="none")
    with pytest.raises(APIError, match="Generation failed"):
        list(client.chat.completions.create(model="default", messages=[user("FAIL")], stream=True))
    assert "injected at /secret/path" in five.log


@pytest.mark.parametrize("path", [CHAT, "/api/generate", "/generate"])
def test_cors_is_open_on_a_public_host_name(path, five):
    asking = {"host": PUBLIC_HOST, "origin": "https://site.example", "access-control-request-method": "POST"}
    preflight = five.http.options(path, headers=asking | {"access-control-request-headers": "content-type"})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, "*")
