"""A real server in a process of its own."""

import contextlib
import os
import subprocess
import sys
import time
import uuid

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import free_port
from tests.support import ROOT

BENTOML_SERVE = (sys.executable, "-m", "bentoml", "serve")
WITH_FAULTS = (*BENTOML_SERVE, "tests.server.faulty:Kobento")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def settings_file(folder, models):
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models}))
    return folder / "models.yaml"


class Server:
    def __init__(self, folder, command=BENTOML_SERVE, *, cwd=ROOT, port=None, host="127.0.0.1", **environment):
        self.port, self._log = port or free_port(), folder / "server.log"
        self.host = host if host.startswith("127.") else "127.0.0.1"
        self.url = f"http://{self.host}:{self.port}"
        key = environment.get("KOBENTO_API_KEY")
        self.http = httpx.Client(
            base_url=self.url, timeout=180, headers={"authorization": f"Bearer {key}".encode()} if key else {}
        )
        environment = os.environ | {"BENTOML_HOME": str(folder / "home")} | {k: str(v) for k, v in environment.items()}
        self._mark = environment["_TEST_SERVER"] = uuid.uuid4().hex
        with self._log.open("w") as log:
            address = ["--host", host, "--port", str(self.port)]
            self.process = subprocess.Popen(
                [*map(str, command), *address], cwd=cwd, env=environment, stdout=log, stderr=log
            )

    def __enter__(self):
        try:
            until(self.is_ready, 300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200

    def processes(self):
        """Those that are alive and have its mark: a worker may outlive its parent."""

        def is_ours(process):
            with contextlib.suppress(OSError, psutil.Error):
                return process.environ().get("_TEST_SERVER") == self._mark

        return list(filter(is_ours, psutil.process_iter()))

    def worker(self):
        return next(process for process in self.processes() if "--worker-id" in process.cmdline())

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def is_idle(self):
        gauges = ("kobento_requests_running", "kobento_requests_waiting", "kobento_kv_blocks_used")
        return not any(map(self.metric, gauges))
