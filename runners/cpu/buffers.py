"""Buffers are the memory in which one operation leaves its rows for the next."""

import weakref
from dataclasses import dataclass, field

from kobento.runners.cpu.ops.hadamard import padded
from kobento.runners.native import amx
from kobento.runners.native.memory import Floats, Rows, aligned_floats

ROW_SLACK = 80  # words: a loop may run four vectors past a row's end, and a tile's rows stay out of one cache set
_SPARE_ROWS = amx.BLOCK if amx.HAS_AMX else 0  # AMX's tiles read past a buffer's last row


@dataclass(eq=False)
class Buffer:
    """The rows that an operation writes. Once the forward pass has dropped it, a later one may reuse its memory."""

    rows: Rows
    width: int
    encoded: bool = False  # its rows are already in the form that the next product's tile takes
    encodings: dict[object, "Buffer"] = field(default_factory=dict)  # encoded copies of its present values

    def changed(self) -> Rows:
        """Returns the rows for an operation that writes to them, and forgets their encodings."""
        self.encodings.clear()
        return self.rows

    def columns(self, start: int) -> Rows:
        """Returns the rows from column `start` on."""
        return Rows(self.rows.data[start:], self.rows.stride)

    def as_array(self) -> Floats:
        return self.rows.data.reshape(-1, self.rows.stride)[:, : self.width]


class Buffers:
    """A pool of buffers. Layers reuse the same few, which keeps them in the CPU's cache."""

    def __init__(self) -> None:
        self._memory: dict[object, Rows] = {}
        self._in_use: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()

    def take(self, purpose: object, height: int, width: int, encoded: bool) -> Buffer:
        """Returns a buffer whose memory no live buffer has.

        A piece of memory only ever serves one purpose, so its padding stays as that purpose leaves it.
        """
        slot = 0
        while (purpose, height, width, slot) in self._in_use:
            slot += 1
        key = (purpose, height, width, slot)
        if key not in self._memory:
            stride = padded(width) + ROW_SLACK
            words = aligned_floats((height + _SPARE_ROWS) * stride)
            self._memory[key] = Rows(words[: height * stride], stride)
        buffer = Buffer(self._memory[key], width, encoded)
        self._in_use[key] = buffer
        return buffer
