"""This module finds the cores and the memory that this process may use."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

RUNTIME_MEGABYTES = 400  # what a server takes beside weights and KV caches: its code, a tokenizer and a step's buffers


def allowed_cores() -> int:
    """Returns the number of logical cores that the process's affinity and quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_cores() -> int:
    """Returns the number of allowed cores, but no more than the machine has physical ones."""
    cores = allowed_cores()
    return min(cores, psutil.cpu_count(logical=False) or cores)


def usable_megabytes() -> int:
    """Returns the machine's memory, or the limit of a cgroup if that is lower."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)]) >> 20


def return_freed_memory() -> None:
    """Hands freed memory back to the system.

    Loading frees tens of megabytes that glibc would keep. Other C libraries have no such call.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for the process's cgroup and each above it that sets a limit.

    cgroup v1 has a tree for each controller, and v2 one for all, which has no name. In a container, the top of the tree
    is the container's own cgroup.
    """
    own = _own_cgroup(controller)
    for group in (own, *own.parents):
        numbers: list[int] = []
        try:
            for file in files:
                words = (CGROUPS / controller / group / file).read_text().split()
                numbers.extend(int(word) for word in words)
        except (OSError, ValueError):  # v2 writes no limit as "max"
            continue
        if numbers[0] > 0:  # and v1 as -1
            yield numbers


def _own_cgroup(controller: str) -> Path:
    """Returns the path of the process's cgroup within the controller's tree, or the tree's top if none is listed."""
    if MEMBERSHIP.exists():
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(path.lstrip("/"))
    return Path()
