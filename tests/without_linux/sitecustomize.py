"""With this folder on PYTHONPATH, a process lacks the calls and files that Linux has and macOS doesn't."""

import ctypes
import mmap
import os
from pathlib import Path

from kobento import operating_system

for name in ("posix_fallocate", "posix_fadvise", "sched_getaffinity", "sched_setaffinity", "memfd_create", "O_TMPFILE"):
    vars(os).pop(name, None)
vars(mmap).pop("MADV_HUGEPAGE", None)


def find_function(library, name, find=ctypes.CDLL.__getitem__):
    if name in ("getauxval", "malloc_trim", "prctl"):
        raise AttributeError(name)
    return find(library, name)


ctypes.CDLL.__getitem__ = find_function

for name in ("CGROUPS", "MEMBERSHIP", "CORES", "FOLDER_IN_MEMORY"):
    setattr(operating_system, name, Path("/absent"))
