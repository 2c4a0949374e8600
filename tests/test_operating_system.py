"""What differs on macOS, on Windows and on Arm, as far as a Linux machine can show it."""

import ctypes
import os
import re
import resource
import subprocess
import sys
import threading
from unittest.mock import Mock

import psutil
import pytest

from kobento import machine, operating_system
from kobento.engine.engine import Engine
from kobento.runners.cpu import precompile
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.native import target
from kobento.runners.native.instruction_sets import ARM, INSTRUCTION_SETS, X86, best_for
from tests.server.process import Server, until
from tests.support import ROOT


def test_only_one_file_knows_what_is_particular_to_linux():
    particular = re.compile(
        r"[\"']/(proc|sys|dev)/|\bsched_[gs]et|posix_f|MADV_|CDLL|sys\.platform|platform\.system|memfd|pidfd|O_TMPFILE"
    )
    files = [file for folder in ("kobento", "runners", "converters") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if particular.search(file.read_text())] == ["operating_system.py"]


@pytest.mark.slow
def test_without_linuxs_calls_a_model_is_fused_and_cached_and_a_worker_ends_with_its_supervisor(tiny_folder, tmp_path):
    path = os.pathsep.join([str(ROOT / "tests/without_linux"), str(ROOT)])
    with Server(tmp_path, PYTHONPATH=path, MODEL_ID=tiny_folder) as server:
        assert server.http.get("/v1/models").json()["data"][0]["runner"] == "fused"
        answer = server.post("/v1/completions", prompt="a", max_tokens=3, ignore_eos=True).json()
        assert answer["usage"]["completion_tokens"] == 3
        mapped = [region.path for region in server.worker().memory_maps()]
        assert any("/kobento/weights/" in file for file in mapped) and not any("/dev/shm/kobento" in f for f in mapped)
        assert "WARNING" not in server.log
        server.process.kill()
        until(lambda: not server.processes())


def test_without_fallocate_a_file_still_gets_its_room_or_an_error(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    size = (3 << 20) + 5
    with (tmp_path / "fits").open("w+b") as file:
        operating_system.reserve(file, size)
        status = os.fstat(file.fileno())
        assert status.st_size == size <= 512 * status.st_blocks
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, before[1]))
    try:
        with pytest.raises(OSError, match="too large"), (tmp_path / "full").open("w+b") as file:
            operating_system.reserve(file, size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def as_a_mac(monkeypatch, numbers):
    """Leaves the C library nothing but a `sysctlbyname` that knows these numbers."""
    pointer_to = ctypes.POINTER
    parameters = ctypes.c_char_p, pointer_to(ctypes.c_int32), pointer_to(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, *parameters, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name.decode() not in numbers or size[0] < 4 or new_value or new_size:
            return -1
        value[0] = numbers[name.decode()]
        return 0

    monkeypatch.setattr(operating_system, "_c_function", {"sysctlbyname": sysctlbyname}.get)


@pytest.fixture
def eight_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    for name in ("CGROUPS", "CORES"):
        monkeypatch.setattr(operating_system, name, tmp_path)


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(0, "neon-dot"), (1, "neon-bf16")])
def test_a_mac_tells_its_features_and_its_fast_cores(has_bfloat16, expected, eight_cores, monkeypatch):
    features = {"FEAT_LSE": 1, "FEAT_DotProd": 1, "FEAT_BF16": has_bfloat16}
    numbers = {f"hw.optional.arm.{name}": value for name, value in features.items()}
    as_a_mac(monkeypatch, numbers | {"hw.perflevel0.logicalcpu": 4})
    assert best_for(frozenset({"neon", *operating_system.arm_features()})) == expected
    assert (machine.usable_cores(), machine.allowed_cores()) == (4, 8)


@pytest.mark.parametrize(
    ("capacities", "fast", "threads", "pinned"),
    [
        ([], 8, 2, []),
        ([1024] * 8, 8, 2, []),
        ([414] * 4 + [1024] * 4, 4, 3, [{4, 5, 6, 7}] * 2),
        ([414] * 4 + [1024] * 4, 4, 5, []),  # whoever asks for more threads wants the slow cores too
        ([280] * 3 + [855] * 4 + [1024], 5, 2, [{3, 4, 5, 6, 7}]),
    ],
)
def test_threads_keep_to_the_fast_cores(capacities, fast, threads, pinned, eight_cores, tmp_path, monkeypatch):
    for cpu, capacity in enumerate(capacities):
        (tmp_path / f"cpu{cpu}").mkdir()
        (tmp_path / f"cpu{cpu}" / "cpu_capacity").write_text(f"{capacity}\n")
    calls = {}
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: calls.update({threading.current_thread(): cpus}))
    assert machine.usable_cores() == fast
    ThreadPool(threads)  # dropping it waits for its helpers
    assert list(calls.values()) == pinned
    assert threading.current_thread() not in calls

    calls.clear()
    engine = Engine(Mock(busy=False, take_events=list), threads)
    engine.call(lambda: None)
    engine.close()
    assert list(calls.values()) == pinned[:1]
    assert threading.current_thread() not in calls


def test_a_laptop_with_avx_vnni_and_no_avx512_gets_its_dots():
    assert best_for(INSTRUCTION_SETS["avx2"].features | {"avxvnni"}) == "avx-vnni"
    assert best_for(INSTRUCTION_SETS["avx512-vnni"].features | {"avxvnni"}) == "avx512-vnni"


def test_an_image_has_the_kernels_of_its_own_architecture(monkeypatch):
    monkeypatch.setattr(target, "HOST_ARCHITECTURE", ARM)
    assert precompile._common_instruction_sets() == ["neon-bf16", "neon-dot", "neon"]
    monkeypatch.setattr(target, "HOST_ARCHITECTURE", X86)
    with_avx2 = [name for name, each in INSTRUCTION_SETS.items() if "avx2" in each.features]
    assert precompile._common_instruction_sets() == with_avx2


@pytest.mark.parametrize("statement", ["import kobento.cli", "import kobento.runners.processes", "kobento.LLM"])
def test_windows_is_told_to_use_wsl(statement):
    script = f"import os, sys, kobento.operating_system; del os.register_at_fork; sys.platform = 'win32'; {statement}"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "On Windows, use WSL" in done.stderr.splitlines()[-1]
    assert statement != "import kobento.cli" or done.stderr.startswith("Error: ")
