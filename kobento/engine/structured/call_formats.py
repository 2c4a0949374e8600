"""The ways in which models write a tool call. Each has a grammar, and reads what that grammar let through."""

import json
import re
from abc import ABC, abstractmethod

from kobento.engine.stop_filter import StopFilter
from kobento.engine.structured.json_values import json_value
from kobento.engine.structured.markers import quoted
from kobento.engine.structured.rules import ANY_TEXT, BARE_KEY, ObjectSyntax, Rules, text_terminal
from kobento.engine.structured.schemas import Schema, alternatives, json_rule, standalone


class CallFormat(ABC):
    """A call is `opening`, a head with the function's name, the arguments, and `closing`."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    inner_tags: tuple[str, ...] = ()

    @abstractmethod
    def head(self, name: str) -> str: ...

    @abstractmethod
    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        """For what comes between `opening` and `closing`."""

    @abstractmethod
    def arguments(self, text: str, schema: Schema) -> str:
        """As JSON, from the text after the head. The result for a longer text starts with that for a shorter one."""


class JsonCalls(CallFormat):
    """Hermes's format, which Qwen3, Granite and SmolLM3 have too. Models without one are told to use it."""

    def head(self, name: str) -> str:
        return f'{{"name": {quoted(name)}, "arguments": '

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return rf'"\n"? {quoted(self.head(name))} {json_value(schema, rules, lenient=True)} "}}" "\n"?'

    def arguments(self, text: str, schema: Schema) -> str:
        try:
            return text[: json.JSONDecoder(parse_int=str).raw_decode(text)[1]]
        except (ValueError, RecursionError):
            return text


class XmlCalls(CallFormat):
    """Qwen3.5's. A string stands as it is, and any other value as JSON, so only the schema tells them apart."""

    inner_tags = ("<function=", "</function>", "<parameter=", "</parameter>")
    _SYNTAX = ObjectSyntax(str, BARE_KEY, ">\n", "")
    _END = "\n</parameter>"
    _MEMBER = re.compile(rf"<parameter=(.*?)>\n(.*?)({_END}|\Z)", re.DOTALL)
    _SCALARS = {  # noqa: RUF012
        "null": "null",
        "boolean": "true|false",
        "integer": "-?(0|[1-9][0-9]*)",
        "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?",
    }
    _OPENERS = {"array": "[", "object": "{"}  # noqa: RUF012

    def head(self, name: str) -> str:
        return f"<function={name}>\n"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def member(key: str, value: Schema) -> str:
            written = self._value(alternatives(value, schema), schema, rules)
            return rf'{rules.literal("<parameter=")} {key} ({written}) "\n"'

        members = " | ".join(rules.members(whole, member, self._SYNTAX) for whole in alternatives(schema, schema))
        return rf'"\n" {rules.literal(self.head(name))} ({members}) {rules.literal("</function>")} "\n"'

    def _value(self, options: list[Schema], root: Schema, rules: Rules) -> str:
        texts = [text_terminal(option) for option in options if option["type"] == "string"]
        as_json = [option for option in options if not texts or option["type"] in self._OPENERS]
        choices = []
        if as_json:
            value = json_value(standalone({"anyOf": as_json}, root), rules, lenient=True)
            choices.append(f"{value} {rules.literal(self._END)}")
        if texts:
            unlike_json = [f" & ~({quoted(opener)} {ANY_TEXT})" for opener in self._openers(options)]
            terminal = " | ".join([*texts, *(f"/{scalar}/" for scalar in self._scalars(options))])
            choices.append(rules.text_until(self._END, f"({terminal}){''.join(unlike_json)}"))
        return " | ".join(choices)

    def _openers(self, options: list[Schema]) -> tuple[str, ...]:
        return tuple(self._OPENERS[option["type"]] for option in options if option["type"] in self._OPENERS)

    def _scalars(self, options: list[Schema]) -> list[str]:
        """Regexes for those that may stand in a string's place. A number with bounds may not."""
        return [
            re.escape(json.dumps(option["const"])) if "const" in option else self._SCALARS[option["type"]]
            for option in options
            if option["type"] in self._SCALARS and not re.search("imum|multipleOf", " ".join(option))
        ]

    def arguments(self, text: str, schema: Schema) -> str:
        members = []
        stop = 0
        for member in self._MEMBER.finditer(text):
            key, value, end = member.groups()
            stated = [whole.get("properties", {}).get(key) for whole in alternatives(schema, schema)]
            own = next(filter(None, stated), schema.get("additionalProperties") or {})
            settled = value if end else StopFilter([self._END]).add(value)
            members.append(f"{quoted(key)}: {self._as_json(settled, alternatives(own, schema), bool(end))}")
            stop = member.end()
        return "{" + ", ".join(members) + "}" * ("</function>" in text[stop:])

    def _as_json(self, value: str, options: list[Schema], ended: bool) -> str:
        if all(option["type"] != "string" for option in options) or value.startswith(self._openers(options)):
            return value
        if ended:
            return value if any(re.fullmatch(scalar, value) for scalar in self._scalars(options)) else quoted(value)
        may_be_no_string = re.fullmatch(r"[-+.e\d]*|[a-z]{,5}", value)
        return "" if may_be_no_string else quoted(value)[:-1]


