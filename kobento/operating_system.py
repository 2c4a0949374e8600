"""All that differs between Linux and macOS is asked for here.

Where Linux has a call or a file for something, this module looks for that, and otherwise does without it.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from kobento.errors import KobentoError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
CORES = Path("/sys/devices/system/cpu")
FOLDER_IN_MEMORY = "/dev/shm"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's driver, the same under WSL, and AMD's

_FAST_SHARE = 3 / 4  # a fast core has at least this share of the fastest one's capacity
_ZEROS_AT_ONCE = 1 << 20  # bytes
_PR_SET_PDEATHSIG = 1  # prctl's option for the signal that a process gets when its parent dies
_PARENT_POLL_SECONDS = 1
_ASK_FOR_AMX = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

# Arm's features by LLVM's names. Linux has each as a bit of an entry in the auxiliary vector, and macOS as a sysctl.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "lse": (_AT_HWCAP, 8, "hw.optional.arm.FEAT_LSE"),
    "dotprod": (_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "bf16": (_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}


def refuse_windows() -> None:
    """Raises KobentoError on Windows, where only the client works."""
    if sys.platform == "win32":
        raise KobentoError(
            "Kobento runs on Linux and macOS. On Windows, use WSL: run `wsl --install`, and install it there."
        )


def _c_function(name: str) -> Any:
    """Returns a function of the C library, or None if this system has none of that name."""
    return getattr(ctypes.CDLL(None), name, None)


def _sysctl(name: str) -> int:
    """Returns one of macOS's numbers, or 0 if this system doesn't have it."""
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    if read := _c_function("sysctlbyname"):
        read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def arm_features() -> set[str]:
    """Returns those optional features of this Arm CPU that the kernels can use."""
    read_entry = _c_function("getauxval")
    if not read_entry:
        return {feature for feature, (_, _, name) in _ARM_FEATURES.items() if _sysctl(name)}
    read_entry.restype = ctypes.c_ulong
    return {feature for feature, (entry, bit, _) in _ARM_FEATURES.items() if read_entry(entry) >> bit & 1}


def ask_for_amx() -> bool:
    """Asks Linux to let this process use Intel's AMX, and returns whether it may."""
    return sys.platform == "linux" and _c_function("syscall")(*_ASK_FOR_AMX) == 0


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DEVICES))


def allowed_cpus() -> set[int]:
    """Returns the numbers of the logical cores on which the calling thread may run."""
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def count_fast_cores() -> int:
    """Returns how many of the allowed cores are of the fast kind. Where they are all alike, that is all of them."""
    return _sysctl("hw.perflevel0.logicalcpu") or len(_fast_cpus())


def keep_to_fast_cores(threads: int) -> None:
    """Keeps the calling thread off the slow cores, if there are fast ones for all the `threads` that it works with.

    macOS has no such call, and puts a busy thread on a fast core by itself.
    """
    fast = _fast_cpus()
    if hasattr(os, "sched_setaffinity") and threads <= len(fast) < len(allowed_cpus()):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, fast)


def _fast_cpus() -> set[int]:
    """Returns the allowed cores that Linux rates highest, or all of them if it rates none."""
    allowed = allowed_cpus()
    try:
        capacities = {cpu: int((CORES / f"cpu{cpu}" / "cpu_capacity").read_text()) for cpu in allowed}
    except OSError:
        return allowed
    enough = _FAST_SHARE * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= enough}


def core_quotas() -> list[float]:
    """Returns how many cores' worth of time each cgroup around this process allows."""
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [quota / period for quota, period in quotas]


def memory_limits() -> list[int]:
    """Returns how many bytes each cgroup around this process allows."""
    return [limit for (limit,) in [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]]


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


def return_freed_memory() -> None:
    """Hands freed memory back to the system.

    Loading frees tens of megabytes that glibc would keep. Other C libraries have no such call.
    """
    if trim := _c_function("malloc_trim"):
        trim(0)


def reserve(file: BinaryIO, size: int) -> None:
    """Gives an empty file its size and its room on the disk, so that a full disk raises OSError here.

    Otherwise a write to a mapping of the file would kill the process.
    """
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, _ZEROS_AT_ONCE):
        file.write(bytes(min(_ZEROS_AT_ONCE, size - start)))
    file.flush()


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


def end_with_parent() -> None:
    """Has this process get SIGTERM when its parent dies."""
    if prctl := _c_function("prctl"):
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="kobento-parent-watcher", daemon=True).start()
