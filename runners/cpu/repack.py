"""torch weights to the strips that matmul.py describes."""

import ctypes
import mmap

import numpy as np
import torch

from kobento.runners.cpu.hadamard import HADAMARD_BLOCK, rotated_weights
from kobento.runners.cpu.matmul import Matrix
from kobento.runners.cpu.quantizing import quantized_weights
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32, INT8, PANEL, STEP_LINES
from kobento.runners.native.memory import Floats, aligned_floats
from kobento.runners.native.simd import LANES

ARENA_WORDS = 1 << 24  # numpy asks for huge pages for large arrays only, so small matrices share one
SLAB_VALUES = 1 << 20  # that are packed at a time

FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.int8: INT8}


def whole_panels(width: int) -> int:
    return -(-width // PANEL) * PANEL


def as_floats(values: torch.Tensor, length: int = 0) -> Floats:
    """A float32 copy, padded with zeros to `length`."""
    return np.pad(values.detach().float().numpy(), (0, max(0, length - len(values))))


def side_by_side(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Their outputs, padded so that each has one strip of every panel."""
    padding = left.new_zeros(-len(left) % LANES, *left.shape[1:])
    return torch.cat([left, padding, right, padding])


class Repacker:
    def __init__(self) -> None:
        self._arena = aligned_floats(0)

    def pack(self, weight: torch.Tensor, format: int) -> Matrix:
        """`weight` is [outputs, inputs]. It is used up, so that no model is in memory twice."""
        outputs, inputs = weight.shape
        panels = whole_panels(outputs) // PANEL
        padding = -inputs % (HADAMARD_BLOCK if format == INT8 else STEP_LINES * format)
        lines = (inputs + padding) // format
        scales = np.zeros(panels * PANEL if format == INT8 else 0, np.float32)
        words = self._allocate(panels * lines * PANEL)
        strips = torch.from_numpy(words).view(torch.int32).view(-1, lines, LANES)
        step = whole_panels(SLAB_VALUES // inputs + 1)
        for start in range(0, outputs, step):
            slab = weight[start : start + step]
            margins = (0, padding, 0, -len(slab) % PANEL)
            values = (torch.nn.functional.pad(slab, margins) if any(margins) else slab).contiguous()
            if format == INT8:
                values, scales[start : start + step] = quantized_weights(rotated_weights(values))
            strips[start // LANES :][: step // LANES] = values.view(torch.int32).view(-1, LANES, lines).transpose(1, 2)
            discard(slab)
        discard(weight.T)
        return Matrix(words, panels, lines, format, scales)

    def _allocate(self, count: int) -> Floats:
        if count > len(self._arena):
            self._arena = aligned_floats(max(count, ARENA_WORDS))
        words = self._arena[:count]
        self._arena = self._arena[count:]
        return words


def discard(tensor: torch.Tensor) -> None:
    """Give a contiguous tensor's whole pages back to the system. Its values are lost.

    Dropping the tensor would not do: all of a checkpoint's tensors share one mapping of the file.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.is_contiguous() and start < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
