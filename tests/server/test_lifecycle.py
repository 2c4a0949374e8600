"""Starting, failing to start, stopping and being killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from kobento.server import startup
from tests.server.process import Server, until
from tests.server.test_clients import KOBENTO
from tests.support import DEMO, ROOT, user

LONG = {"messages": [user("a" * 200)], "n": 4, "max_tokens": 128, "stream": True}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"KOBENTO_CONFIG": ROOT / "bentofile.yaml"}, "unknown key"),
        ({"KOBENTO_WEIGHTS": "fp8"}, "KOBENTO_WEIGHTS: "),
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
def test_listening_beyond_loopback_with_no_key_logs_a_warning(address, key, warns, monkeypatch, caplog):
    listener = SimpleNamespace(laddr=SimpleNamespace(ip=address), status=psutil.CONN_LISTEN)
    monkeypatch.setattr(psutil.Process, "net_connections", lambda *_: [listener])
    startup._warn_if_exposed(has_key=bool(key))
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
