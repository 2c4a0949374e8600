"""The memory behind the KV blocks, in the layout that attention.py describes."""

from itertools import accumulate

from kobento.runners.base import BLOCK_SIZE, pool_blocks
from kobento.runners.cpu.attention import LayerCache
from kobento.runners.cpu.repack import whole_panels
from kobento.runners.models.config import Attention
from kobento.runners.native.memory import Rows, aligned_floats

SKEW = 16 * 17  # words between blocks, so that the same page of every block doesn't fall in the same cache sets


class KVPool:
    """A block holds all its layers together, so the pages in use are those of the blocks in use."""

    def __init__(self, layers: dict[int, Attention], format: int, context: int, budget_bytes: int) -> None:
        """`layers` are those that keep keys and values."""
        shapes = {index: (attention.kv_heads, attention.head_size) for index, attention in layers.items()}
        pages = {layer: BLOCK_SIZE * whole_panels(size) // format for layer, (_, size) in shapes.items()}
        offsets = list(accumulate((2 * heads * pages[layer] for layer, (heads, _) in shapes.items()), initial=0))
        stride = offsets[-1] + SKEW
        self.kv_bytes_per_token = 4 * stride // BLOCK_SIZE
        self.block_count = pool_blocks(budget_bytes, self.kv_bytes_per_token, context)
        words = aligned_floats(self.block_count * stride)
        self.blocks = words.reshape(self.block_count, stride)
        self.layers = {
            layer: LayerCache(Rows(words[offset:], stride), heads, size, whole_panels(size), format, pages[layer])
            for (layer, (heads, size)), offset in zip(shapes.items(), offsets, strict=False)
        }
