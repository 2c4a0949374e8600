"""The bytes of each token, which are what a grammar is matched against and what log-probabilities show."""

import re
from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from kobento.engine.structured.markers import Markers

_BRACKETED = re.compile(r"[<\[][^<>\[\]]+[>\]]")


class TokenBytes:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int], tags: Collection[str] = ()
    ) -> None:
        """Made when a model loads: it holds the GIL for a moment, which would stall streams later."""
        self._tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._bytes: dict[int, bytes] = {}
        self.has_every_byte = bool(end_ids) and '"Byte' in str(tokenizer.decoder and tokenizer.decoder.__getstate__())
        if self.has_every_byte:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self.table = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))
        else:
            self.table = LLTokenizer(TokenizerWrapper(_WholeCharacters(tokenizer, vocab_size, sorted(end_ids))))
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        self._added = frozenset(added)
        self.markers = Markers({text: i for text, i in added.items() if i < vocab_size and _is_tag(text, tags)})

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            special = self.table.is_special_token(token)
            name = self._tokenizer.id_to_token(token) or ""
            self._bytes[token] = name.encode() if special else self.table.decode_bytes([token])
        return self._bytes[token]

    def names_added_token(self, text: str) -> bool:
        return not self._added.isdisjoint(_BRACKETED.findall(text))

    def spells(self, text: str) -> bool:
        return self.has_every_byte or self.table.decode_str(self.table.tokenize_str(text)) == text


def _is_tag(token: str, tags: Collection[str]) -> bool:
    """Or a tag's first part, as Gemma 4's `<|channel>` is."""
    return len(token) > 1 and any(tag.startswith(token) for tag in tags)


class _WholeCharacters:
    """What llguidance needs of a vocabulary that isn't made of bytes, or has no end token, as a JuliaGPT's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        texts = [*tokenizer.decode_batch([[token] for token in range(vocab_size)]), ""]
        self.tokens = [text.encode() or b"<special>" for text in texts]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.eos_token_id = end_ids[0] if end_ids else vocab_size

    def __call__(self, text: str) -> list[int]:
        """Nothing, unless the tokens spell it exactly."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids if b"".join(self.tokens[token] for token in ids) == text.encode() else []
