"""torch weights to the panels that matmul.py describes."""

import ctypes
import mmap

import numpy as np
import torch

from runners.fused.matmul import Matrix
from runners.fused.tile import PANEL
from runners.native.memory import Floats, aligned_floats
from runners.native.simd import LANES

ARENA_WORDS = 1 << 24  # numpy asks for huge pages for large arrays only, so small matrices share one
SLAB = 4096  # output columns that are packed at a time


def whole_panels(width: int) -> int:
    return -(-width // PANEL) * PANEL


def as_floats(values: torch.Tensor, length: int = 0) -> Floats:
    """A float32 copy, padded with zeros to `length`."""
    return np.pad(values.detach().float().numpy(), (0, max(0, length - len(values))))


class Packer:
    def __init__(self) -> None:
        self._arena = aligned_floats(0)

    def pack(self, weight: torch.Tensor) -> Matrix:
        """`weight` is [outputs, inputs], in float32 or bfloat16. It is used up, so that no model is in memory twice."""
        outputs, depth = weight.shape
        panels, line = whole_panels(outputs) // PANEL, LANES if weight.dtype == torch.bfloat16 else PANEL
        words = self._allocate(panels * depth * line)
        packed = torch.from_numpy(words).view(weight.dtype).view(panels, -1)
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        for start in range(0, outputs, SLAB):
            slab = weight[start : start + SLAB]
            padded = torch.nn.functional.pad(slab, (0, 0, 0, -len(slab) % PANEL))
            lines = padded.reshape(-1, 2, LANES, depth).permute(order)
            packed[start // PANEL :][: len(lines)].view(lines.shape).copy_(lines)
            discard(slab)
        discard(weight.T)
        return Matrix(words, panels, depth, line)

    def _allocate(self, count: int) -> Floats:
        if count > len(self._arena):
            self._arena = aligned_floats(max(count, ARENA_WORDS))
        words, self._arena = self._arena[:count], self._arena[count:]
        return words


def discard(tensor: torch.Tensor) -> None:
    """Give a contiguous tensor's whole pages back to the system. Its values are lost.

    Dropping the tensor would not do: all of a checkpoint's tensors share one mapping of the file.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.is_contiguous() and start < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
