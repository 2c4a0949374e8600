"""A Lark grammar in the making, with the parts of a schema that `%json` can't write in a model's own syntax."""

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
_PLACE_BITS = 16
_PLACE = f"[0:{_PLACE_BITS}]"
FREE_PROPERTIES = 64 - _PLACE_BITS


class ObjectSyntax(NamedTuple):
    spell: Callable[[str], str]  # a property's name as it is written
    any_key: str  # a terminal for the names that aren't listed
    after_key: str
    separator: str  # as Lark writes it


class _Member(NamedTuple):
    rule: str  # for the property and all that follow it
    condition: str  # on the parameter, for it to come next


class Rules:
    def __init__(self, markers: Markers) -> None:
        self.any_order = True  # if not, the rules that are added keep optional properties in their schema's order
        self.literal = markers.rule
        self._markers = markers
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, body: str, prefix: str = "rule") -> str:
        """Returns its name. A prefix in capitals makes it a terminal."""
        return self.recursive(body, lambda: body, prefix)

    def recursive(self, key: Hashable, body: Callable[[], str], prefix: str = "rule") -> str:
        if (prefix, key) not in self._names:
            name = self._names[prefix, key] = f"{prefix}_{next(self._numbers)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[prefix, key]

    def text_until(self, end: str, terminal: str = ANY_TEXT) -> str:
        """Raw text, and then `end`. They are one lexeme as far as they can be, since the lexer never backs up."""
        first = self._markers.pieces(end)[0]
        text = f"(({terminal}) & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})) {quoted(first) if first else ''}"
        return f"{self.add(text, 'TEXT')} {self.literal(end.removeprefix(first))}"

    def members(self, schema: Schema, member: Callable[[str, Schema], str], syntax: ObjectSyntax) -> str:
        """An object's properties, each at most once. `member` is given a terminal for the key, and the value's schema.

        The required ones keep their order, and so do any optional ones after the first FREE_PROPERTIES.
        """
        required = set(schema.get("required", []))
        others = schema.get("additionalProperties", {})
        listed = dict(schema.get("properties", {}))
        listed |= {name: others for name in schema.get("required", []) if name not in listed}
        first, later = (f"{prefix}_{next(self._numbers)}" for prefix in ("first", "later"))
        members = []
        free_bits = list(range(_PLACE_BITS, 64)) if self.any_order else []
        place = 0  # of the next one that keeps its order
        earliest = 0  # the place after the last required one so far
        for name, value in listed.items():
            if value is False:
                continue
            own = self.add(member(quoted(syntax.spell(name) + syntax.after_key), value))
            if name not in required and free_bits:
                bit = free_bits.pop()
                members.append(_Member(f"{own} {later}::set_bit({bit})", f"bit_clear({bit})"))
                continue
            in_turn = f"and(ge({_PLACE}, {earliest}), le({_PLACE}, {place}))"
            if earliest == place:
                members.append(_Member(f"{own} {later}::incr({_PLACE})", in_turn))
            else:  # some before it may have been left out
                members.append(_Member(self._leading_to_place(own, later, place + 1), in_turn))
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

    def _leading_to_place(self, own: str, later: str, place: int) -> str:
        """A reference makes only one change to a parameter, so it takes two to clear the place and to set it."""
        step = f"step_{next(self._numbers)}"
        # The condition always holds. Without one, llguidance inlines the rule and loses a change.
        self._lines.append(f"{step}::_: {own} {later}::bit_or({place:#x}) %if eq({_PLACE}, 0)")
        return f"{step}::bit_and({(1 << 64) - (1 << _PLACE_BITS):#x})"


def text_terminal(schema: Schema) -> str:
    """What a string of this schema may hold."""
    if "const" in schema:
        return quoted(schema["const"])
    bounds = f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
    if not (pattern := schema.get("pattern")):
        return bounds
    before, after = ("" if anchored else ANY_TEXT for anchored in (pattern[0] == "^", pattern[-1] == "$"))
    return f"({bounds} & ({before} /{regex_to_lark(pattern, use_ascii='dw')}/ {after}))"
