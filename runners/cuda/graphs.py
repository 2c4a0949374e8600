"""Steps over fixed buffers, padded to a few shapes, so that each shape can be a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch

from kobento.runners.base import BLOCK_SIZE, StepLimits
from kobento.runners.cuda.capture import CaptureFailed, Capturer, Work
from kobento.runners.hf.device_batch import DeviceBatch, StepShape, columns_of, upload, words_for
from kobento.runners.weights.floats import Array

# A step with a prompt is padded to a power of 2 between these numbers of tokens.
SHORTEST_PROMPT = 32
LONGEST_PROMPT = 1024  # with more tokens, a step's work takes longer than its launches
FEW_OUTPUTS = 8

Compute = Callable[[DeviceBatch], torch.Tensor]


def shapes_for(limits: StepLimits) -> list[StepShape]:
    """Returns the shapes that get a graph, the smallest first.

    Most steps with a prompt have few outputs, and a row of logits is dear, so each length also has a shape with few.
    """
    sizes = [1 << power for power in range(limits.rows.bit_length())]
    shapes = set()
    for rows in sizes:
        if rows <= limits.sequences:  # a step that only decodes
            shapes.add(StepShape(rows=rows, outputs=rows, groups=rows, group_size=1))
        if SHORTEST_PROMPT <= rows <= LONGEST_PROMPT:
            for outputs in (FEW_OUTPUTS, min(rows, limits.outputs)):
                groups = min(outputs, limits.sequences) + rows // limits.query_group
                shapes.add(StepShape(rows=rows, outputs=outputs, groups=groups, group_size=limits.query_group))
    return sorted(shapes)


class Graphs:
    """A graph for each shape.

    All share their inputs, their outputs and their memory, so a step's results last only until the next.
    """

    def __init__(
        self,
        compute: Compute,
        shapes: list[StepShape],
        widths: dict[str, int],
        entries: int,
        spare_block: int,
        device: str,
        capturer: Capturer | None,
    ) -> None:
        """Captures every shape. Raises CaptureFailed if one can't be captured, or if the graphs don't fit on the card.

        `widths` has the width of each kind of row from the host, and `entries` is the most that the block tables have.
        """
        self._memory = torch.zeros(words_for(shapes[-1], entries), dtype=torch.int64, device=device)
        self._from_host = {name: torch.zeros(shapes[-1].rows, width, device=device) for name, width in widths.items()}
        self._spare_slot = spare_block * BLOCK_SIZE
        width = compute(self._all_padding(shapes[0])).shape[1]
        self._replays: dict[StepShape, Work] = {}
        try:
            self._outputs = torch.empty(max(shape.outputs for shape in shapes), width, device=device)
            for shape in reversed(shapes):  # the largest first, so that the others fit in the memory that it leaves
                step = partial(_compute_into, compute, self._all_padding(shape), self._outputs[: shape.outputs])
                self._replays[shape] = capturer.capture(step) if capturer else step
        except torch.OutOfMemoryError as error:
            raise CaptureFailed(repr(error)) from error

    def _all_padding(self, shape: StepShape) -> DeviceBatch:
        """Returns a batch over the shared buffers, whose rows are all padding until `run` fills them in."""
        from_host = {name: rows[: shape.rows] for name, rows in self._from_host.items()}
        batch = DeviceBatch(shape, from_host, **columns_of(shape, self._memory.zero_()))
        batch.slots.fill_(self._spare_slot)
        return batch

    def run(
        self, shape: StepShape, flattened: Array, from_host: dict[str, Array], tokens: torch.Tensor | None
    ) -> torch.Tensor:
        """Uploads a step, replays its shape's graph, and returns the shared outputs.

        Any `tokens` are on the device, and replace those of the host.
        """
        upload(flattened, self._memory.device, self._memory)
        for name, rows in from_host.items():
            upload(rows, self._memory.device, self._from_host[name])
        if tokens is not None:
            torch.clamp(tokens, min=0, out=self._memory[: len(tokens)])  # a failed draw is negative
        self._replays[shape]()
        return self._outputs


def _compute_into(compute: Compute, batch: DeviceBatch, outputs: torch.Tensor) -> None:
    outputs.copy_(compute(batch))
