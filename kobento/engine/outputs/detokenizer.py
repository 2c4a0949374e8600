"""Turns tokens into text as they come."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Decodes the tokens of one choice. Until it is flushed, it gives only whole characters."""

    def __init__(self, tokenizer: Tokenizer, after: list[int]) -> None:
        """Decodes as if the text came `after` these tokens.

        Some tokenizers drop a text's first space. After the tokens of any word, they keep it.
        """
        self.after = after
        self._tokenizer = tokenizer
        self._stream = DecodeStream(after, skip_special_tokens=True)
        self._held: list[int] = []  # tokens whose text has not been given yet

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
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
        """Returns the text of the tokens that were held back, even if it is only part of a character."""
        held = self._held
        self._held = []
        return self._tokenizer.decode(held) if held else ""
