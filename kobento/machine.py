"""This module finds the cores and the memory that this process may use."""

import math

import psutil

from kobento import operating_system

RUNTIME_MEGABYTES = 400  # what a server takes beside weights and KV caches: its code, a tokenizer and a step's buffers


def allowed_cores() -> int:
    """Returns the number of logical cores that the process's affinity and quota allow."""
    return min([len(operating_system.allowed_cpus()), *map(math.ceil, operating_system.core_quotas())])


def usable_cores() -> int:
    """Returns the number of allowed cores, but no more than the machine has physical ones, or fast ones.

    A step would wait for the tasks that a slow core has taken.
    """
    cores = min(allowed_cores(), operating_system.count_fast_cores())
    return min(cores, psutil.cpu_count(logical=False) or cores)


def usable_megabytes() -> int:
    """Returns the machine's memory, or the limit of a cgroup if that is lower."""
    return min([psutil.virtual_memory().total, *operating_system.memory_limits()]) >> 20
