"""Writes constraints and tools as the Lark grammars that llguidance takes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from llguidance import regex_to_lark

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint
from kobento.engine.structured.call_formats import CallFormat
from kobento.engine.structured.json_values import json_value
from kobento.engine.structured.markers import Markers, quoted
from kobento.engine.structured.rules import Rules
from kobento.engine.structured.schemas import Schema, closed, optional_runs

CallOpening = Callable[[Rules], str]  # returns the expression for the text that opens a call


@dataclass(frozen=True)
class Thinking:
    """The tags of the thinking that may come before an answer."""

    opening: str
    closing: str
    begun: bool  # whether the prompt has opened it already


def answer_grammar(
    constraint: Constraint | None,
    call_opening: CallOpening | None,
    thinking: Thinking | None,
    markers: Markers,
    any_order: bool,
) -> str:
    """Returns the grammar of an answer, after any thinking.

    The answer fits the constraint, or else is the tag at which the grammar of a call takes over.
    """
    rules = Rules(markers)
    rules.any_order = any_order
    choices = []
    if constraint:
        choices.append(rules.add(_answer_rule(constraint, rules)))
    if call_opening:
        choices.append(call_opening(rules))
    thought = ""
    if thinking:
        rest = rf'{rules.text_until(thinking.closing)} "\n"{{0,2}}'
        thought = rest if thinking.begun else f"({rules.literal(thinking.opening)} {rest})?"
    return rules.grammar(f"{thought} ({' | '.join(choices)})")


def _answer_rule(constraint: Constraint, rules: Rules) -> str:
    if constraint.kind == "json":
        _check_width(constraint.value, constraint.field)
        return json_value(closed(constraint.value), rules)
    if constraint.kind == "regex":
        return f"/{regex_to_lark(constraint.value, use_ascii='d')}/"
    if not constraint.value or not all(constraint.value):
        raise InvalidRequest(f"{constraint.field} must list some strings, none of them empty.", constraint.field)
    return rules.add(" | ".join(map(quoted, constraint.value)), "CHOICE")  # one lexeme takes any number of them


def _check_width(schema: Schema, field: str) -> None:
    """Raises InvalidRequest if the schema has too many optional properties in a row."""
    longest = max(optional_runs(schema), default=0)
    limits.check(field, longest, limits.OPTIONAL_PROPERTIES, "optional properties in a row")


def call_grammar(schemas: dict[str, Schema], calls: CallFormat, markers: Markers, any_order: Collection[str]) -> str:
    """Returns the grammar of one call of one of these functions, after its opening tag.

    In a list, a call's grammar has the comma or bracket after it, since one token may hold that and the call's end.
    `any_order` names the functions whose optional properties may come at any place.
    """
    for schema in schemas.values():
        _check_width(schema, "tools")
    rules = Rules(markers)
    choices = []
    for name, schema in schemas.items():
        rules.any_order = name in any_order
        choices.append(calls.rule(name, schema, rules))
    call = f"({' | '.join(choices)})"
    closing = rules.literal(calls.closing)
    return rules.grammar(f'" "? "["? {call} ("," | "]" {closing})' if calls.is_list else f"{call} {closing}")
