"""An update from the Hub that fails costs nobody the copy that they had."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from tests import tiny
from tests.hub import mock_hub
from tests.support import ROOT

# The Hub's library reads its address when it is imported.
FETCH = "from kobento.converters.sources import folder_to_serve; print(folder_to_serve('a/b', 'm'))"
FETCH_TOKENIZER = (
    "from kobento.converters import hub; from kobento.runners.files.file_names import tokenizer_files; "
    "print(hub.download('a/b', tokenizer_files))"
)


def run(script, hub, home):
    environment = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(home), "HF_TOKEN": ""}
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)


def as_other_programs_find_it(home):
    return snapshot_download("a/b", cache_dir=home / "hub", local_files_only=True)


@pytest.mark.parametrize(
    ("failures", "cause"),
    [({"tokenizer.json": (400, "")}, "can't be downloaded"), ({"config.json": (401, "GatedRepo")}, "is gated")],
    ids=["halfway", "gated"],
)
def test_the_branch_moves_after_the_last_file(failures, cause, tmp_path):
    repo, home, refused = tiny.save(tmp_path / "repo"), tmp_path / "hf", dict(failures)
    with mock_hub(repo, refused=refused) as hub:
        assert cause in run(FETCH, hub, home).stderr
        assert not list(home.glob("hub/*/refs/*"))
        refused.clear()
        old = run(FETCH, hub, home).stdout.strip()

        tiny.save(repo, "qwen3")
        refused |= failures
        failed = run(FETCH, hub, home)
        assert failed.stdout.strip() == old == as_other_programs_find_it(home)
        assert "may be out of date" in failed.stderr and cause in failed.stderr

        refused.clear()
        assert run(FETCH, hub, home).stdout.strip() == as_other_programs_find_it(home) != old


def test_a_newer_tokenizer_alone_does_not_hide_the_model(tmp_path):
    repo, home = tiny.save(tmp_path / "repo"), tmp_path / "hf"
    with mock_hub(repo) as hub:
        old = run(FETCH, hub, home).stdout.strip()
        tiny.save(repo, "qwen3")
        assert run(FETCH_TOKENIZER, hub, home).stdout.strip() not in ("", old)
    assert as_other_programs_find_it(home) == old
