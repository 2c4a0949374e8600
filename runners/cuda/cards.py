"""The sizes of a GPU, which the kernels' grids and tiles are cut to fit."""

import functools
from typing import NamedTuple

import torch
import triton


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # how much shared memory one program may use


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":  # the interpreter runs one program after another
        return Card(processors=2, shared_bytes=64 << 10)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(properties["multiprocessor_count"], properties["max_shared_mem"])
