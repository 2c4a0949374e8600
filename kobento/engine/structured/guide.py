"""Structured output: llguidance says at each step which tokens keep the answer valid."""

from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Tools
from kobento.engine.structured.grammar import answer_rule, tools_grammar
from kobento.runners.base import Logits
from kobento.runners.native.logits import forbid


class TokenBytes:
    """The bytes of each token, which are what a grammar is matched against."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        """Made when a model loads: it holds the GIL for a moment, which would stall streams later."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._bytes: dict[int, bytes] = {}
        self._has_every_byte = bool(end_ids) and '"Byte' in str(tokenizer.decoder and tokenizer.decoder.__getstate__())
        if self._has_every_byte:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self._table = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))
        else:
            self._table = LLTokenizer(TokenizerWrapper(_WholeCharacters(tokenizer, vocab_size, sorted(end_ids))))

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            special = self._table.is_special_token(token)
            name = self._tokenizer.id_to_token(token) or ""
            self._bytes[token] = name.encode() if special else self._table.decode_bytes([token])
        return self._bytes[token]

    def guide(self, constraint: Constraint | None, tools: Tools | None) -> "Guide":
        """Runs off the compute thread, and llguidance compiles without the GIL, so no stream waits for it."""
        field = "tools" if tools or not constraint else constraint.field
        answer = answer_rule(constraint) if constraint else None
        if not self._has_every_byte and constraint and constraint.kind == "choice":
            answer = answer_rule(
                replace(constraint, value=list(filter(self._spells, constraint.value)) or constraint.value)
            )
        grammar = tools_grammar(tools, answer) if tools else f"start: {answer}"
        guide = Guide(LLMatcher(self._table, LLMatcher.grammar_from_lark(grammar), log_level=0), field)
        guide.copy().allowed(self._vocab_size)
        if not self._spells(guide.forced_text()):
            raise guide.refusal()
        return guide

    def _spells(self, text: str) -> bool:
        return self._has_every_byte or self._table.decode_str(self._table.tokenize_str(text)) == text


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


class Guide:
    """One choice's place in a grammar."""

    def __init__(self, matcher: LLMatcher, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._field)

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def forced_text(self) -> str:
        """How every answer must go on."""
        return self._matcher.deep_copy().compute_ff_bytes().decode(errors="ignore")

    def allowed(self, vocab_size: int) -> bytes:
        """For each token, 0 if it is not."""
        mask = self._matcher.compute_logit_bias()[:vocab_size]
        if self._matcher.is_error() or not np.frombuffer(mask, np.uint8).max():
            raise self.refusal()
        return mask

    def restrict(self, logits: Logits) -> None:
        forbid(logits, np.frombuffer(self.allowed(len(logits)), np.uint8))

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self.refusal()

    def refusal(self) -> InvalidRequest:
        reason = self._matcher.get_error().strip().partition("\n")[0][:300]
        if not reason or "NoExtension" in reason:
            reason = "this model's vocabulary can't spell an answer that fits"
        return InvalidRequest(f"{self._field} can't be enforced: {reason}", self._field)
