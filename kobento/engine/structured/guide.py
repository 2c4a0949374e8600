"""Enforces structured output: llguidance says at each step which tokens keep the answer valid."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from kobento.engine import limits
from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Tools
from kobento.engine.structured.call_formats import CallFormat
from kobento.engine.structured.grammar import CallOpening, Thinking, answer_grammar, call_grammar
from kobento.engine.structured.schemas import Schema, optional_runs, relaxations
from kobento.engine.structured.token_bytes import TokenBytes
from kobento.runners.base import Logits
from kobento.runners.native.logits import forbid

# An optional property is up to six of the parser's items. A full row costs each token some milliseconds.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=6 * limits.OPTIONAL_PROPERTIES + 64)
_PAST_A_LIMIT = re.compile("Current row has|too many|too large|too big|too complex|fuel|symbols.len", re.IGNORECASE)
_TOO_COMPLEX = (
    "it is too complex. An answer may go on in about 1,000 ways at one place, as through `anyOf`, and a schema may "
    "have about 10,000 properties in all. Make it smaller, or lower its bounds on lengths and repeats."
)
_LONGEST_REASON = 300  # characters of llguidance's own error that a refusal quotes


class Guide:
    """A guide holds one choice's place in a grammar, and says which tokens may come next."""

    def __init__(self, tokens: TokenBytes, matcher: LLMatcher, field: str) -> None:
        self._tokens = tokens
        self._matcher = matcher
        self._field = field

    def copy(self) -> "Guide":
        return Guide(self._tokens, self._matcher.deep_copy(), self._field)

    @property
    def finished(self) -> bool:
        """Whether the grammar lets nothing more follow."""
        return self._matcher.is_stopped()

    @property
    def may_end(self) -> bool:
        """Whether the text so far is a whole answer."""
        return self._matcher.is_accepting()

    def may_end_after(self, text: str) -> bool:
        """Whether the answer would be whole after this text. The guide stays where it is."""
        tokens = self._tokens.table.greedy_tokenize(text)
        taken = self._matcher.try_consume_tokens(tokens)
        is_whole = taken == len(tokens) and self.may_end
        self._matcher.rollback(taken)
        return is_whole

    def forced_text(self) -> str:
        """Returns the text with which every answer must go on from here."""
        return self._matcher.deep_copy().compute_ff_bytes().decode(errors="ignore")

    def allowed(self, vocab_size: int) -> bytes:
        """Returns a byte for each token, which is 0 if it may not come next. Raises InvalidRequest if none may."""
        mask = self._matcher.compute_logit_bias()[:vocab_size]
        if self._matcher.is_error() or not np.frombuffer(mask, np.uint8).max():
            raise self.refusal()
        return mask

    def restrict(self, logits: Logits) -> None:
        """Rules out, in place, the tokens that may not come next."""
        forbid(logits, np.frombuffer(self.allowed(len(logits)), np.uint8))

    def accept(self, token: int) -> None:
        """Moves on by the token. Raises InvalidRequest if it may not come next."""
        if not self._matcher.consume_token(token):
            raise self.refusal()

    def try_accept(self, text: str) -> bool:
        """Moves on by the text if it may come next, and returns whether it may."""
        return self._matcher.consume_tokens(self._tokens.table.greedy_tokenize(text))

    def refusal(self) -> InvalidRequest:
        """Returns the error that tells the client why the grammar can't be enforced."""
        reason = self._matcher.get_error().strip().partition("\n")[0][:_LONGEST_REASON]
        if not reason or "NoExtension" in reason:
            reason = "this model's vocabulary can't spell an answer that fits"
        elif _PAST_A_LIMIT.search(reason):
            reason = _TOO_COMPLEX
        return InvalidRequest(f"{self._field} can't be enforced: {reason}", self._field)


