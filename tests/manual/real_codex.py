"""The real Codex CLI finishes a turn with Granite: `python -m tests.manual.real_codex PATH_OF_CODEX`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import GRANITE
from tests.server.process import Server

KEY = "sesame"
# It has a home of its own, and everything that would reach another host is off.
SETTINGS = """
model = "granite"
model_provider = "kobento"
approval_policy = "never"
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.kobento]
name = "Kobento"
base_url = "{url}/v1"
env_key = "KOBENTO_API_KEY"
request_max_retries = 0
stream_max_retries = 0
stream_idle_timeout_ms = 30000  # a CPU takes longer over the first prompt, so this needs the keep-alives
"""


def finishes_a_turn(codex, folder):
    home = folder / "codex"
    project = folder / "project"
    home.mkdir()
    project.mkdir()
    variables = {"KOBENTO_WEIGHTS": "int8", "KOBENTO_API_KEY": KEY, "KOBENTO_WAIT_SECONDS": 1200}
    with Server(folder, MODEL_ID=GRANITE, BENTOML_DO_NOT_TRACK="true", **variables) as server:
        (home / "config.toml").write_text(SETTINGS.format(url=server.url))
        finished = subprocess.run(
            [codex, "exec", "--json", "--skip-git-repo-check", "What is the capital of France?"],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), "KOBENTO_API_KEY": KEY},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=1500,
        )
        print(server.log, finished.stdout)
    events = [json.loads(line) for line in finished.stdout.splitlines()]
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    has_answered = any(item["type"] == "agent_message" and item["text"] for item in items)
    return finished.returncode == 0 and has_answered and events[-1]["type"] == "turn.completed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if finishes_a_turn(Path(sys.argv[1]).absolute(), Path(scratch)) else 1)
