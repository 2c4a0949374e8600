"""Allocates the memory behind the blocks, in the layouts that ops/kv_pages.py and ops/recurrence.py describe."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, GUESSING_SEQUENCES, LONGEST_WHOLE, pool_blocks
from kobento.runners.cpu.ops.kv_pages import LayerCache
from kobento.runners.cpu.ops.recurrence import CHANNELS, STRIP, State
from kobento.runners.cpu.packing.repack import whole_panels
from kobento.runners.cpu.tiles.tile import INT16, tile_for
from kobento.runners.models.config import Attention, Convolution, GatedDelta, ModelConfig
from kobento.runners.native.memory import Rows, aligned_floats

SKEW = 16 * 17  # words between blocks, so that the same page of every block doesn't fall in the same cache sets

Recurrent = Convolution | GatedDelta


class KVPool:
    """The blocks of one model, and where each layer's cache and each recurrent state lies in them.

    A block holds all layers' keys and values of some tokens, or else some pieces of a recurrent state. So the pages in
    use are those of the blocks in use, and both kinds come out of one budget.
    """

    def __init__(self, config: ModelConfig, format: int, context: int, sequences: int, budget_bytes: int) -> None:
        layouts = {layer: _layer_layout(attention, format) for layer, attention in config.kv_layers.items()}
        layer_words = [layout.heads * layout.head_words for layout in layouts.values()]
        can_pause = config.is_encoder and context > LONGEST_WHOLE
        kept_width = _kept_width(config) if can_pause else 0
        if config.is_encoder:
            # It has no use for a layer's keys and values after that layer, so the layers share their place. A pass
            # that pauses needs two, since it writes the next layer's while other tokens are yet to read these.
            shared_places = 2 if can_pause else 1
            offsets = [(index % shared_places) * max(layer_words) for index in range(len(layer_words))]
            kv_words = shared_places * max(layer_words)
        else:
            *offsets, kv_words = accumulate(layer_words, initial=0)

        pieces = _state_pieces(config)
        largest_piece = max((part.words for part in pieces.values()), default=0)
        block_words = max(kv_words + BLOCK_SIZE * kept_width, largest_piece)
        places, self.state_blocks = _placed(pieces, block_words)

        stride = block_words + SKEW
        self.kv_bytes_per_token = 4 * stride // BLOCK_SIZE  # a word has 4 bytes
        self.block_count = pool_blocks(budget_bytes, self.kv_bytes_per_token, context, sequences, self.state_blocks)
        # Guesses are run on these states, which lie after the blocks that the scheduler gives out.
        spare_blocks = self.block_count + np.arange(GUESSING_SEQUENCES * self.state_blocks)
        self.spare_states = spare_blocks.reshape(GUESSING_SEQUENCES, self.state_blocks)
        words = aligned_floats((self.block_count + len(spare_blocks)) * stride)
        self.blocks = words.reshape(-1, stride)
        # [block, position, column]: where an encoder's long text has its rows while its pass is paused
        kept_words = self.blocks[:, kv_words : kv_words + BLOCK_SIZE * kept_width]
        self.kept = kept_words.reshape(len(self.blocks), BLOCK_SIZE, kept_width)

        self.layers: dict[int, LayerCache] = {}
        for (layer, layout), offset in zip(layouts.items(), offsets, strict=True):
            self.layers[layer] = LayerCache(
                blocks=Rows(words[offset:], stride),
                heads=layout.heads,
                head_size=layout.head_size,
                padded_size=whole_panels(layout.head_size),
                format=format,
                tile=tile_for(format),
                per_word=layout.per_word,
                page_words=layout.page_words,
                head_words=layout.head_words,
            )
        self.states: dict[Recurrent, State] = {}
        for part, (count, piece_words) in pieces.items():
            self.states[part] = State(
                blocks=Rows(words, stride), places=np.array(places[part]), pieces=count, piece_words=piece_words
            )


def _kept_width(config: ModelConfig) -> int:
    """Returns the most values that a token has at a pause: its residual stream, its queries and RoPE's angles."""
    attentions = config.attentions.values()
    ropes = {attention.rope for attention in attentions if attention.rope}
    widest = max(attention.output.outputs + attention.qkv[0].outputs for attention in attentions)
    return widest + sum(2 * rope.pairs for rope in ropes)


class _LayerLayout(NamedTuple):
    """The sizes of one layer's part of a block."""

    heads: int
    head_size: int
    per_word: int  # values in a word
    page_words: int
    head_words: int  # a page of keys, a page of values, and any scales


def _layer_layout(attention: Attention, format: int) -> _LayerLayout:
    if format == INT16:
        per_word = 2
        scale_words = 2 * BLOCK_SIZE  # one for each key, and one for each value
    else:
        per_word = 1
        scale_words = 0
    page_words = BLOCK_SIZE * whole_panels(attention.head_size) // per_word
    return _LayerLayout(
        heads=attention.kv_heads,
        head_size=attention.head_size,
        per_word=per_word,
        page_words=page_words,
        head_words=2 * page_words + scale_words,
    )


class _Pieces(NamedTuple):
    """The pieces into which one recurrent part's state is cut."""

    number: int
    words: int  # in each


def _state_pieces(config: ModelConfig) -> dict[Recurrent, _Pieces]:
    """Returns the number and size of the pieces of each convolution's and each delta rule's state."""
    pieces: dict[Recurrent, _Pieces] = {}
    for layer in config.layers:
        mixer = layer.mixer
        if not isinstance(mixer, Attention):
            convolution = mixer.convolution
            pieces[convolution] = _Pieces(
                number=-(-convolution.channels // CHANNELS), words=(convolution.taps - 1) * CHANNELS
            )
        if isinstance(mixer, GatedDelta):
            strips = -(-mixer.value_size // STRIP)
            pieces[mixer] = _Pieces(number=mixer.value_heads, words=mixer.key_size * strips * STRIP)
    return pieces


def _placed(pieces: dict[Recurrent, _Pieces], block_words: int) -> tuple[dict[Recurrent, list[tuple[int, int]]], int]:
    """Returns each piece's block and first word, and the number of blocks.

    The largest pieces are placed first, which leaves fewer gaps.
    """
    places: dict[Recurrent, list[tuple[int, int]]] = {part: [] for part in pieces}
    blocks = 0
    used = 0  # words of the last block
    for part in sorted(pieces, key=lambda part: -pieces[part].words):
        number, words = pieces[part]
        for _ in range(number):
            if blocks == 0 or used + words > block_words:
                blocks += 1
                used = 0
            places[part].append((blocks - 1, used))
            used += words
    return places, blocks