def answer_guide(
    tokens: TokenBytes, constraint: Constraint | None, call_opening: CallOpening | None, thinking: Thinking | None
) -> Guide:
    """Returns the guide at the start of a constrained answer. Raises InvalidRequest if it can't be enforced.

    Guides are compiled off the compute thread, and llguidance compiles without the GIL, so no stream waits.
    """
    if not tokens.has_every_byte and constraint and constraint.kind == "choice":
        spellable = [choice for choice in constraint.value if tokens.spells(choice)]
        constraint = replace(constraint, value=spellable or constraint.value)
    grammar = partial(answer_grammar, constraint, call_opening, thinking, tokens.markers)
    matcher = _compiled(tokens, grammar(any_order=False))  # llguidance itself judges whether a schema can be enforced
    if constraint and constraint.kind == "json" and not matcher.is_error() and _may_reorder(constraint.value):
        matcher = _if_it_compiles(tokens, partial(grammar, any_order=True)) or matcher
    guide = Guide(tokens, matcher, constraint.field if constraint else "tools")
    guide.allowed(tokens.vocab_size)  # its copies inherit the lexer states that this builds
    if not (tokens.has_every_byte or tokens.spells(guide.forced_text())):
        raise guide.refusal()
    return guide


def call_guide(tokens: TokenBytes, tools: Tools, calls: CallFormat) -> tuple[Guide, dict[str, Schema]]:
    """Returns the guide of one call, with the schema that it enforces for each function.

    A function's schema is a relaxed one only where it has to be.
    """

    def matcher_for(schemas: dict[str, Schema], any_order: Collection[str] = ()) -> LLMatcher | None:
        return _if_it_compiles(tokens, partial(call_grammar, schemas, calls, tokens.markers, any_order))

    def strictest_that_compiles(name: str, options: list[Schema], first: int) -> Schema:
        """Returns the first of the options from `first` on that compiles alone, or else the loosest."""
        for schema in options[first:-1]:
            if matcher_for({name: schema}):
                return schema
        return options[-1]

    functions = (function for function in tools.functions if tools.only in (None, function["name"]))
    relaxed = {function["name"]: relaxations(function.get("parameters")) for function in functions}
    schemas = {name: options[0] for name, options in relaxed.items()}
    # Tools that can each be enforced may be too large together. So after the first failure only the tools that fail
    # alone are relaxed, after the second all of them are, and after the third all get their loosest schema.
    for first in (0, 1, -1):
        if matcher := matcher_for(schemas):
            break
        schemas = {name: strictest_that_compiles(name, options, first) for name, options in relaxed.items()}
    else:
        matcher = _compiled(tokens, call_grammar(schemas, calls, tokens.markers, ()))
    if with_optional := [name for name, schema in schemas.items() if _may_reorder(schema)]:
        in_any_order = matcher_for(schemas, with_optional)
        if not in_any_order:
            compile_alone = [name for name in with_optional if matcher_for({name: schemas[name]}, [name])]
            in_any_order = matcher_for(schemas, compile_alone)
        matcher = in_any_order or matcher
    return Guide(tokens, matcher, "tools"), schemas


def _may_reorder(schema: Schema) -> bool:
    """Whether the schema has optional properties, and few enough that they may come at any place.

    Any optional property of any choice may then come next, so all of them must fit in one of the parser's rows.
    """
    return 0 < sum(optional_runs(schema)) <= limits.OPTIONAL_PROPERTIES


def _if_it_compiles(tokens: TokenBytes, grammar: Callable[[], str]) -> LLMatcher | None:
    """Returns the grammar's matcher, or None if the grammar can't be written or compiled."""
    try:
        matcher = _compiled(tokens, grammar())
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError, InvalidRequest):
        return None
    return None if matcher.is_error() else matcher


def _compiled(tokens: TokenBytes, grammar: str) -> LLMatcher:
    stop_if_abandoned()
    if tokens.names_added_token(grammar):  # llguidance would force it as that token, which it then refuses as text
        grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
    return LLMatcher(tokens.table, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_PARSER_LIMITS)
