"""Structured output: llguidance says at each step which tokens keep the answer valid."""

from dataclasses import replace

import numpy as np
from llguidance import LLMatcher

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Tools
from kobento.engine.structured.grammar import answer_rule, tools_grammar
from kobento.engine.structured.token_bytes import TokenBytes
from kobento.runners.base import Logits
from kobento.runners.native.logits import forbid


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


def compile_guide(tokens: TokenBytes, constraint: Constraint | None, tools: Tools | None) -> Guide:
    """Runs off the compute thread, and llguidance compiles without the GIL, so no stream waits for it."""
    field = "tools" if tools or not constraint else constraint.field
    answer = answer_rule(constraint) if constraint else None
    if not tokens.has_every_byte and constraint and constraint.kind == "choice":
        answer = answer_rule(
            replace(constraint, value=list(filter(tokens.spells, constraint.value)) or constraint.value)
        )
    grammar = tools_grammar(tools, answer) if tools else f"start: {answer}"
    guide = Guide(LLMatcher(tokens.table, LLMatcher.grammar_from_lark(grammar), log_level=0), field)
    guide.copy().allowed(tokens.vocab_size)
    if not tokens.spells(guide.forced_text()):
        raise guide.refusal()
    return guide
