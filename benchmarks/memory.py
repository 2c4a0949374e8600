"""Watches the anonymous memory of a tree of processes, which is what the system can't take back when it is short."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.05

# Python runs this first in every process that has its folder on PYTHONPATH.
_SITE = """
import pathlib

import kobento.operating_system

kobento.operating_system.CGROUPS = pathlib.Path(__file__).parent
"""


def anonymous_megabytes(root: psutil.Process) -> float:
    """Returns the anonymous memory of a process and all its descendants."""
    kilobytes = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(OSError):  # it has just ended
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith(("RssAnon", "RssShmem")):
                    kilobytes += int(line.split()[1])
    return kilobytes / 1024


class Peak:
    megabytes = 0.0


@contextlib.contextmanager
def peak_of(root: psutil.Process) -> Iterator[Peak]:
    """Yields the highest `anonymous_megabytes` since the block began, which a thread keeps up to date."""
    peak = Peak()
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            peak.megabytes = max(peak.megabytes, anonymous_megabytes(root))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


def told_of_a_limit(folder: Path, megabytes: int, checkout: Path) -> dict[str, str]:
    """Returns the variables with which Kobento finds a cgroup of this size, in `folder`. Nothing enforces the limit."""
    (folder / "memory.max").write_text(f"{megabytes << 20}\n")
    (folder / "sitecustomize.py").write_text(_SITE)
    return {"PYTHONPATH": f"{folder}:{checkout}"}
