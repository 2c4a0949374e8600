"""Writes the grammar of a JSON value whose optional properties may come at any place.

llguidance's `%json` keeps an object's properties in the schema's order. A model that begins with a required one could
then never write the optional ones that are listed before it. So such objects get Kobento's own rules, as do the arrays
and choices that hold them. Every other part of a schema, and any that is not understood here, is left to `%json`.
"""

import json
from typing import Any

from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.structured.markers import quoted
from kobento.engine.structured.rules import ANY_TEXT, ObjectSyntax, Rules
from kobento.engine.structured.schemas import (
    ITEM_SEPARATOR,
    KEY_SEPARATOR,
    TYPES,
    Schema,
    json_rule,
    optional_runs,
    standalone,
    target_of,
)

_COMMA = f"/{ITEM_SEPARATOR}/"
_HEX = "[0-9a-fA-F]"
ESCAPED_CHARACTER = rf"\\u([0-9a-cA-CeEfF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
ANY_JSON_KEY = rf'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|{ESCAPED_CHARACTER})*"/'

_OF_OBJECTS = {"properties", "required", "additionalProperties"}
_OF_ARRAYS = {"prefixItems", "items", "minItems", "maxItems"}
_OF_SCALARS = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_OF_SCALARS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LEFT_TO_LLGUIDANCE = {"const", "enum", "patternProperties", "minProperties", "maxProperties", "additionalItems"}
# Any other keyword is an annotation, or has been refused or passed over when the schema was compiled in its own order.
_KEYWORDS = {"type", "$ref", "allOf", "anyOf", "oneOf", *_OF_OBJECTS, *_OF_ARRAYS, *_OF_SCALARS, *_LEFT_TO_LLGUIDANCE}

_MOST_CHARACTERS = 1 << 23  # of all the parts that are looked at: `allOf` and `anyOf` can multiply without end


def json_value(schema: Schema, rules: Rules, *, lenient: bool = False) -> str:
    """Adds the rules for a value that fits the schema, and returns the name of the outermost."""
    if rules.any_order and optional_runs(schema):
        return _Writer(schema, rules, lenient).value(schema)
    return rules.add(json_rule(schema, lenient=lenient))


