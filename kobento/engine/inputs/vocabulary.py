"""Models with the same tokenizer share one, and its table of bytes. Those are larger than most adapters."""

import json
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from kobento.engine.structured.token_bytes import TokenBytes
from kobento.runners.hf.tokenizer import load_tokenizer, public_class_name
from kobento.runners.loading.checkpoint import Checkpoint


class Vocabulary:
    def __init__(self, tokenizer: Any, base: Checkpoint | None = None) -> None:
        """`base` is given for an adapter's own tokenizer."""
        self.tokenizer = tokenizer
        self.size: int = max(tokenizer.backend_tokenizer.get_vocab().values()) + 1
        # A base's own tokenizer may have tokens that its embedding lacks, as Gemma 3's has. Those aren't new.
        self.has_new_tokens: bool = bool(base and self.size > base.vocab_size and self.size > vocabulary_of(base).size)
        self._tables: WeakValueDictionary[Hashable, TokenBytes] = WeakValueDictionary()
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}

    def special_tokens_in(self, texts: Collection[str]) -> dict[int, str]:
        """Returns the text of each special token that one of these texts holds whole, by its id."""
        joined = "\0".join(texts)
        return {index: text for index, text in self._special.items() if text in joined} if texts else {}

    def token_bytes(self, size: int, end_ids: frozenset[int], tags: tuple[str, ...]) -> TokenBytes:
        key = size, end_ids, tags
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = TokenBytes(self.tokenizer.backend_tokenizer, *key)
        return table


_in_use: WeakValueDictionary[Hashable, Vocabulary] = WeakValueDictionary()


def vocabulary_of(checkpoint: Checkpoint, own_files: tuple[Path, ...] = ()) -> Vocabulary:
    """The checkpoint's, unless an adapter brings the files of its own."""
    key = checkpoint.identity, *((file.name, xxhash.xxh3_128_digest(file.read_bytes())) for file in own_files)
    if (vocabulary := _in_use.get(key)) is None:
        folder = min((file.parent for file in own_files), default=None)
        tokenizer = _adapters_own(folder, checkpoint) if folder else checkpoint.tokenizer()
        vocabulary = _in_use[key] = Vocabulary(tokenizer, checkpoint if folder else None)
    return vocabulary


def _adapters_own(folder: Path, base: Checkpoint) -> Any:
    """If it is of its base's kind, it takes the class that was chosen for that, which spares importing torch."""
    chosen = None if base.gguf else base.recall("tokenizer") or public_class_name(base.tokenizer())
    same_kind = _stated_class(folder) in (chosen, _stated_class(base.path))
    return load_tokenizer(folder, base.options.trust_remote_code, chosen if same_kind else None)


def _stated_class(folder: Path) -> str:
    file = folder / "tokenizer_config.json"
    return (file.exists() and json.loads(file.read_bytes()).get("tokenizer_class")) or ""