class GemmaCalls(CallFormat):
    """Gemma 4's. It is JSON with sorted, bare keys, and with raw strings between two tags."""

    opening = "<|tool_call>"
    closing = "<tool_call|>"
    _QUOTE = '<|"|>'
    inner_tags = (_QUOTE,)
    _SYNTAX = ObjectSyntax(str, BARE_KEY, ":", '","')
    _KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
    _UNSETTLED = re.compile(r"(?<=[{}\[\],:])[^{}\[\],:]*\Z|\A[^{}\[\],:]*\Z")  # a key, or the start of a tag

    def head(self, name: str) -> str:
        return f"call:{name}{{"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        members = " | ".join(self._members(whole, schema, rules) for whole in alternatives(schema, schema))
        return f'{quoted(self.head(name))} ({members}) "}}"'

    def _members(self, schema: Schema, root: Schema, rules: Rules) -> str:
        properties = dict(sorted(schema.get("properties", {}).items(), key=lambda item: item[0].lower()))
        if not all(self._KEY.fullmatch(f",{name}:", 1) for name in (*properties, *schema.get("required", []))):
            raise ValueError("a key can't be written bare")

        def member(key: str, value: Schema) -> str:
            return f"{key} {self._value(value, root, rules)}"

        return rules.members(schema | {"properties": properties}, member, self._SYNTAX)

    def _value(self, schema: Schema, root: Schema, rules: Rules) -> str:
        def choices() -> str:
            options = alternatives(schema, root)
            found = [self._other(option, root, rules) for option in options if option["type"] != "string"]
            if texts := [text_terminal(option) for option in options if option["type"] == "string"]:
                found.append(f"{rules.literal(self._QUOTE)} {rules.text_until(self._QUOTE, ' | '.join(texts))}")
            return " | ".join(found)

        return rules.recursive((id(root), json.dumps(schema)), choices)

    def _other(self, schema: Schema, root: Schema, rules: Rules) -> str:
        if schema["type"] == "object":
            return f'"{{" {self._members(schema, root, rules)} "}}"'
        if schema["type"] != "array":
            return rules.add(json_rule({key: schema[key] for key in schema if key[0] != "$"}, lenient=True))
        if "prefixItems" in schema:
            items = ' "," '.join(self._value(item, root, rules) for item in schema["prefixItems"])
            return f'"[" {items} "]"'
        item = self._value(schema.get("items", {}), root, rules)
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{most - 1 if most else ""}}}'
        return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def arguments(self, text: str, schema: Schema) -> str:
        *whole, last = f"{{{text}".split(self._QUOTE)
        pieces = [quoted(piece) if i % 2 else self._with_quoted_keys(piece) for i, piece in enumerate(whole)]
        if len(whole) % 2:
            return "".join(pieces) + quoted(StopFilter([self._QUOTE]).add(last))[:-1]
        return "".join(pieces) + self._with_quoted_keys(self._UNSETTLED.sub("", last))

    def _with_quoted_keys(self, structure: str) -> str:
        return self._KEY.sub(lambda key: f"{quoted(key[1])}: ", structure)


JSON_CALLS = JsonCalls()
XML_CALLS = XmlCalls()
GEMMA_CALLS = GemmaCalls()
