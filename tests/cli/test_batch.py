"""`kobento batch`"""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from benchmarks.models import SMOLLM2
from kobento.engine.inputs.processor import InputProcessor
from kobento.protocol.json_body import MAX_BODY_BYTES
from tests import adapters, tiny
from tests.server.process import settings_file, until
from tests.support import DEMO, ROOT, user

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def line(custom_id, url=CHAT, **body):
    body = {"messages": [user(f"café {custom_id}")], "prompt": "the", "max_tokens": 4, "seed": 1} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def rows_of(file):
    return [json.loads(text) for text in file.read_text().splitlines()]


def choices(rows):
    return [(row["custom_id"], row["response"]["body"]["choices"]) for row in rows]


@pytest.fixture
def batch(kobento, tiny_folder, tmp_path):
    def run(content, source=tiny_folder, *flags, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / output
        status, message = kobento("batch", source, *files, *flags)
        return message if status else rows_of(tmp_path / output)

    return run


@pytest.fixture
def prepared(monkeypatch):
    requests, prepare = [], InputProcessor.prepare
    monkeypatch.setattr(InputProcessor, "prepare", lambda self, r: requests.append(r) or prepare(self, r))
    return requests


def test_the_rows_are_the_servers_replies_in_openais_shapes(batch, server):
    lines = [line("a", max_tokens=20, n=2), line("b", TEXT, logprobs=2), line("c", guided_choice=["x", "y"])]
    for row, request in zip(batch(lines, SMOLLM2), map(json.loads, lines), strict=True):
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == (request["custom_id"], None, 200)
        (ChatCompletion if request["url"] == CHAT else Completion).model_validate(row["response"]["body"])
        assert row["response"]["body"]["choices"] == server.post(request["url"], **request["body"]).json()["choices"]


def test_a_bad_line_gets_an_error_row_and_costs_no_other(batch):
    bad = [
        (b"{oops", None, "not valid JSON"),
        (b"[1]", None, "custom_id"),
        (line("latin").encode("cp1252"), None, "not valid JSON"),
        (b"[" * 5000, None, "nests deeper"),
        (line("huge", user="x" * MAX_BODY_BYTES).encode(), None, "larger than the limit of 4,194,304 bytes"),
        (line("first", seed=2).encode(), "first", "same custom_id"),
        (line("url", "/v1/images").encode(), "url", "url must be"),
        (line("get").replace("POST", "GET").encode(), "get", "method"),
        (b'{"custom_id": "empty", "url": "/v1/completions"}', "empty", "body"),
        (line("type", max_tokens="many").encode(), "type", "max_tokens"),
        (line("range", max_completion_tokens=-2).encode(), "range", "max_completion_tokens"),
        (line("long", messages=[user("a" * 700)]).encode(), "long", "context length"),
        (line("stream", stream=True).encode(), "stream", "stream is not supported"),
    ]
    first, *errors, last = batch(b"\n".join([line("first").encode(), *(text for text, *_ in bad), line(7).encode()]))
    assert choices([first, last]) == choices(batch([line("first"), line(7)], output="clean.jsonl"))
    for number, (row, (_, custom_id, words)) in enumerate(zip(errors, bad, strict=True), start=2):
        assert (row["custom_id"], row["response"]["status_code"] // 100) == (custom_id, 4)
        assert row["error"]["message"].startswith(f"Line {number}: ")
        assert words in row["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_rows(encoding, batch):
    lines = [line("a"), line("b\u2028c")]
    saved = "\r\n".join(["", lines[0], "", "  ", lines[1], "", ""]).encode(encoding)
    assert choices(batch(saved)) == choices(batch(lines, output="clean.jsonl"))


@pytest.mark.parametrize("kept", [3, 90], ids=["of its id", "of its body"])
def test_running_again_does_only_what_is_missing(kept, batch, prepared, tmp_path):
    before = batch([line("a"), line("b", temperature=9), line("c"), line("d")])
    *whole, last = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_text("".join(whole) + last[:kept])
    prepared.clear()
    after = batch(lines := [line("new"), line("a"), line("b"), line("c"), line("d")])
    assert [request.messages[0]["content"] for request in prepared] == ["café new", "café b", "café d"]
    assert [row["custom_id"] for row in after if not row["error"]] == ["new", "a", "b", "c", "d"]
    assert (after[1], after[3]) == (before[0], before[2])
    assert (batch(lines), len(prepared)) == (after, 3)


def test_a_file_that_is_not_this_batchs_output_is_left_as_it_is(batch, tmp_path):
    before = batch([line("a")])
    assert "choose another --output" in batch([line("a", seed=2)])
    assert "choose another --output" in batch([line("a")], DEMO)
    assert "holds no request" in batch([""])
    assert rows_of(tmp_path / "out.jsonl") == before
    (tmp_path / "notes.txt").write_text("my notes")
    assert "Line 1 of" in batch([line("a")], output="notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "my notes"
    assert "a file of its own" in batch([line("a")], output="in.jsonl")
    assert "can't be written" in batch([line("a")], output="absent/out.jsonl")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_an_interrupted_run_keeps_its_rows(stop, batch, prepared, tiny_folder, tmp_path):
    lines, output = (
        [line(str(number), max_tokens=40, ignore_eos=True) for number in range(1500)],
        tmp_path / "out.jsonl",
    )
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "kobento", "batch", tiny_folder, "-i", "in.jsonl", "-o", output]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: output.exists() and output.read_text().count("\n") > 10, 180)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    done = output.read_text().count("\n")
    assert [row["custom_id"] for row in batch(lines)] == list(map(str, range(1500)))
    assert 0 < len(prepared) == 1500 - done


def test_a_second_run_with_the_same_output_is_refused_and_changes_nothing(batch, tiny_folder, tmp_path):
    lines = [line(str(number), max_tokens=40, ignore_eos=True) for number in range(600)]
    (tmp_path / "first.jsonl").write_text("\n".join(lines))
    output = tmp_path / "out.jsonl"
    (tmp_path / "link.jsonl").symlink_to(output)
    command = [sys.executable, "-m", "kobento", "batch", tiny_folder, "-i", "first.jsonl", "-o", output]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        until(lambda: output.exists() and output.stat().st_size, 180)
        first.send_signal(signal.SIGSTOP)
        try:
            refusals = [batch(lines, output=name) for name in ("out.jsonl", "link.jsonl")]
        finally:
            first.send_signal(signal.SIGCONT)
    assert all("Another run is writing" in refusal for refusal in refusals)
    assert (first.returncode, len(rows_of(output)), list(tmp_path.glob(".*"))) == (0, 600, [])


@pytest.mark.parametrize("change", ["base", "context", "precision", "the adapter", "its base", "its base's template"])
def test_another_models_rows_are_not_resumed(change, batch, tmp_path):
    base = tiny.save(tmp_path / "base")
    adapters.save(adapter := tmp_path / "adapter", base)
    before = batch([line("a")], adapter)
    flags = {"base": ["--base", tmp_path / "other"], "context": ["--max-model-len", 99], "precision": ["-q", "int8"]}
    if change in ("base", "its base"):
        tiny.save(tmp_path / "other" if change == "base" else base, rms_norm_eps=0.1)
    elif change == "the adapter":
        adapters.save(adapter, base, seed=1)
    elif change == "its base's template":
        (base / "chat_template.jinja").write_text(f"Now {tiny.TEMPLATE}")
    assert "is not this model's answer" in batch([line("a"), line("b")], adapter, *flags.get(change, []))
    assert rows_of(tmp_path / "out.jsonl") == before


@pytest.mark.parametrize("change", [{"system_prompt": "Be brief."}, {"defaults": {"temperature": 0}}])
def test_nor_are_those_from_other_settings_of_a_named_model(change, batch, tiny_folder, tmp_path, monkeypatch):
    model = {"name": "named", "source": str(tiny_folder)}
    monkeypatch.chdir(settings_file(tmp_path, [model]).parent)
    before = batch([line("a")], "named")
    settings_file(tmp_path, [model | change])
    assert "is not this model's answer" in batch([line("a"), line("b")], "named")
    assert rows_of(tmp_path / "out.jsonl") == before


def test_the_same_model_is_resumed_wherever_it_is_and_whatever_lies_beside_it(batch, tiny_folder, tmp_path):
    before = batch([line("a")])
    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    for name in ("train.py", "train.log", "README.md"):
        (moved / name).write_text("new")
    assert batch([line("a"), line("b")], moved, "--dtype", "float32")[:1] == before


def test_an_output_of_version_0_1_0_is_resumed(batch, prepared, store_root, tmp_path):
    """The stored files must never be rewritten: they stand for what users have."""
    stored = ROOT / "tests" / "stored"
    shutil.copytree(stored / "format-1", store_root, dirs_exist_ok=True)
    shutil.copy(stored / "batch-0.1.0" / "answers.jsonl", tmp_path / "out.jsonl")
    requests = (stored / "batch-0.1.0" / "requests.jsonl").read_bytes()
    rows = batch(requests, "bento:dense-bias")
    assert (rows[:2], len(rows), len(prepared)) == (rows_of(stored / "batch-0.1.0" / "answers.jsonl"), 3, 1)
    assert (batch(requests, "bento:dense-bias"), len(prepared)) == (rows, 1)
