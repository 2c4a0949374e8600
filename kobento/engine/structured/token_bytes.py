"""Gives the bytes of each token, which are what a grammar is matched against and what log-probabilities show."""

import re
from collections.abc import Collection
from functools import cached_property

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from kobento.engine.structured.markers import Markers

_BRACKETED = re.compile(r"[<\[][^<>\[\]]+[>\]]")


class TokenBytes:
    """A model's vocabulary as llguidance sees it, with the added tokens that are tags."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int], tags: Collection[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._bytes: dict[int, bytes] = {}
        self.has_every_byte = bool(end_ids) and _decodes_bytes(tokenizer)
        self._end_ids = sorted(end_ids)
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        self._added = frozenset(added)
        tag_ids = {text: index for text, index in added.items() if index < vocab_size and _is_tag(text, tags)}
        self.markers = Markers(tag_ids)

    @cached_property
    def table(self) -> LLTokenizer:
        """llguidance's tables, which are made for the first request with a grammar or log-probabilities.

        That holds the GIL for a tenth of a start's time, which many servers need never spend.
        """
        if not self.has_every_byte:
            return LLTokenizer(TokenizerWrapper(_WholeCharacters(self._tokenizer, self.vocab_size, self._end_ids)))
        size = max(self.vocab_size, self._tokenizer.get_vocab_size())
        return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=self._end_ids)

    def bytes_of(self, token: int) -> bytes:
        """Returns the token's bytes. A special token has those of its name."""
        if token not in self._bytes:
            special = self.table.is_special_token(token)
            name = self._tokenizer.id_to_token(token) or ""
            self._bytes[token] = name.encode() if special else self.table.decode_bytes([token])
        return self._bytes[token]

    def names_added_token(self, text: str) -> bool:
        """Whether the text has the name of an added token in brackets, such as `<think>` or `[CLS]`."""
        return not self._added.isdisjoint(_BRACKETED.findall(text))

    def spells(self, text: str) -> bool:
        """Whether the vocabulary can write exactly this text."""
        return self.has_every_byte or self.table.decode_str(self.table.tokenize_str(text)) == text


def _decodes_bytes(tokenizer: Tokenizer) -> bool:
    """Whether its decoder has a ByteLevel or ByteFallback step."""
    return '"Byte' in str(tokenizer.decoder and tokenizer.decoder.__getstate__())


def _is_tag(token: str, tags: Collection[str]) -> bool:
    """Whether the token is a tag, or a tag's first part, as Gemma 4's `<|channel>` is."""
    return len(token) > 1 and any(tag.startswith(token) for tag in tags)


class _WholeCharacters:
    """Gives llguidance a vocabulary that isn't made of bytes, or has no end token, such as a JuliaGPT's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        # One token is added after the model's own. It is the end token if the model has none.
        texts = [*tokenizer.decode_batch([[token] for token in range(vocab_size)]), ""]
        self.tokens = [text.encode() or b"<special>" for text in texts]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.eos_token_id = end_ids[0] if end_ids else vocab_size

    def __call__(self, text: str) -> list[int]:
        """Returns the text's tokens, or none at all unless they spell it exactly."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids if b"".join(self.tokens[token] for token in ids) == text.encode() else []
