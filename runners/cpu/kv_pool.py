"""The memory behind the blocks, in the layouts that kv_pages.py and recurrence.py describe."""

from itertools import accumulate

import numpy as np

from kobento.runners.base import BLOCK_SIZE, pool_blocks
from kobento.runners.cpu.ops.kv_pages import LayerCache
from kobento.runners.cpu.ops.recurrence import CHANNELS, STRIP, State
from kobento.runners.cpu.packing.repack import whole_panels
from kobento.runners.cpu.tiles.tile import INT16
from kobento.runners.models.config import Attention, Convolution, GatedDelta, ModelConfig
from kobento.runners.native.memory import Rows, aligned_floats

SKEW = 16 * 17  # words between blocks, so that the same page of every block doesn't fall in the same cache sets


class KVPool:
    """A block holds all layers' keys and values of some tokens, or else some pieces of a recurrent state.

    So the pages in use are those of the blocks in use, and both kinds come out of one budget.
    """

    def __init__(self, config: ModelConfig, format: int, context: int, sequences: int, budget_bytes: int) -> None:
        shapes = {index: (attention.kv_heads, attention.head_size) for index, attention in config.kv_layers.items()}
        per_word, scale_words = (2, 2 * BLOCK_SIZE) if format == INT16 else (1, 0)
        pages = {layer: BLOCK_SIZE * whole_panels(size) // per_word for layer, (_, size) in shapes.items()}
        head_words = {layer: 2 * page + scale_words for layer, page in pages.items()}
        sizes = [heads * head_words[layer] for layer, (heads, _) in shapes.items()]
        # An encoder has no use for a layer's keys and values after that layer, so all have the same place.
        offsets = [*[0] * len(sizes), max(sizes)] if config.encoder else list(accumulate(sizes, initial=0))
        pieces = _state_pieces(config)
        room = max([offsets[-1], *(words for _, words in pieces.values())])
        places, self.state_blocks = _placed(pieces, room)
        stride = room + SKEW
        self.kv_bytes_per_token = 4 * stride // BLOCK_SIZE
        self.block_count = pool_blocks(budget_bytes, self.kv_bytes_per_token, context, sequences, self.state_blocks)
        words = aligned_floats(self.block_count * stride)
        self.blocks = words.reshape(self.block_count, stride)
        self.layers = {
            layer: LayerCache(
                Rows(words[offset:], stride),
                heads,
                size,
                whole_panels(size),
                format,
                per_word,
                pages[layer],
                head_words[layer],
            )
            for (layer, (heads, size)), offset in zip(shapes.items(), offsets, strict=False)
        }
        self.states = {part: State(Rows(words, stride), np.array(places[part]), *pieces[part]) for part in pieces}


Recurrent = Convolution | GatedDelta


def _state_pieces(config: ModelConfig) -> dict[Recurrent, tuple[int, int]]:
    """How many each part has, and the words in one."""
    pieces: dict[Recurrent, tuple[int, int]] = {}
    for mixer in (layer.mixer for layer in config.layers):
        if not isinstance(mixer, Attention):
            pieces[mixer.convolution] = (
                -(-mixer.convolution.channels // CHANNELS),
                (mixer.convolution.taps - 1) * CHANNELS,
            )
        if isinstance(mixer, GatedDelta):
            pieces[mixer] = mixer.value_heads, mixer.key_size * -(-mixer.value_size // STRIP) * STRIP
    return pieces


def _placed(pieces: dict[Recurrent, tuple[int, int]], room: int) -> tuple[dict[Recurrent, list[tuple[int, int]]], int]:
    """Each piece's block and first word, and the number of blocks. The largest go first, which leaves fewer gaps."""
    places: dict[Recurrent, list[tuple[int, int]]] = {part: [] for part in pieces}
    blocks = used = 0
    for part, (count, words) in sorted(pieces.items(), key=lambda item: -item[1][1]):
        for _ in range(count):
            if not blocks or used + words > room:
                blocks, used = blocks + 1, 0
            places[part].append((blocks - 1, used))
            used += words
    return places, blocks
