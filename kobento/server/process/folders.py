"""A server has its own folder for its metrics and its supervisor's sockets. BENTOML_HOME may be full or read-only."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

from kobento.operating_system import FOLDER_IN_MEMORY

_FOLDER_VARIABLE = "_KOBENTO_FOLDER"
_MIN_FREE_BYTES = 4 << 20  # a worker's metrics take some tens of kilobytes


def make_private_folder() -> Path:
    """Makes the server's folder, which only its owner can open, and returns it. The supervisor calls this.

    Metrics are sparse files that a worker maps, so on a full disk the worker would die of SIGBUS.
    """
    places = [FOLDER_IN_MEMORY, os.environ.get("TMPDIR") or "/tmp"]
    for place in places:
        if os.access(place, os.W_OK) and shutil.disk_usage(place).free >= _MIN_FREE_BYTES:
            folder = tempfile.mkdtemp(prefix="kobento-", dir=place)
            os.environ[_FOLDER_VARIABLE] = folder
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            return Path(folder)
    sys.exit(f"Error: The metrics need a folder, and both {' and '.join(places)} are full or read-only. Set TMPDIR.")


def use_for_metrics() -> None:
    """Has Prometheus keep its files in the server's folder. A worker calls this before it makes its first metric."""
    if _FOLDER_VARIABLE in os.environ:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ[_FOLDER_VARIABLE]
