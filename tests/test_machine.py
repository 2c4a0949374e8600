"""The limits of containers and services, as the two versions of cgroups state them."""

import os
from types import SimpleNamespace

import psutil
import pytest

from kobento import operating_system
from kobento.runners import processes
from kobento.settings import read_settings

GIGABYTE = 1 << 30
V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/"


def v1(folder, quota, memory):
    limits = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}
    return {f"cpu/{folder}{name}": limit for name, limit in limits.items()} | {
        f"memory/{folder}memory.limit_in_bytes": memory
    }


@pytest.mark.parametrize(
    ("membership", "files", "cores", "gigabytes"),
    [
        ("0::/", {}, 16, 64),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, 64),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": 2 * GIGABYTE}, 2, 2),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 1", "a/b:c/memory.max": GIGABYTE}, 3, 1),
        (V1, v1("", -1, 9223372036854771712), 16, 64),
        (V1, v1("", 50_000, 4 * GIGABYTE), 1, 4),
        (V1, v1("docker/abc/", 400_000, 8 * GIGABYTE), 4, 8),
    ],
)
def test_a_cgroup_bounds_the_threads_and_the_memory(membership, files, cores, gigabytes, tmp_path, monkeypatch, caplog):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(operating_system, "CGROUPS", tmp_path)
    monkeypatch.setattr(operating_system, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIGABYTE))
    settings = read_settings()
    assert (settings.runner_options().threads, caplog.text) == (min(8, cores), "")
    assert settings.memory_budget().total == gigabytes * GIGABYTE - (400 << 20)
    assert processes.most_at_once() == {1: 1, 2: 2}.get(gigabytes, min(8, cores))
    assert read_settings(CPU_THREADS=32).runner_options().threads == cores
    assert f"CPU_THREADS is 32, but only {cores}" in caplog.text
