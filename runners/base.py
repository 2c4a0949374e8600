"""Defines what the engine asks of a runner: the Runner protocol, a step's chunks, and the limits on a step."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:  # BentoML's supervisor reads this file, and needs no numpy
    import numpy as np
    from numpy.typing import NDArray

    from kobento.runners.files.cache import Cache
    from kobento.runners.picture_tiles import PlacedTile

BLOCK_SIZE = 16  # tokens in one KV block
TOKENS_FOR_A_THREAD = 64  # in a step on a CPU: enough for each thread to keep rows of its own in a matrix product
MOST_CPU_TOKENS = 1024  # in a step, whose buffers grow with it
MOST_GUESSES = 7  # in one chunk; with the token before them, they fill one tile of a matrix product
GUESSING_SEQUENCES = 2  # beyond this, a step is no longer just waiting for memory, and guesses would cost time
LONGEST_WHOLE = 512  # tokens: on a CPU, an encoder's pass over a longer text is spread across several steps
MOST_PICTURE_TOKENS = 4096  # the highest budget that the settings may give one picture

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kobento"

Logits: TypeAlias = "NDArray[np.float32]"


class UnsuitableRunner(Exception):
    """A runner would be wrong for a model. The message says why, as a clause."""


@contextmanager
def unreadable_as_unsuitable() -> Iterator[None]:
    """Turns the errors of reading a malformed file into UnsuitableRunner.

    It is for files whose content is used without being checked first. transformers or peft, if they get those files
    next, will say more.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError, struct.error) as error:
        raise UnsuitableRunner(f"its files can't be read ({error!r:.100})") from error


@dataclass(frozen=True)
class RunnerOptions:
    """The user's settings that decide how a model is held and run."""

    weights: str = "auto"
    threads: int = 1
    kv_bytes: int = 1 << 30
    cache: "Cache | None" = None
    speculate: bool = True
    gpu_kv_fraction: float = 0.7
    models: int = 1  # how many may share a GPU
    trust_remote_code: bool = False
    use_gpu: bool = True  # if there is one


@dataclass(frozen=True)
class StepLimits:
    """What one step of a runner may hold. The defaults suit a CPU with few cores."""

    tokens: int = 256  # this bounds how long a prefill pauses the running streams
    sequences: int = 64
    outputs: int = 128  # rows of logits
    deep: float = 1024  # the position from which attention makes a token count as two, and at twice that as four
    query_group: int = 16  # at most this many neighbouring tokens of a sequence attend in one pass over its keys
    bidirectional: bool = False  # tokens see the later ones too, and a chunk's outputs are those of its first tokens
    overrun: int = 0  # an encoder takes a text of up to this length whole, even if the step then exceeds `tokens`
    large_from: int | None = None  # the size of the smallest request that counts as large, if that isn't `tokens`

    @classmethod
    def for_threads(cls, threads: int) -> "StepLimits":
        """Returns the limits on a CPU. Past four threads a step grows with them, and so takes no longer than there."""
        return cls(tokens=min(max(cls.tokens, TOKENS_FOR_A_THREAD * threads), MOST_CPU_TOKENS), large_from=cls.tokens)

    @property
    def large_request(self) -> int:
        """The size from which a request must give way to smaller ones."""
        return self.large_from or self.tokens

    @property
    def rows(self) -> int:
        """The most tokens that a step can have."""
        return self.tokens + self.overrun

    def for_pooling(self) -> "StepLimits":
        """Returns the limits of a model that gives hidden states. Those are narrow, so every token may have one."""
        return replace(self, outputs=self.rows)

    def for_encoder(self, longest_whole: int) -> "StepLimits":
        """Returns the limits of an encoder, whose step may end with a whole sequence of up to so many tokens."""
        return replace(self, bidirectional=True, overrun=longest_whole).for_pooling()

    def spreads(self, length: int) -> bool:
        """Whether this is an encoder that spreads its pass over a sequence of this length across several steps."""
        return self.bidirectional and length > self.overrun


@dataclass(frozen=True)
class AdapterFolders:
    """Where a peft adapter's parts are."""

    folder: Path
    base: Path
    tokenizer: tuple[Path, ...] = ()  # the files of the adapter's own tokenizer, if it has one


class AttachedAdapter(Protocol):
    """An adapter in a runner's own form."""

    version: int  # no other adapter in the process has had this number
    vocab_size: int


@dataclass(slots=True, kw_only=True)
class Chunk:
    """The next tokens of one sequence."""

    sequence_id: int
    tokens: list[int]
    start: int  # the position of tokens[0]; everything before it has been computed
    blocks: list[int]  # position p lives in blocks[p // BLOCK_SIZE]
    outputs: int  # logits are wanted for this many of its last tokens
    past_rope_boundary: bool = False  # this is true of the whole sequence, whichever of its tokens these are
    adapter: AttachedAdapter | None = None  # only for the runner that attached it
    state: Sequence[int] = ()  # the blocks of its recurrent state, which the step takes from `start` to its end
    types: Sequence[int] = ()  # for an encoder, which text of a pair each token is in; none means the first
    guesses: int = 0  # so many of its last tokens may be wrong; if any are, the step leaves its state as it was
    # All the tokens of a sequence whose pass an encoder spreads. The chunk then stands for a share of the pass, as
    # large as its share of the tokens, and the last chunk has all the outputs.
    whole: Sequence[int] = ()
    tiles: "Sequence[PlacedTile]" = ()  # all those of its sequence; any that the chunk overlaps has been computed

    @property
    def stop(self) -> int:
        """The position after its last token."""
        return self.start + len(self.tokens)

    @property
    def output_positions(self) -> range:
        """The positions of the tokens whose logits are wanted."""
        return range(self.stop - self.outputs, self.stop)

    def within(self, vocab_size: int) -> "Chunk":
        """Returns the chunk with token 0 in place of each token that its adapter has added to the base's vocabulary.

        It doesn't matter which token stands in, since the adapter replaces the embedding.
        """
        added = range(vocab_size, self.adapter.vocab_size if self.adapter else 0)
        if not added:
            return self
        return replace(self, tokens=[0 if token in added else token for token in self.tokens])