class _Writer:
    """Writes the rules for one schema, and hands each part that needs no rule of our own to `%json`."""

    def __init__(self, root: Schema, rules: Rules, lenient: bool) -> None:
        self._root = root
        self._rules = rules
        self._lenient = lenient
        self._characters = 0

    def value(self, schema: Schema | bool) -> str:
        """Returns the name of the rule for a value that fits this part of the schema."""
        stop_if_abandoned()
        stated = _keywords_of(schema)
        text = self._counted(json.dumps(stated))
        if '"$ref"' not in text and not optional_runs(stated):
            return self._by_llguidance(stated)
        return self._rules.recursive((self, text), lambda: self._own_rule(stated) or self._by_llguidance(stated))

    def _by_llguidance(self, schema: Schema) -> str:
        return self._rules.add(self._counted(json_rule(standalone(schema, self._root), lenient=self._lenient)))

    def _counted(self, text: str) -> str:
        """Returns the text, having counted it. Raises ValueError once too much text has been looked at."""
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError("the schema has too many combinations")
        return text

    def _own_rule(self, schema: Schema) -> str | None:
        """Returns the body of our own rule for the schema, or None if it must be left to llguidance."""
        if schema.keys() & _LEFT_TO_LLGUIDANCE:
            return None
        if (choices := self._choices(schema)) is not None:
            understood = [choice for choice in choices if choice is not None]
            return " | ".join(map(self.value, understood)) if len(understood) == len(choices) else None
        stated = schema.get("type", TYPES)
        types = [stated] if isinstance(stated, str) else stated
        rules = []
        if "object" in types:
            rules.append(self._object(schema))
        if "array" in types:
            rules.append(self._array(schema))
        if scalars := [name for name in types if name not in ("object", "array")]:
            bounds = {key: value for key, value in schema.items() if key in _OF_SCALARS}
            rules.append(self._by_llguidance(bounds | {"type": scalars}))
        return " | ".join(rules)

    def _choices(self, schema: Schema) -> list[Schema | None] | None:
        """Takes one of the schema's references or combinations apart, or returns None if it has none.

        A value must fit one of the results. A result is None where its keywords can't simply be joined.
        """
        keyword = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None)
        if keyword is None:
            return None
        rest = {key: value for key, value in schema.items() if key != keyword}
        parts: list[Schema | bool]
        if keyword == "$ref":
            parts = [target_of(schema[keyword], self._root)]
        elif keyword == "allOf":
            parts, later = schema[keyword][:1], schema[keyword][1:]
            if later:
                rest["allOf"] = later
        else:  # llguidance takes only a oneOf whose choices exclude each other
            parts = schema[keyword]
        return [_both(rest, _keywords_of(part)) for part in parts if part is not False]

    def _object(self, schema: Schema) -> str:
        def member(key: str, value: Schema) -> str:
            return f"{key} /{KEY_SEPARATOR}/ {self.value(value)}"

        properties = schema.get("properties", {})
        others = schema.get("additionalProperties")
        if any(properties.get(name, others) is False for name in schema.get("required", [])):
            raise ValueError("a required property is forbidden")
        any_key = _key_unlike([*properties, *schema.get("required", [])])
        syntax = ObjectSyntax(spell=quoted, any_key=any_key, after_key="", separator=_COMMA)
        return f'"{{" {self._rules.members(schema, member, syntax)} "}}"'

    def _array(self, schema: Schema) -> str:
        leading = schema.get("prefixItems", [])
        repeated = schema.get("items", True)
        fewest = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if repeated is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < fewest:
            raise ValueError("no array has that many items")
        leading = leading or [repeated]  # the first item has no comma, so it always gets a rule of its own
        if most is not None:
            leading = leading[: int(most)]
        items = ""  # the expression for the items from some place to the end, which is built from the last back
        if most is None or most > len(leading):
            further = "" if most is None else int(most) - len(leading)
            items = f"({_COMMA} {self.value(repeated)}){{{max(0, fewest - len(leading))},{further}}}"
        for place, item in reversed(list(enumerate(leading))):
            from_here = self._rules.add(f"{_COMMA if place else ''} {self.value(item)} {items}")
            items = from_here if place < fewest else f"{from_here}?"
        return f'"[" {items} "]"'


def _key_unlike(names: list[str]) -> str:
    """Returns a terminal for the keys that escape no character of these names, and so can't stand for one of them."""
    codes = sorted({character.encode("utf-16-be")[:2].hex() for character in "".join(names)})
    return rf"{ANY_JSON_KEY} & ~({ANY_TEXT} /\\u(?i:{'|'.join(codes)})/ {ANY_TEXT})" if codes else ANY_JSON_KEY


def _keywords_of(schema: Schema | bool) -> Schema:
    """Returns the schema without its annotations, and as a dict even if it is `true` or `false`."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    return {key: value for key, value in schema.items() if key in _KEYWORDS}


def _both(first: Schema, second: Schema) -> Schema | None:
    """Returns the schema of the values that fit both, or None where that takes more than joining their keywords."""
    for one, other in ((first, second), (second, first)):
        if "additionalProperties" in one and not other.get("properties", {}).keys() <= one.get("properties", {}).keys():
            return None
        if "items" in one and "prefixItems" in other:
            return None
    joined: dict[str, Any] = first | second
    for key in first.keys() & second.keys():
        if key in ("required", "allOf"):
            joined[key] = first[key] + second[key]
        elif key == "properties":
            shared = first[key].keys() & second[key].keys()
            joined[key] = first[key] | second[key]
            joined[key] |= {name: {"allOf": [first[key][name], second[key][name]]} for name in shared}
        elif first[key] != second[key]:
            return None
    return joined
