"""Keeps a server clear of BENTOML_HOME, whose disk may be full or read-only."""

import atexit
import os
import shutil
import sys
import tempfile

_METRICS = "_KOBENTO_METRICS_FOLDER"
_ROOM = 4 << 20  # bytes; a worker's metrics take some tens of kilobytes
_IN_MEMORY = "/dev/shm"


def make_metrics_folder() -> None:
    """In the supervisor. Metrics are sparse files that a worker maps, so on a full disk it would die of SIGBUS."""
    places = [_IN_MEMORY, os.environ.get("TMPDIR") or "/tmp"]
    for place in places:
        if os.access(place, os.W_OK) and shutil.disk_usage(place).free >= _ROOM:
            os.environ[_METRICS] = folder = tempfile.mkdtemp(prefix="kobento-metrics-", dir=place)
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            return
    sys.exit(f"Error: The metrics need a folder, and both {' and '.join(places)} are full or read-only. Set TMPDIR.")


def use_metrics_folder() -> None:
    """In a worker, before it makes its first metric."""
    if _METRICS in os.environ:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ[_METRICS]
