"""What is particular to a JuliaGPT. The converter stores it as a transformers model, so other runners do the sums.

Its config.json has a `juliagpt` entry, and a bias on its output head, which transformers' classes lack, is a side file.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from safetensors.numpy import load_file

from kobento.runners.base import Chunk, DeviceRunner, Logits, Runner
from kobento.runners.files.file_names import HEAD_BIAS_FILE

EMPTY_PROMPT = 0  # the id that stands for a prompt with no known character

DEFAULTS = {"max_tokens": 200, "temperature": 0.8, "top_k": 20, "top_p": 1.0, "repetition_penalty": 1.3, "n": 1}


def encode(text: str, tokenizer: Any, lowercase: bool) -> list[int]:
    """Characters outside the vocabulary are dropped."""
    text = text.lower() if lowercase else text
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def clamp_options(asked: dict[str, Any], defaults: dict[str, Any], context: int, vocab_size: int) -> dict[str, Any]:
    """Values out of range are clamped, not refused. A 0 takes the default, except that temperature 0 is greedy."""
    options = DEFAULTS | defaults | asked
    ranges = {"max_tokens": (1, context), "top_k": (1, vocab_size), "repetition_penalty": (1, 3), "n": (1, 4)}
    for name, (lowest, highest) in ranges.items():
        options[name] = min(max(options[name] or defaults.get(name) or DEFAULTS[name], lowest), highest)
    if options["temperature"] != 0:
        options["temperature"] = min(max(options["temperature"], 0.01), 2)
    return options


def head_bias(folder: Path) -> Any:
    file = folder / HEAD_BIAS_FILE
    return load_file(file, backend="pread")["bias"] if file.exists() else 0


class JuliaGPTRunner:
    """Adds the head's bias to another runner's logits."""

    def __init__(self, inner: Runner, folder: Path) -> None:
        self.name = inner.name
        self.device = inner.device
        self.limits = inner.limits
        self.block_count = inner.block_count
        self.state_blocks = inner.state_blocks
        self.paged = inner.paged
        self.kv_bytes_per_token = inner.kv_bytes_per_token
        self.exact = inner.exact
        self.runs_ahead = inner.runs_ahead
        self.rope_boundary = inner.rope_boundary
        self._inner = inner
        self._bias = head_bias(folder)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        return self._biased(self._inner.forward(chunks))

    def submit(self, chunks: Sequence[Chunk], tokens: Any) -> "Logits | None":
        logits = cast(DeviceRunner, self._inner).submit(chunks, tokens)
        return None if logits is None else self._biased(logits)

    def _biased(self, logits: Any) -> Logits:
        if isinstance(self._bias, int) or not len(logits):
            return logits
        if not isinstance(logits, type(self._bias)):  # it goes to the device once
            self._bias = logits.new_tensor(self._bias)
        return logits + self._bias

    def copy_block(self, source: int, target: int) -> None:
        self._inner.copy_block(source, target)

    def release(self, sequence_id: int) -> None:
        self._inner.release(sequence_id)

    def park(self) -> None:
        self._inner.park()
