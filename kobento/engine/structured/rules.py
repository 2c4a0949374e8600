"""Builds a Lark grammar, with the parts of a schema that `%json` can't write in a model's own syntax."""

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from llguidance import regex_to_lark

from kobento.engine.structured.markers import Markers, quoted
from kobento.engine.structured.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
BARE_KEY = r"/[^\s<>{}\[\],:]+/"

# A rule of llguidance's can have a parameter of 64 bits. An object's says which properties have been written. Its low
# bits count through those that keep their order, and each of the others is one optional property that needn't.
_PARAMETER_BITS = 64
_PLACE_BITS = 16
_PLACE = f"[0:{_PLACE_BITS}]"
FREE_PROPERTIES = _PARAMETER_BITS - _PLACE_BITS


class ObjectSyntax(NamedTuple):
    """How a format writes the keys of an object, and what it puts between two properties."""

    spell: Callable[[str], str]  # a property's name as it is written
    any_key: str  # a terminal for the names that aren't listed
    after_key: str
    separator: str  # as Lark writes it


class _Member(NamedTuple):
    """One way in which an object may go on."""

    rule: str  # for the property and all that follow it
    condition: str  # on the parameter, for it to come next


class Rules:
    """The rules of one grammar, as they are being written. A rule that is added twice is written once."""

    def __init__(self, markers: Markers) -> None:
        self.any_order = True  # if not, the rules that are added keep optional properties in their schema's order
        self.literal = markers.rule
        self._markers = markers
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        """Returns the whole grammar, with this expression as its start rule."""
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, body: str, prefix: str = "rule") -> str:
        """Adds a rule, and returns its name. A prefix in capitals makes it a terminal."""
        return self.recursive(body, lambda: body, prefix)

    def recursive(self, key: Hashable, body: Callable[[], str], prefix: str = "rule") -> str:
        """Returns the name of the rule for `key`. A new one is named before `body` runs, so it can refer to itself."""
        if (prefix, key) not in self._names:
            name = self._new_name(prefix)
            self._names[prefix, key] = name
            self._lines.append(f"{name}: {body()}")
        return self._names[prefix, key]

    def _new_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"

    def text_until(self, end: str, terminal: str = ANY_TEXT) -> str:
        """Returns the expression for raw text that fits `terminal`, and then `end`.

        They are one lexeme as far as they can be, since the lexer never backs up.
        """
        first = self._markers.pieces(end)[0]  # what comes before any added token
        text = f"(({terminal}) & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})) {quoted(first) if first else ''}"
        return f"{self.add(text, 'TEXT')} {self.literal(end.removeprefix(first))}"

    def members(self, schema: Schema, member: Callable[[str, Schema], str], syntax: ObjectSyntax) -> str:
        """Returns the expression for an object's properties, each at most once.

        `member` writes one property, given a terminal for its key and its value's schema.
        The required ones keep their order, and so do any optional ones after the first FREE_PROPERTIES.
        """
        required = set(schema.get("required", []))
        others = schema.get("additionalProperties", {})
        listed = dict(schema.get("properties", {}))
        listed |= {name: others for name in schema.get("required", []) if name not in listed}
        first = self._new_name("first")  # the rule for the properties from the first on
        later = self._new_name("later")  # the same after some property, so each has a separator before it
        members = []
        free_bits = list(range(_PLACE_BITS, _PARAMETER_BITS)) if self.any_order else []
        place = 0  # of the next property that keeps its order
        earliest = 0  # the place after the last required one so far
        for name, value in listed.items():
            if value is False:
                continue
            this_property = self.add(member(quoted(syntax.spell(name) + syntax.after_key), value))
            if name not in required and free_bits:
                bit = free_bits.pop()
                members.append(_Member(f"{this_property} {later}::set_bit({bit})", f"bit_clear({bit})"))
                continue
            in_turn = f"and(ge({_PLACE}, {earliest}), le({_PLACE}, {place}))"
            if earliest == place:
                members.append(_Member(f"{this_property} {later}::incr({_PLACE})", in_turn))
            else:  # some before it may have been left out
                members.append(_Member(self._leading_to_place(this_property, later, place + 1), in_turn))
            place += 1
            if name in required:
                earliest = place
        has_the_required = f"ge({_PLACE}, {earliest})"
        if others is not False:
            unlisted = " & ".join([syntax.any_key, *(f"~{quoted(syntax.spell(name))}" for name in listed)])
            key = self.add(f"({unlisted}) {quoted(syntax.after_key)}", "KEY")
            members.append(_Member(f"{self.add(member(key, others))} {later}::_", has_the_required))
        for rule, separator in ((first, ""), (later, syntax.separator)):
            choices = [f"{separator} {each.rule} %if {each.condition}" for each in members]
            self._lines.append(" | ".join([f'{rule}::_: "" %if {has_the_required}', *choices]))
        return f"{first}::0x0"

    def _leading_to_place(self, this_property: str, later: str, place: int) -> str:
        """Returns the expression for a property after which the object goes on from `place`.

        A reference makes only one change to a parameter, so it takes two to clear the place and to set it.
        """
        step = self._new_name("step")
        # The condition always holds. Without one, llguidance inlines the rule and loses a change.
        self._lines.append(f"{step}::_: {this_property} {later}::bit_or({place:#x}) %if eq({_PLACE}, 0)")
        all_but_the_place = (1 << _PARAMETER_BITS) - (1 << _PLACE_BITS)
        return f"{step}::bit_and({all_but_the_place:#x})"


def array_rule(schema: Schema, value: Callable[[Schema], str], comma: str) -> str:
    """Returns the expression for an array in brackets. `value` gives the expression for an item of some schema."""
    if "prefixItems" in schema:
        items = f" {comma} ".join(map(value, schema["prefixItems"]))
        return f'"[" {items} "]"'
    item = value(schema.get("items", {}))
    fewest, most = schema.get("minItems", 0), schema.get("maxItems")
    further_items = ""
    if most != 1:
        fewest_further = max(fewest - 1, 0)
        most_further = most - 1 if most else ""
        further_items = f"({comma} {item}){{{fewest_further},{most_further}}}"
    if most == 0:
        return '"[" "]"'
    optional = "" if fewest else "?"
    return f'"[" ({item} {further_items}){optional} "]"'


def text_terminal(schema: Schema) -> str:
    """Returns the terminal for what a string of this schema may hold."""
    if "const" in schema:
        return quoted(schema["const"])
    bounds = f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
    pattern = schema.get("pattern")
    if not pattern:
        return bounds
    before = "" if pattern[0] == "^" else ANY_TEXT
    after = "" if pattern[-1] == "$" else ANY_TEXT
    return f"({bounds} & ({before} /{regex_to_lark(pattern, use_ascii='dw')}/ {after}))"
