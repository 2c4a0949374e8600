"""Makes the prompts with which a model fills the gap between a prefix and a suffix."""

import re
from collections.abc import Callable
from typing import Any

from kobento.engine.requests import Infill
from kobento.engine.structured.markers import any_of

# The tokens before the prefix, before the suffix and before the middle, as each family spells them.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek, with wide bars
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "▁<EOT>", "<|filename|>", "<|reponame|>")

# Encodes a text. What the pattern finds in it stays text.
PlainEncoder = Callable[[str, re.Pattern[str]], list[int]]


class InfillFormat:
    """Holds one model's fill-in-the-middle tokens, and puts them round the pieces of a prompt."""

    def __init__(self, ids: dict[str, int], spelling: tuple[str, ...], special: set[str], encode: PlainEncoder) -> None:
        self._prefix, self._suffix, self._middle = (ids[name] for name in spelling)
        # Each of these two is a list of one id, or is empty if the model has no such token.
        self._repository = [ids[name] for name in _REPOSITORY if name in ids][:1]
        self._next_file = [ids[name] for name in _NEXT_FILE if name in ids][:1]
        self._control_tokens = any_of(special | ids.keys())  # Qwen's fill-in-the-middle tokens aren't special
        self._encode = encode
        self.end_ids = frozenset(ids.values())  # none of them can be a part of the middle

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a piece of a file, in which the name of a control token is only text."""
        return self._encode(text, self._control_tokens)

    def frame(self, infill: Infill) -> tuple[list[int], list[int]]:
        """Returns the ids that go before the prefix, and those that go after it."""
        before = [*self._other_files(infill.other_files), self._prefix]
        return before, [self._suffix, *self.encode(infill.suffix), self._middle]

    def _other_files(self, files: list[tuple[str, str]]) -> list[int]:
        """Returns the files as the model saw a repository's in training, or else as plain text under their names."""
        if not files:
            return []
        if not self._next_file:
            return self.encode("".join(f"{name}\n{text}\n\n" for name, text in files))
        ids = [*self._repository, *self.encode("project\n")] if self._repository else []
        for name, text in [*files, ("untitled", "")]:  # the last is the file with the gap, whose name no editor sends
            ids += [*self._next_file, *self.encode(f"{name}\n{text}")]
        return ids


def infill_format(tokenizer: Any, vocab_size: int, encode: PlainEncoder) -> InfillFormat | None:
    """Returns the model's format, or None if it has no fill-in-the-middle tokens."""
    backend = tokenizer.backend_tokenizer
    for spelling in _SPELLINGS:
        found = {name: backend.token_to_id(name) for name in (*spelling, *_REPOSITORY, *_NEXT_FILE, *_ENDS)}
        ids = {name: token for name, token in found.items() if token is not None and token < vocab_size}
        if ids.keys() >= set(spelling):
            special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
            return InfillFormat(ids, spelling, special, encode)
    return None
