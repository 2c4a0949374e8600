"""Tokens to text, as they come."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Gives whole characters only, until the flush."""

    def __init__(self, tokenizer: Tokenizer, after: list[int]) -> None:
        """Some tokenizers drop a text's first space. Given any word to come `after`, they keep it."""
        self.after = after
        self._tokenizer = tokenizer
        self._stream = DecodeStream(after, skip_special_tokens=True)
        self._held: list[int] = []  # tokens whose text has not been given yet

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # a bare Exception, when invalid bytes change text that the stream has already given
            self._stream = DecodeStream([token], skip_special_tokens=True)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held = self._held
        self._held = []
        return self._tokenizer.decode(held) if held else ""