class Runner(Protocol):
    """A runner turns a step's chunks into logits. It owns the weights and the memory behind the blocks."""

    name: str
    device: str
    limits: StepLimits
    block_count: int
    kv_bytes_per_token: int | None  # None if the model keeps a cache of its own
    state_blocks: int  # how many blocks a sequence's recurrent state takes, however long it is
    # A paged runner keeps all its state in the blocks that a chunk names. So chunks can share a
    # step and a prefix. A step that fails leaves recurrent states as they were, so it can be run again.
    paged: bool
    # LongRoPE: a sequence of more tokens than this has other keys at all its positions, so it must be computed anew.
    rope_boundary: int | None
    exact: bool  # a token's logits are the same bits in any batch
    runs_ahead: bool  # it is a DeviceRunner
    takes_tiles: bool  # if the model has a tower, a chunk may have tiles

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """Runs one step, and returns its logits as [outputs, vocabulary].

        The caller may change the result, which is valid until the next call. It is as wide as the largest vocabulary
        among the chunks' adapters, and a row means nothing past its own. A model with another head gives hidden states
        or the scores of its labels in place of logits. A runner that `runs_ahead` returns a tensor at once, which its
        device is yet to fill.
        """

    def copy_block(self, source: int, target: int) -> None:
        """Copies one block's content to another, between two steps of a paged runner. The two may be the same."""

    def release(self, sequence_id: int) -> None:
        """Forgets a sequence. If that comes back, it starts again."""

    def park(self) -> None:
        """Gives up the device's memory, and what the blocks hold, until the next step."""


class ExactRunner(Runner, Protocol):
    """A runner that is `exact`, and so can check guesses."""

    def advance_state(self, chunk: Chunk, count: int) -> None:
        """Takes a recurrent state through the first `count` tokens of a chunk of the last step that had guesses."""


class DeviceRunner(Runner, Protocol):
    """A runner that can start a step before the tokens of the last one have reached the host."""

    def submit(self, chunks: Sequence[Chunk], tokens: Any) -> "Logits | None":
        """Runs a step as `forward` does, for chunks of one token each, whose `tokens` are still being drawn.

        The tokens are on the device. It returns None if it needs them on the host.
        """


def by_adapter(chunks: Sequence[Chunk]) -> Iterator[tuple[AttachedAdapter | None, slice, slice, list[int]]]:
    """Yields the adapter, rows, outputs and tokens of each run of neighbouring chunks that have the same adapter."""
    rows = outputs = slice(0, 0)
    for adapter, group in groupby(chunks, lambda chunk: chunk.adapter):
        neighbours = list(group)
        tokens = [token for chunk in neighbours for token in chunk.tokens]
        rows = slice(rows.stop, rows.stop + len(tokens))
        outputs = slice(outputs.stop, outputs.stop + sum(chunk.outputs for chunk in neighbours))
        yield adapter, rows, outputs, tokens


def blocks_for(tokens: int) -> int:
    """Returns how many blocks hold so many tokens."""
    return -(-tokens // BLOCK_SIZE)  # rounded up


def is_past_rope_boundary(tokens: int, rope_boundary: int | None) -> bool:
    return rope_boundary is not None and tokens > rope_boundary


class KVDemand(NamedTuple):
    """The bytes that a model's KV cache on a CPU needs for its longest sequence, and the most that it can use."""

    one_context: int
    most: int

    @classmethod
    def of(cls, kv_bytes_per_token: int, context: int, state_blocks: int = 0) -> "KVDemand":
        block_bytes = kv_bytes_per_token * BLOCK_SIZE
        return cls(
            one_context=(blocks_for(context) + state_blocks) * block_bytes,
            most=_usable_blocks(context, StepLimits.sequences, state_blocks) * block_bytes,
        )


def _usable_blocks(context: int, sequences: int, state_blocks: int) -> int:
    return sequences * (blocks_for(context) + 3 * state_blocks)  # a state and two snapshots of it


def pool_blocks(budget_bytes: int, kv_bytes_per_token: int, context: int, sequences: int, state_blocks: int = 0) -> int:
    """Returns the pool's size: as many blocks as fit in the budget and can be used.

    There are always at least the three that the check against transformers needs, and room for its recurrent state.
    """
    usable = _usable_blocks(context, sequences, state_blocks)
    fitting = budget_bytes // (kv_bytes_per_token * BLOCK_SIZE)
    for_the_check = 3 + state_blocks
    return max(for_the_check, min(fitting, usable))
