"""What the engine asks of a runner."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 16  # tokens in one KV block
MAX_BATCH_TOKENS = 256  # tokens in one step; bounds how long a prefill pauses the running streams
MAX_BATCH_SEQUENCES = 64

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kobento"

Logits = NDArray[np.float32]


class ModelError(Exception):
    """A model can't be fetched, imported or loaded. The message gives the cause and what to do."""


@dataclass(frozen=True)
class RunnerOptions:
    weights: str = "auto"
    threads: int = 1
    kv_bytes: int = 1 << 30
    cache_dir: Path | None = None  # where the verdicts of the check against the stock model are kept
    trust_remote_code: bool = False


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence."""

    sequence_id: int
    tokens: list[int]
    start: int  # the position of tokens[0]; everything before it has been computed
    blocks: list[int]  # position p lives in blocks[p // BLOCK_SIZE]
    wants_logits: bool  # for its last token


class Runner(Protocol):
    name: str
    device: str
    block_count: int
    token_bytes: int | None  # of KV memory for each position; None if the model keeps a cache of its own
    # A paged runner keeps all its state in the blocks that a chunk names. So chunks can share a
    # step and a prefix, and a step that failed can be run again.
    paged: bool

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """[chunks that want logits, vocabulary]. The caller may change it; it is valid until the next call."""

    def release(self, sequence_id: int) -> None:
        """Forget a sequence. If it comes back, it starts again."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
