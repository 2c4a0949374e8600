"""Packed weights and verdicts in the cache folder, and the warm start that they allow."""

import errno
import os
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

from benchmarks.models import SMOLLM2, hub_folder
from kobento import LLM
from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.packing import repack
from kobento.runners.files import cache
from kobento.runners.files.cache import Cache
from kobento.runners.loading.plan import plan_load
from kobento.runners.selection import parity, select
from tests import tiny
from tests.engine.test_tool_calls import OWN_TOOLS
from tests.runners.test_families import choose, tokens, whole
from tests.runners.test_readers import change_tensors
from tests.server.process import Server
from tests.support import DEMO, user


@pytest.fixture
def options(tmp_path):
    return RunnerOptions(cache=Cache(tmp_path / "cache", 1 << 30), kv_bytes=1 << 24)


@pytest.fixture
def start(options, monkeypatch):
    """Returns some logits, and whether the weights were packed and the runner checked."""
    work, pack, checked = set(), repack._pack, parity.checked
    monkeypatch.setattr(repack, "_pack", lambda *a: work.add("packed") or pack(*a))
    monkeypatch.setattr(parity, "checked", lambda *a, **k: work.add("checked") or checked(*a, **k))

    def run(folder, context=640, **changes):
        work.clear()
        choice = select.select_runner(plan_load(folder, replace(options, **changes)), context)
        assert choice.runner.name == "fused", choice.reason
        return whole(choice.runner, tokens(20)), set(work)

    return run


def packed_files(options):
    return sorted((options.cache.folder / "weights").iterdir())


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_a_second_start_maps_what_the_first_packed(weights, start, tiny_folder):
    (cold, first), (warm, second) = (start(tiny_folder, weights=weights) for _ in range(2))
    assert (first, second) == ({"packed", "checked"}, set())
    assert np.array_equal(cold, warm)
    assert np.array_equal(start(tiny_folder, weights=weights, cache=None)[0], warm)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: bytes(len(b)), lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]],
    ids=["empty", "cut off", "zeros", "one bit"],
)
def test_a_damaged_file_costs_only_a_repack(damage, start, options, tiny_folder):
    before, _ = start(tiny_folder)
    (file,) = packed_files(options)
    file.write_bytes(damage(file.read_bytes()))
    for expected in ({"packed"}, set()):
        logits, work = start(tiny_folder)
        assert (np.array_equal(logits, before), work) == (True, expected)


def test_new_weights_of_the_same_size_and_date_replace_the_old(start, options, tmp_path):
    folder = tiny.save(tmp_path / "m")
    before, _ = start(folder)
    old = (folder / "model.safetensors").stat()
    change_tensors(folder, lambda tensors: {name: tensor * 1.5 for name, tensor in tensors.items()})
    os.utime(folder / "model.safetensors", ns=(old.st_atime_ns, old.st_mtime_ns))
    after, work = start(folder)
    assert ((folder / "model.safetensors").stat().st_size, work) == (old.st_size, {"packed", "checked"})
    assert (np.allclose(after, before), len(packed_files(options))) == (False, 1)


def test_a_verdict_is_keyed_by_all_that_could_change_it(start, options, tiny_folder, monkeypatch):
    start(tiny_folder)
    for changes in ({"context": 50}, {"weights": "int8"}, {"trust_remote_code": True}):
        assert "checked" in start(tiny_folder, **changes)[1]
    for note in (options.cache.folder / "notes").iterdir():
        note.write_bytes(b"yes")
    assert start(tiny_folder)[1] == {"checked"}
    monkeypatch.setattr(select, "HOST_NAME", "another CPU")
    assert start(tiny_folder)[1] == {"checked"}
    monkeypatch.setattr(cache, "_software", lambda: ("another release",))
    assert start(tiny_folder)[1] == {"packed", "checked"}


def test_the_folder_keeps_to_its_bound_and_drops_what_was_used_longest_ago(start, options, tmp_path):
    a, b, c = (tiny.save(tmp_path / name) for name in "abc")
    start(a)
    bounded = replace(options.cache, limit=options.cache.size() * 5 // 2)
    running = choose(b, replace(options, cache=bounded)).runner
    works = [start(folder, cache=bounded)[1] for folder in (a, c, a, b)]
    assert ["packed" in work for work in works] == [False, True, False, True]
    assert bounded.size() <= bounded.limit
    assert np.array_equal(whole(running, tokens(20)), start(a)[0])  # though its file was dropped


def test_without_room_the_weights_are_packed_in_memory(start, options, tiny_folder, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a file").touch()
    wanted, _ = start(tiny_folder, cache=None)
    assert np.array_equal(start(tiny_folder, cache=Cache(tmp_path / "a file", 1 << 30))[0], wanted)
    assert np.array_equal(start(tiny_folder, cache=replace(options.cache, limit=1000))[0], wanted)
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert (np.array_equal(start(tiny_folder)[0], wanted), packed_files(options)) == (True, [])


def test_a_process_that_holds_the_lock_costs_only_a_short_wait(start, options, tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0.1)
    with FileLock(options.cache.folder / "packing.lock"):
        logits, _ = start(tiny_folder)
    assert ("packed in memory" in caplog.text, packed_files(options)) == (True, [])
    assert np.array_equal(start(tiny_folder)[0], logits)


def test_a_warm_server_shares_its_pages_and_has_no_heavy_library(tmp_path):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = tiny.save(tmp_path / "m", words=tiny.tokenizer(OWN_TOOLS, extra=markers), vocab_size=tiny.VOCAB + 4)
    with LLM(folder) as llm, Server(tmp_path, MODEL_ID=folder) as server:
        asked = {"tools": [{"function": {"name": "now"}}], "logprobs": True, "seed": 1, "max_tokens": 5}
        reply = server.post("/v1/chat/completions", messages=[user("hi")], **asked).json()
        assert reply["choices"][0]["message"]["content"] == llm.chat([user("hi")], **asked)[0].text
        assert server.post("/complete", prompt="hi", regex="[a-z]").status_code == 200
        theirs = {mapping.path for mapping in server.worker().memory_maps()}
        with open("/proc/self/maps") as maps:
            ours = {line.split()[-1] for line in maps if "/kobento/weights/" in line and line.split()[1] == "r--s"}
    assert len(ours & theirs) == 1
    assert [path for path in theirs if any(f"/{name}/" in path for name in ("torch", "numba", "pandas", "h5py"))] == []


@pytest.mark.slow
def test_a_warm_start_needs_neither_torch_nor_the_hub_nor_glibc():
    hub_folder(SMOLLM2)
    script = """
import ctypes, sys, types
load = ctypes.CDLL
musl = types.SimpleNamespace(syscall=load(None).syscall)  # a C library without malloc_trim
ctypes.CDLL = lambda name, *a, **k: load(name, *a, **k) if name else musl
import kobento
for source in sys.argv[1:]:
    print(kobento.LLM(source).generate("the", max_tokens=2, ignore_eos=True)[0].finish_reason)
print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, SMOLLM2, DEMO]
    subprocess.run(command, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # a Hub that accepts, and never answers
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["length", "length", "False"]
    assert "The Hub doesn't answer" in done.stderr
