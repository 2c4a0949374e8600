"""Models with the same tokenizer share one, and its table of bytes. Those are larger than most adapters."""

from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from kobento.engine.structured.token_bytes import TokenBytes
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.loading.tokenizers import adapters_tokenizer, tokenizer_of


class Vocabulary:
    def __init__(self, tokenizer: Any, base: LoadPlan | None = None) -> None:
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
        """Returns the table of each token's bytes, which models with the same arguments share."""
        key = size, end_ids, tags
        table = self._tables.get(key)
        if table is None:
            table = TokenBytes(self.tokenizer.backend_tokenizer, size, end_ids, tags)
            self._tables[key] = table
        return table


_in_use: WeakValueDictionary[Hashable, Vocabulary] = WeakValueDictionary()


def vocabulary_of(plan: LoadPlan, own_files: tuple[Path, ...] = ()) -> Vocabulary:
    """Returns the model's vocabulary, or that of an adapter which brings `own_files` for a tokenizer."""
    digests = [(file.name, xxhash.xxh3_128_digest(file.read_bytes())) for file in own_files]
    key = (plan.identity, *digests)
    vocabulary = _in_use.get(key)
    if vocabulary is None:
        if own_files:
            folder = min(file.parent for file in own_files)
            vocabulary = Vocabulary(adapters_tokenizer(folder, plan), base=plan)
        else:
            vocabulary = Vocabulary(tokenizer_of(plan))
        _in_use[key] = vocabulary
    return vocabulary
