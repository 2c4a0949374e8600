"""Reads and rewrites JSON schemas, for llguidance to enforce."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

# Small models pad JSON with whitespace for ever if they may. These replace any options in the client's schema.
ITEM_SEPARATOR = r",[ \n]?"
KEY_SEPARATOR = ": ?"
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ITEM_SEPARATOR,
    "key_separator": KEY_SEPARATOR,
    "json_allow_general_unicode_escapes": True,  # or a model that writes \u00fc gets a control character
}

_SUBSCHEMAS = ("items", "additionalProperties", "anyOf", "oneOf", "prefixItems")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
_STRUCTURE = {*_SUBSCHEMAS, *_NAMED_SUBSCHEMAS, "type", "required", "enum", "const", "$ref"}


def json_rule(schema: Schema, *, lenient: bool = False) -> str:
    """Returns the body of a rule that leaves the schema to llguidance.

    If it is `lenient`, llguidance passes over the keywords and formats that it doesn't know.
    """
    options = _JSON_OPTIONS | {"lenient": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def closed(schema: Schema) -> Schema:
    """Returns the schema in which an object that lists its properties gets no others, unless it asks for them.

    A small model would invent some. A schema with `allOf` is left as it is.
    """
    return schema if '"allOf"' in json.dumps(schema) else _closed(schema)


def _closed(schema: Schema) -> Schema:
    properties = schema.get("properties")
    required = schema.get("required", [])
    if properties is not None and schema.keys() & {"anyOf", "oneOf", "$ref"}:
        return schema  # its parts each name only some of its properties
    lists_all = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(name) in properties for name in required)
    )
    result = _with_parts(schema, _closed)
    if lists_all and not schema.keys() & _OPEN_ENDED:
        result["additionalProperties"] = False
    return result


def optional_runs(schema: Schema) -> list[int]:
    """Returns the length of each run of properties, in any of its objects, that may all be left out."""
    lengths: list[int] = []

    def visit(part: Schema) -> Schema:
        properties = part.get("properties")
        required = part.get("required")
        if isinstance(properties, dict):
            needed = set(map(str, required)) if isinstance(required, list) else set()
            runs = groupby(properties, key=lambda name: name in needed)
            lengths.extend(len(list(run)) for is_needed, run in runs if not is_needed)
        if isinstance(part.get("allOf"), list):
            for other in part["allOf"]:
                if isinstance(other, dict):
                    visit(other)
        return _with_parts(part, visit)

    visit(schema)
    return lengths


def _with_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Returns a copy of the schema with `change` applied to each schema directly within it, but for `allOf`'s."""

    def changed(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(changed, part))
        if isinstance(part, dict):
            return change(part)
        return part

    result = schema | {key: changed(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: changed(part) for name, part in schema[key].items()}
    return result


def relaxations(parameters: Schema | None) -> list[Schema]:
    """Returns versions of a tool's parameters, each easier to enforce than the one before.

    One odd tool must not fail a whole toolbox.
    """
    whole = (parameters or {"properties": {}}) | {"type": "object"}
    structure = _structure(whole)
    return [closed(whole), closed(structure), closed(_without_references(structure)), {"type": "object"}]


def _structure(schema: Schema) -> Schema:
    """Returns only the schema's types, names and choices, without what other dialects write in their place."""
    kept = {("anyOf" if key == "oneOf" else key): value for key, value in schema.items() if key in _STRUCTURE}
    stated = kept.pop("type", [])
    types = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    if types and set(types) <= set(TYPES):
        kept["type"] = types
    for key, kind in (("required", list), ("items", dict), ("properties", dict)):
        if key in kept and not isinstance(kept[key], kind):
            del kept[key]
    if kept.get("enum") == []:
        del kept["enum"]
    return _with_parts(kept, _structure)


def _without_references(schema: Schema) -> Schema:
    return _with_parts({key: value for key, value in schema.items() if key != "$ref"}, _without_references)


def alternatives(schema: Schema | bool, root: Schema) -> list[Schema]:
    """Returns the schemas of which a value must fit one.

    Each has a single `type`, and a `const` if it comes from a `const` or an `enum`.
    """
    if isinstance(schema, bool):
        return alternatives({}, root) if schema else []
    for key in ("$ref", "allOf", "anyOf", "oneOf"):
        if key in schema:
            rest = {other: value for other, value in schema.items() if other != key}
            parts = [target_of(schema[key], root)] if key == "$ref" else schema[key]
            joined = [_merged(rest, *parts)] if key == "allOf" else [_merged(rest, part) for part in parts]
            return [found for part in joined for found in alternatives(part, root)]
    if "const" in schema or "enum" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        return [{"type": _type_of(value), "const": value} for value in values]
    stated = schema.get("type", TYPES)
    types = [stated] if isinstance(stated, str) else stated
    if not set(types) <= set(TYPES):
        raise ValueError(f"{types} are not all JSON types")
    return [schema | {"type": name} for name in types]


def target_of(reference: str, root: Schema) -> Schema:
    """Returns the part of the schema that a `$ref`, such as `#/$defs/place`, points to."""
    found: Any = {"#": root}
    for step in reference.split("/"):
        key = int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
        found = found[key]
    return found


def _merged(*parts: Schema) -> Schema:
    """Returns one schema with the properties and required names of all the parts. Otherwise, the last part wins."""
    merged = {key: value for part in parts for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {name: own for part in parts for name, own in part.get("properties", {}).items()}
    return merged | {"required": [name for part in parts for name in part.get("required", [])]}


def _type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def standalone(part: Schema, root: Schema) -> Schema:
    """Returns a part of a schema as a schema of its own, with what its references point to."""
    if '"$ref"' not in json.dumps(part):
        return part
    with_root = json.dumps(part | {"$defs": {"root": root}})
    return json.loads(with_root.replace('"$ref": "#', '"$ref": "#/$defs/root'))
