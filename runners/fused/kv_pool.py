"""The memory behind the KV blocks, in the layout that attention.py describes."""

from itertools import accumulate

from runners.base import BLOCK_SIZE, MAX_BATCH_SEQUENCES, blocks_for
from runners.fused.attention import LayerCache
from runners.fused.packing import whole_panels
from runners.native.memory import Rows, aligned_floats

MIN_BLOCKS = 2  # room for the check against the stock model


class KVPool:
    """A block holds all its layers together, so the pages in use are those of the blocks in use."""

    def __init__(self, shapes: dict[int, tuple[int, int]], context: int, budget_bytes: int) -> None:
        """`shapes` has (KV heads, head size) for each layer that keeps keys and values."""
        sizes = [heads * BLOCK_SIZE * (size + whole_panels(size)) for heads, size in shapes.values()]
        self.block_count = max(
            MIN_BLOCKS, min(budget_bytes // (4 * sum(sizes)), MAX_BATCH_SEQUENCES * blocks_for(context))
        )
        self.token_bytes = 4 * sum(sizes) // BLOCK_SIZE
        words = aligned_floats(self.block_count * sum(sizes))
        self.layers = {
            layer: LayerCache(Rows(words[offset:], sum(sizes)), heads, size, whole_panels(size))
            for (layer, (heads, size)), offset in zip(shapes.items(), accumulate([0, *sizes]), strict=False)
        }
