"""A Lark grammar in the making, with the parts of a schema that `%json` can't write in a model's own syntax."""

from collections.abc import Callable, Hashable

from llguidance import regex_to_lark

from kobento.engine.structured.markers import Markers, quoted
from kobento.engine.structured.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r"/[^\s<>{}\[\],:]+/"


class Rules:
    def __init__(self, markers: Markers) -> None:
        self.literal = markers.rule
        self._markers = markers
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, body: str, prefix: str = "rule") -> str:
        """Returns its name. A prefix in capitals makes it a terminal."""
        return self.recursive(body, lambda: body, prefix)

    def recursive(self, key: Hashable, body: Callable[[], str], prefix: str = "rule") -> str:
        if (prefix, key) not in self._names:
            name = self._names[prefix, key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[prefix, key]

    def text_until(self, end: str, terminal: str = ANY_TEXT) -> str:
        """Raw text, and then `end`. They are one lexeme as far as they can be, since the lexer never backs up."""
        first = self._markers.pieces(end)[0]
        text = f"(({terminal}) & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})) {quoted(first) if first else ''}"
        return f"{self.add(text, 'TEXT')} {self.literal(end.removeprefix(first))}"

    def members(self, schema: Schema, member: Callable[[str, Schema], str], after_key: str, separator: str) -> str:
        """An object's properties, in their order. `member` is given a terminal for the key, and the value's schema."""
        required = schema.get("required", [])
        others = schema.get("additionalProperties", {})
        listed = dict(schema.get("properties", {}))
        listed |= {name: others for name in required if name not in listed}
        # From the last property back: the members from here on, after an earlier one and with none before them.
        later, first = '""', '""'
        if others is not False:
            unlisted = " & ".join([_ANY_KEY, *(f"~{quoted(name)}" for name in listed)])
            other = self.add(member(self.add(f"({unlisted}) {quoted(after_key)}", "KEY"), others))
            later = self.add(f"({separator} {other})*")
            first = self.add(f"({other} {later})?")
        for name, value in reversed(listed.items()):
            if value is not False:
                own = self.add(member(quoted(name + after_key), value))
                first = self.add(f"{own} {later}" + ("" if name in required else f" | {first}"))
                later = self.add(f"({separator} {own}){'' if name in required else '?'} {later}")
        return first


def text_terminal(schema: Schema) -> str:
    """What a string of this schema may hold."""
    if "const" in schema:
        return quoted(schema["const"])
    bounds = f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
    if not (pattern := schema.get("pattern")):
        return bounds
    before, after = ("" if anchored else ANY_TEXT for anchored in (pattern[0] == "^", pattern[-1] == "$"))
    return f"({bounds} & ({before} /{regex_to_lark(pattern, use_ascii='dw')}/ {after}))"
