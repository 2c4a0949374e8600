"""deploy/: the Kubernetes files against the published schemas, and two real replicas behind the nginx file."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.server.process import Server, until
from tests.server.proxy import nginx
from tests.server.test_clients import KOBENTO
from tests.support import DEMO, ROOT, user

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
MANIFESTS = sorted(file for file in ROOT.glob("deploy/kubernetes/*/*.yaml") if file.name != "kustomization.yaml")


@pytest.mark.parametrize("file", MANIFESTS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_manifest_fits_its_schema_and_is_used(file):
    manifest = yaml.safe_load(file.read_text())
    kubernetes_validate.validate(manifest, "1.33", strict=True)
    assert file.name in file.with_name("kustomization.yaml").read_text()
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"spek": {}}, "1.33", strict=True)


def test_the_autoscalers_metric_exists(server):
    autoscaler = yaml.safe_load((ROOT / "deploy/kubernetes/base/autoscaler.yaml").read_text())
    assert f"\n{autoscaler['spec']['metrics'][0]['pods']['metric']['name']}{{" in server.http.get("/metrics").text


def replica(folder, port=None, host="127.0.0.1"):
    folder.mkdir(exist_ok=True)
    return Server(folder, [KOBENTO, "serve", DEMO], port=port, host=host, CPU_THREADS=1)


def test_two_replicas_behind_nginx(tmp_path):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(server) for server in [replica(tmp_path / name) for name in "ab"]]
        url = stack.enter_context(nginx(tmp_path, replicas))
        front = stack.enter_context(httpx.Client(base_url=url, timeout=120))

        def served():
            return [server.metric("kobento_requests_total", outcome="finished") for server in replicas]

        def ask(text, tokens=4, **headers):
            return front.post(CHAT, json={"messages": [user(text)], "max_tokens": tokens}, headers=headers)

        slow = {"prompt": ["a" * 200] * 64, "max_tokens": 128, "stream": True}
        with front.stream("POST", "/v1/completions", json=slow) as stream:
            first = next(stream.iter_lines())
            assert json.loads(first.removeprefix("data: "))["choices"][0]["finish_reason"] is None
            assert served() == [0, 0]  # so it came while the answer was still being written

        for _ in range(30):
            ask("the")
        assert min(before := served()) > 0
        # An answer of one token is never cached, so it can't happen to match the next prompt.
        turns = [ask("one long conversation " * turn, 1, **{"x-conversation-id": "42"}).json() for turn in range(1, 6)]
        assert sorted(b - a for a, b in zip(before, served(), strict=True)) == [0, 5]
        assert [turn["usage"]["prompt_tokens_details"]["cached_tokens"] for turn in turns] == [0, 16, 32, 64, 80]

        done = threading.Event()

        def keep_asking():
            return [ask("the", 60).status_code for _ in range(2000) if not done.wait(0.02)]

        with ThreadPoolExecutor(4) as pool:
            load = [pool.submit(keep_asking) for _ in range(4)]
            try:
                until(lambda: sum(served()) > 60)
                replicas[0].process.terminate()
                assert replicas[0].process.wait(60) == 0
                replicas[0] = stack.enter_context(replica(tmp_path / "a", replicas[0].port, host="127.0.0.2"))
                until(lambda: served()[0] > 0)
            finally:
                done.set()
        assert {status for worker in load for status in worker.result()} == {200}
