"""This is LFM2's call format, a Python list of calls such as `[tide(port="Hull", days=2)]`."""

import json
import re
from typing import Any

from kobento.engine.structured.call_formats import Call, CallFormat, to_json
from kobento.engine.structured.json_values import ANY_JSON_KEY, ESCAPED_CHARACTER
from kobento.engine.structured.markers import quoted
from kobento.engine.structured.rules import ObjectSyntax, Rules, array_rule, text_terminal
from kobento.engine.structured.schemas import Schema, alternatives, json_rule


def _in_single_quotes(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


_COMMA = "/, ?/"
_KEYWORDS = ObjectSyntax(spell=str, any_key="/[A-Za-z_][A-Za-z0-9_]*/", after_key="=", separator=_COMMA)
_DICTIONARIES = (  # the keys of one are all in double quotes, or all in single ones
    ObjectSyntax(spell=quoted, any_key=ANY_JSON_KEY, after_key=":", separator=_COMMA),
    ObjectSyntax(spell=_in_single_quotes, any_key=r"/'[^'\\]*'/", after_key=":", separator=_COMMA),
)
_CONSTANTS = {"True": True, "False": False, "None": None}  # JSON's spellings are taken too
_STRING_BOUNDS = {"const", "minLength", "maxLength", "pattern", "format"}
# An escape is one that JSON has too, a quote, or one that Python doesn't know and so leaves as it is, such as \d.
_ESCAPE = rf"\\[^0-7NUauvx\n]|{ESCAPED_CHARACTER}"

_WORD = r"[\w.$@+-]+"  # a keyword, a number or a constant
_PIECE = re.compile(
    rf"""(?P<quote>["'])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<end>(?P=quote))?|(?P<word>{_WORD})(?P<is_key>=)?|.""",
    re.DOTALL,
)
_UNLIKE_JSON = re.compile(r'\\.|["\x00-\x1f]', re.DOTALL)


class PythonCalls(CallFormat):
    """The arguments are keywords, and their values are Python's literals or JSON's."""

    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    is_list = True

    def head(self, name: str) -> str:
        return f"{name}("

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def member(key: str, value: Schema) -> str:
            return f"{key} {_value(value, schema, rules)}"

        choices = []
        for alternative in alternatives(schema, schema):
            keys = (*alternative.get("properties", {}), *alternative.get("required", []))
            if not all(re.fullmatch(_WORD, key) for key in keys):
                raise ValueError("a key can't be written as a keyword")
            choices.append(rules.members(alternative, member, _KEYWORDS))
        return f'{quoted(self.head(name))} ({" | ".join(choices)}) ")"'

    def arguments(self, text: str, schema: Schema) -> str:
        as_json = "{"
        for piece in _PIECE.finditer(text):
            word = piece["word"]
            if piece["quote"]:
                as_json += '"' + _UNLIKE_JSON.sub(_as_in_json, piece["text"])
                if not piece["end"]:
                    break
                as_json += '"'
            elif piece["is_key"]:
                as_json += f"{quoted(word)}: "
            elif word and piece.end() == len(text):  # it may yet turn out to be a keyword
                break
            elif word in _CONSTANTS:
                as_json += to_json(_CONSTANTS[word])
            elif piece[0] == ")":
                return as_json + "}"
            else:
                as_json += piece[0]
        return as_json

    def _spelled(self, call: Call) -> str:
        keywords = (f"{key}={_literal(value)}" for key, value in call["arguments"].items())
        return f"{call['name']}({', '.join(keywords)})"


def _value(schema: Schema, root: Schema, rules: Rules) -> str:
    """Returns the name of the rule for a value that fits the schema."""

    def choices() -> str:
        return " | ".join(_value_of_one_type(option, root, rules) for option in alternatives(schema, root))

    return rules.recursive((id(root), json.dumps(schema)), choices)


def _value_of_one_type(schema: Schema, root: Schema, rules: Rules) -> str:
    def member(key: str, value: Schema) -> str:
        return f'{key} " "? {_value(value, root, rules)}'

    def as_json() -> str:
        return rules.add(json_rule({key: schema[key] for key in schema if key[0] != "$"}, lenient=True))

    match schema["type"]:
        case "string" if schema.keys() & _STRING_BOUNDS:
            without_escapes = rf"""({text_terminal(schema)} & /[^'\\]*/)"""
            in_single_quotes = rules.add(f'"\'" {without_escapes} "\'"', "TEXT")
            return f"{as_json()} | {in_single_quotes}"
        case "string":
            return " | ".join(rf"/{quote}([^{quote}\\]|{_ESCAPE})*{quote}/" for quote in "\"'")
        case "boolean" | "null":
            values = [None] if schema["type"] == "null" else [True, False]
            values = [value for value in values if schema.get("const", value) is value]
            return " | ".join(f'"{value}" | "{to_json(value)}"' for value in values)
        case "object" if "const" not in schema:
            members = " | ".join(rules.members(schema, member, syntax) for syntax in _DICTIONARIES)
            return f'"{{" ({members}) "}}"'
        case "array" if "const" not in schema:
            return array_rule(schema, lambda item: _value(item, root, rules), _COMMA)
    return as_json()


def _as_in_json(found: re.Match[str]) -> str:
    """Returns an escape or a character of a Python string, as a JSON string has it."""
    text = found[0]
    if text == "\\'":
        return "'"
    if len(text) == 2 and text[1] in '"\\bfnrtu':
        return text
    return quoted(text)[1:-1]


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return quoted(value) if isinstance(value, str) else str(value)
