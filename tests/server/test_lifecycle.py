"""Starting, failing to start, stopping and being killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kobento.server.process import startup
from tests.server.process import BENTOML_SERVE, WITH_FAULTS, Server, until
from tests.server.test_clients import KOBENTO
from tests.support import DEMO, ROOT, user

LONG = {"messages": [user("a" * 200)], "n": 4, "max_tokens": 128, "stream": True}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"KOBENTO_CONFIG": ROOT / "bentofile.yaml"}, "unknown key"),
        ({"KOBENTO_WEIGHTS": "fp8"}, "KOBENTO_WEIGHTS: "),
        ({"KOBENTO_API_KEY": " "}, "KOBENTO_API_KEY: it is only whitespace"),
        ({"MODEL_ID": ROOT / "tests/checkpoints/nan/best_model.jld2"}, "holds NaN"),
    ],
)
def test_a_server_that_cannot_start_stops_with_one_message(environment, message, tmp_path):
    server = Server(tmp_path, **environment)
    try:
        assert server.process.wait(120) == 1
        assert (server.log.count(message), "Traceback" in server.log, server.processes()) == (1, False, [])
    finally:
        server.__exit__()


def test_a_taken_port_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = subprocess.run([KOBENTO, "serve", "--port", str(port)], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"127.0.0.1:{port}: Address already in use" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
@pytest.mark.slow
def test_kobento_serve_announces_itself_and_drains_its_streams(stop, tmp_path):
    with Server(tmp_path, [KOBENTO, "serve", DEMO.name], cwd=DEMO.parent) as server, ThreadPoolExecutor(6) as pool:
        until(lambda: "Try:" in server.log)
        assert f"Kobento is ready at {server.url}\n\n  demo  fused runner, cpu" in server.log
        assert subprocess.check_output(["sh", "-c", server.log.partition("Try:\n")[2].partition("\n")[0]]).strip()
        streams = [pool.submit(server.post, "/v1/chat/completions", **LONG) for _ in range(6)]
        until(lambda: server.metric("kobento_requests_running") == 6)
        server.process.send_signal(stop)
        assert all(stream.result().text.endswith("data: [DONE]\n\n") for stream in streams)
        assert (server.process.wait(60), server.processes()) == (0, [])


@pytest.mark.slow
def test_at_a_shutdown_new_work_is_refused_and_the_rest_ends_in_its_own_error_shape(tmp_path):
    slow = {"messages": [user("SLOW")], "input": "SLOW", "prompt": "SLOW", "message": "SLOW", "max_tokens": 128}
    chat, responses, messages = "/v1/chat/completions", "/v1/responses", "/v1/messages"
    bodies = dict.fromkeys((chat, messages, "/v1/chat", "/api/generate/stream", "/generate"), slow)
    bodies |= {responses: {"input": "SLOW"}, "/complete": {"prompt": "SLOW"}}
    calls = [(path, False) for path in bodies] + [(path, True) for path in (chat, responses, messages)]
    command = [*WITH_FAULTS, "--timeout-graceful-shutdown", "5"]
    with Server(tmp_path, command, MODEL_ID=DEMO) as server, ThreadPoolExecutor(len(calls)) as pool:
        sent = {(path, stream): pool.submit(server.post, path, **bodies[path], stream=stream) for path, stream in calls}
        until(lambda: server.metric("kobento_requests_running") == len(calls))
        for process in (server.worker(), server.process):  # as systemd does, so the worker gets it twice
            process.terminate()
        until(lambda: server.http.get("/readyz").status_code == 503)
        refused = httpx.post(server.url + chat, json=slow)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "shutting_down")
        assert [server.http.get(path).status_code for path in ("/health", "/livez")] == [503, 200]
        assert not any(reply.done() for reply in sent.values())
        assert (server.process.wait(60), server.processes(), "Traceback" in server.log) == (0, [], False)
    with pytest.raises(httpx.RemoteProtocolError):  # plain text has no other way to fail
        sent.pop(("/generate", False)).result()
    error = refused.json()["error"]
    said = error["message"]
    as_anthropic = {"type": "error", "error": {"type": "api_error", "message": said}}
    replies = {key: reply.result() for key, reply in sent.items()}
    whole = {path: reply.json() for (path, _), reply in replies.items() if reply.status_code == 503}
    assert whole == {
        **dict.fromkeys((chat, responses), {"error": error}),  # noqa: RUF024
        messages: as_anthropic,
        "/v1/chat": {"detail": said},
        "/complete": {"error": said},
    }
    last = {path: json.loads(r.text.rpartition("data: ")[2]) for (path, _), r in replies.items() if r.is_success}
    assert last.pop(responses)["response"]["error"]["message"] == said
    assert last == {chat: {"error": error}, messages: as_anthropic, "/api/generate/stream": {"error": said}}


def test_every_probe_fails_once_the_engine_is_dead(tmp_path):
    probes = "/health", "/api/health", "/livez", "/healthz", "/readyz"
    with Server(tmp_path, WITH_FAULTS, MODEL_ID=DEMO) as server:
        assert {server.http.get(path).status_code for path in probes} == {200}
        assert server.post("/complete", prompt="DIE").status_code == 500
        assert {server.http.get(path).status_code for path in probes} == {503}
        assert server.http.get("/health").json()["status"] == "failed"


def on_a_small_disk(home, state, command):
    """The command sees `home` as a disk of its own, which BentoML has used before unless it is blank."""
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    steps = ['mount -t tmpfs -o size=1m tmpfs "$0"']
    if subprocess.run([*private, *steps, home], check=False).returncode:
        pytest.skip("nothing can be mounted here")
    steps += ['mkdir "$0/bentos" "$0/models" "$0/envs" "$0/tmp"'] * ("blank" not in state)
    steps += ['fallocate -l 1M "$0/filler"' if state == "full" else 'mount -o remount,ro "$0"']
    return [*private, " && ".join([*steps, 'exec "$@"']), home, *command]


@pytest.mark.parametrize(
    ("state", "command"),
    [("full", BENTOML_SERVE), ("read-only", BENTOML_SERVE), ("blank and read-only", (KOBENTO, "serve"))],
)
@pytest.mark.slow
def test_a_home_that_cannot_be_written_is_not_needed(state, command, tiny_folder, tmp_path):
    (home := tmp_path / "home").mkdir()
    with Server(tmp_path, on_a_small_disk(home, state, command), MODEL_ID=tiny_folder, TMPDIR=tmp_path) as server:
        assert server.post("/complete", prompt="a", max_tokens=2).status_code == 200
        assert server.metric("kobento_requests_total", outcome="finished") == 1
        assert "Traceback" not in server.log


@pytest.mark.parametrize("state", ["full", "read-only"])
@pytest.mark.slow
def test_a_model_that_needs_such_a_home_stops_the_start_with_its_name(state, tmp_path):
    (home := tmp_path / "home").mkdir()
    command = on_a_small_disk(home, state, [KOBENTO, "serve", DEMO])
    done = subprocess.run(command, env=os.environ | {"BENTOML_HOME": home}, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), str(home) in done.stderr) == (1, 1, True)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_a_killed_supervisor_takes_its_worker_along(tmp_path):
    with Server(tmp_path, MODEL_ID=DEMO) as server:
        server.worker().kill()
        until(server.is_ready, 120)
        assert server.post("/complete", prompt="a").json()["finish_reason"] == "length"
        server.process.kill()
        until(lambda: not server.processes())


@pytest.mark.parametrize(
    ("address", "key", "warns"), [("0.0.0.0", "", True), ("0.0.0.0", "k", False), ("::1", "", False)]
)
def test_listening_beyond_loopback_with_no_key_logs_a_warning(address, key, warns, caplog):
    startup._warn_if_exposed([(address, 3000)], has_key=bool(key))
    assert ("KOBENTO_API_KEY" in caplog.text) == warns


@pytest.mark.parametrize(("gpus", "resources", "workers"), [("", {"gpu": 1}, 1), ("0", {}, 1), ("4", {"gpu": 4}, 4)])
def test_the_service_declares_its_gpus_and_stays_light(gpus, resources, workers, monkeypatch):
    monkeypatch.setenv("KOBENTO_GPUS", gpus)
    script = "import json, sys; from kobento import service; c = service.Kobento.config\n"
    script += "heavy = [name for name in ('torch', 'numba', 'numpy', 'gradio') if name in sys.modules]\n"
    script += "print(json.dumps([c['resources'], c['workers'], heavy]))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) == [resources, workers, []]


def test_each_worker_takes_its_own_card(monkeypatch):
    for worker, gpus, card in ((1, 2, "4"), (2, 2, "7"), (1, 0, "")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
        startup.take_own_gpu(worker, gpus)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == card
