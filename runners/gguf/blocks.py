"""This module reads ggml's quantised types.

The gguf package decodes them, and the codes and steps follow from what it gives.
"""

from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from kobento.runners.weights.floats import Array
from kobento.runners.weights.groups import Coding, Groups

# The coding that holds a type's values, and the bytes of a block that are its codes.
_KEPT = {
    "Q2_K": (Coding(2, 16, affine=True, factor_bytes=1), slice(16, 80)),
    "Q3_K": (Coding(3, 16, factor_bytes=1), slice(0, 96)),
    "Q4_0": (Coding(4, 32), slice(2, None)),
    "Q4_1": (Coding(4, 32, affine=True), slice(4, None)),
    "Q4_K": (Coding(4, 32, affine=True), slice(16, None)),
    "Q5_0": (Coding(5, 32), slice(2, None)),
    "Q5_1": (Coding(5, 32, affine=True), slice(4, None)),
    "Q5_K": (Coding(5, 32, affine=True), slice(16, None)),
    "Q6_K": (Coding(6, 16), slice(0, 192)),
    "Q8_0": (Coding(8, 32), slice(2, None)),
}
CODINGS = [coding for coding, _ in _KEPT.values()]


def _block_bytes(kind: GGMLQuantizationType) -> int:
    _, size = GGML_QUANT_SIZES[kind]
    return size


@dataclass(frozen=True)
class Blocks:
    """This is the Decoder of a GGUF tensor, in which each row is a series of blocks."""

    kind: GGMLQuantizationType
    order: tuple[int, ...] = ()  # if a row's equal runs of values were rearranged, where each one is stored
    run: int = 0  # the values in each of those runs

    @staticmethod
    def decodes(kind: GGMLQuantizationType) -> bool:
        """Whether the gguf package can decode this type."""
        try:
            dequantize(np.zeros((1, _block_bytes(kind)), np.uint8), kind)
        except NotImplementedError:
            return False
        return True

    @property
    def coding(self) -> Coding | None:
        if self.kind.name not in _KEPT:
            return None
        coding, _ = _KEPT[self.kind.name]
        return coding if self.run % coding.group == 0 else None  # rearranging must not split a group

    def floats(self, rows: Array) -> Array:
        with np.errstate(invalid="ignore"):
            values = dequantize(np.ascontiguousarray(rows), self.kind)
        if self.order:
            return values.reshape(*values.shape[:-1], -1, self.run)[..., self.order, :].reshape(values.shape)
        return values

    def groups(self, rows: Array) -> Groups:
        """Returns the rows as codes and factors.

        A group's step and minimum follow from the values that it would have with every code at its lowest, and at its
        highest.
        """
        coding, code_bytes = _KEPT[self.kind.name]

        def grouped(stored: Array) -> Array:
            return self.floats(stored).reshape(len(rows), -1, coding.group)

        def with_codes(byte: int) -> Array:
            """Returns the value that each group would have if all the bytes of its codes were `byte`."""
            blocks = rows.reshape(len(rows), -1, _block_bytes(self.kind)).copy()
            blocks[..., code_bytes] = byte
            return grouped(blocks.reshape(rows.shape))[..., :1]

        highest = 2**coding.bits - 1
        low = with_codes(0x80 if coding.bits == 8 else 0)  # only Q8_0's codes are signed
        steps = (with_codes(0xFF) - low) / highest if coding.affine else -low / 2 ** (coding.bits - 1)
        with np.errstate(invalid="ignore"):  # a NaN gets any code, and stays in the factors
            codes = np.rint((grouped(rows) - low) / np.where(steps == 0, 1, steps)).clip(0, highest).astype(np.uint8)
        return Groups(codes, np.concatenate([steps, -low], axis=-1) if coding.affine else steps)
