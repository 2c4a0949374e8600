"""Constraints and tools, written as the Lark grammars that llguidance takes."""

import json
from typing import Any

from llguidance import regex_to_lark

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Constraint, Tools
from kobento.engine.structured.tool_calls import CALL_CLOSE, CALL_OPEN, call_head

MOST_PARALLEL_CALLS = 8

# Small models pad JSON with whitespace for ever if they may. These replace any options in the client's schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": r",[ \n]?", "key_separator": ": ?"}
_SUBSCHEMAS = ("items", "additionalProperties", "anyOf", "oneOf", "prefixItems")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}


def answer_rule(constraint: Constraint) -> str:
    limits.check(constraint.field, len(json.dumps(constraint.value)), limits.SCHEMA_CHARACTERS, "characters")
    if constraint.kind == "json":
        return _json_rule(constraint.value)
    if constraint.kind == "regex":
        return f"/{regex_to_lark(constraint.value, use_ascii='d')}/"
    if not constraint.value or not all(constraint.value):
        raise InvalidRequest(f"{constraint.field} must list some strings, none of them empty.", constraint.field)
    return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint.value)


def _json_rule(schema: dict[str, Any]) -> str:
    closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return f"%json {json.dumps(closed | {'x-guidance': _JSON_OPTIONS})}"


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless it asks for them: a small model would invent some."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    properties = schema.get("properties")
    required = schema.get("required", [])
    if properties is not None and schema.keys() & {"anyOf", "oneOf", "$ref"}:
        return schema  # its parts each name only some of its properties
    closed = schema | {key: _closed(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(part) for name, part in schema[key].items()}
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
    return closed | {"additionalProperties": False} if listed and not schema.keys() & _OPEN_ENDED else closed


def tools_grammar(tools: Tools, answer: str | None) -> str:
    """A call that is required is bare JSON. Otherwise a tag sets it off from ordinary text."""
    functions = [function for function in tools.functions if tools.only in (None, function["name"])]
    calls = [f'{json.dumps(call_head(function["name"]))} arguments_{i} "}}"' for i, function in enumerate(functions)]
    rules = [f"call: {' | '.join(calls)}"]
    for index, function in enumerate(functions):
        parameters = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        rules.append(f"arguments_{index}: {_json_rule(parameters)}")
    more = f"{{0,{MOST_PARALLEL_CALLS - 1}}}" if tools.parallel and not tools.only else None
    if tools.required:
        rules.append("start: call" + (f' ("\\n" call){more}' if more else ""))
    else:
        rules += [
            f"start: {'answer' if answer else 'TEXT'} | opening tagged"
            + (f' ("\\n{CALL_OPEN}" tagged){more}' if more else ""),
            f'tagged: "\\n"? call "\\n"? "{CALL_CLOSE}"',
            f'answer: {answer}\nopening: "{CALL_OPEN}"'
            if answer
            else f'opening[lazy]: TEXT "{CALL_OPEN}"\nTEXT: /(.|\\n)*/',
        ]
    return "\n".join(rules)
