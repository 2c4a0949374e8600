"""These are the ways in which models write a tool call. Each has a grammar, and reads the calls that fit it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from kobento.engine.stop_filter import StopFilter
from kobento.engine.structured.json_values import json_value
from kobento.engine.structured.markers import quoted
from kobento.engine.structured.rules import ANY_TEXT, BARE_KEY, ObjectSyntax, Rules, array_rule, text_terminal
from kobento.engine.structured.schemas import Schema, alternatives, json_rule, standalone

Call = dict[str, Any]  # a function's name, and its arguments as an object

_CALL_ID = "[a-zA-Z0-9]{1,32}"  # Mistral's, which is passed over: every API gives a call an id of its own


class CallFormat(ABC):
    """A call is `opening`, a head with the function's name, the arguments, and `closing`."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    inner_tags: tuple[str, ...] = ()
    is_list = False  # whether one pair of tags holds all the calls, in brackets and with commas between them

    def openings(self, names: Iterable[str]) -> dict[str, str]:
        """Returns each text that opens a call of one of these functions, with as much of the head as it stands for."""
        return {self.opening: ""}

    def opening_rule(self, names: Iterable[str], rules: Rules) -> str:
        """Returns the Lark expression for the text that opens a call."""
        return rules.literal(self.opening)

    @abstractmethod
    def head(self, name: str) -> str:
        """Returns the text with which a call of this function begins, before its arguments."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        """Returns the Lark expression for one call, without the tags, or a list's brackets and commas."""

    @abstractmethod
    def arguments(self, text: str, schema: Schema) -> str:
        """Returns the arguments so far as JSON, given the text after the head.

        The result for a longer text starts with that for a shorter one, so that it can be streamed.
        """

    @abstractmethod
    def _spelled(self, call: Call) -> str:
        """Returns one call as `rule` describes it."""

    def written(self, calls: list[Call]) -> str:
        """Returns a turn's calls as the model would have written them, for a chat template that doesn't."""
        if self.is_list:
            return f"{self.opening}[{', '.join(map(self._spelled, calls))}]{self.closing}"
        return "\n".join(self.opening + self._spelled(call) + self.closing for call in calls)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _leading_json(text: str) -> str:
    """Returns the JSON value that the text begins with, or all the text if that value hasn't ended."""
    text = text.lstrip()
    try:
        _, end = json.JSONDecoder(parse_int=str).raw_decode(text)
    except (ValueError, RecursionError):
        return text
    return text[:end]


class JsonCalls(CallFormat):
    """This is Hermes's format, which Qwen3, Granite and SmolLM3 have too. Models without one are told to use it."""

    def __init__(self, gap: str = "") -> None:
        self._gap = gap  # what is written between an earlier call and its tags

    def head(self, name: str) -> str:
        return f'{{"name": {quoted(name)}, "arguments": '

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return rf'"\n"? {quoted(self.head(name))} {json_value(schema, rules, lenient=True)} "}}" "\n"?'

    def arguments(self, text: str, schema: Schema) -> str:
        return _leading_json(text)

    def _spelled(self, call: Call) -> str:
        return self._gap + to_json(call) + self._gap


class JsonListCalls(JsonCalls):
    """This is a JSON list of calls, as Phi-4-mini and the older Mistrals write it. Mistral's calls may have an id."""

    is_list = True

    def __init__(self, opening: str, closing: str) -> None:
        super().__init__()
        self.opening = opening
        self.closing = closing

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        call_id = f'{quoted(", ")} {quoted(quoted("id") + ": ")} /"{_CALL_ID}"/'
        return f'{quoted(self.head(name))} {json_value(schema, rules, lenient=True)} ({call_id})? "}}"'


class MistralCalls(CallFormat):
    """This is the newer Mistrals' format, in which tags set off the name, perhaps an id, and the arguments' JSON."""

    opening = "[TOOL_CALLS]"
    closing = ""
    _ID = "[CALL_ID]"
    _ARGUMENTS = "[ARGS]"
    inner_tags = (_ID, _ARGUMENTS)

    def head(self, name: str) -> str:
        return f"{name}["  # both tags begin with the bracket

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        call_id = f"{rules.literal(self._ID)} /{_CALL_ID}/"
        arguments = f"{rules.literal(self._ARGUMENTS)} {json_value(schema, rules, lenient=True)}"
        return f"{quoted(name)} ({call_id})? {arguments}"

    def arguments(self, text: str, schema: Schema) -> str:
        return _leading_json(f"[{text}".partition(self._ARGUMENTS)[2])

    def _spelled(self, call: Call) -> str:
        return call["name"] + self._ARGUMENTS + to_json(call["arguments"])


class BareJsonCalls(CallFormat):
    """This is Llama 3's format, a JSON object with no tags.

    So a call opens only with its whole head, which names a tool that was offered. Any other JSON is an answer.
    """

    opening = ""
    closing = ""
    _JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|[:,] ?|\{')

    def openings(self, names: Iterable[str]) -> dict[str, str]:
        openings = {}
        for head in map(self.head, names):
            openings[head] = head
            openings['{"type": "function", ' + head.removeprefix("{")] = head  # as in the list of tools that it saw
        return openings

    def opening_rule(self, names: Iterable[str], rules: Rules) -> str:
        """Returns the heads in the pieces of any JSON. The lexer never backs up, and an answer may begin like one."""
        heads = (" ".join(map(quoted, self._JSON_PIECE.findall(self.head(name)))) for name in names)
        return " | ".join(heads)

    def head(self, name: str) -> str:
        return f'{{"name": {quoted(name)}, "parameters":'

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        return f'{quoted(self.head(name))} " "? {json_value(schema, rules, lenient=True)} "}}"'

    def arguments(self, text: str, schema: Schema) -> str:
        return _leading_json(text)

    def _spelled(self, call: Call) -> str:
        return to_json({"name": call["name"], "parameters": call["arguments"]})


class XmlCalls(CallFormat):
    """This is Qwen3.5's format, which has a pair of tags for each argument.

    A string stands as it is, and any other value as JSON, so only the schema tells them apart.
    """

    inner_tags = ("<function=", "</function>", "<parameter=", "</parameter>")
    _SYNTAX = ObjectSyntax(spell=str, any_key=BARE_KEY, after_key=">\n", separator="")
    _END = "\n</parameter>"
    _MEMBER = re.compile(rf"<parameter=(.*?)>\n(.*?)({_END}|\Z)", re.DOTALL)
    _SCALARS = {  # noqa: RUF012
        "null": "null",
        "boolean": "true|false",
        "integer": "-?(0|[1-9][0-9]*)",
        "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?",
    }
    _BOUND = re.compile("imum|multipleOf")  # in the keywords that bound a number, such as exclusiveMinimum
    _OPENERS = {"array": "[", "object": "{"}  # noqa: RUF012

    def head(self, name: str) -> str:
        return f"<function={name}>\n"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        def member(key: str, value: Schema) -> str:
            written = self._value(alternatives(value, schema), schema, rules)
            return rf'{rules.literal("<parameter=")} {key} ({written}) "\n"'

        objects = alternatives(schema, schema)
        members = " | ".join(rules.members(alternative, member, self._SYNTAX) for alternative in objects)
        return rf'"\n" {rules.literal(self.head(name))} ({members}) {rules.literal("</function>")} "\n"'

    def _value(self, options: list[Schema], root: Schema, rules: Rules) -> str:
        """Returns the Lark expression for a value that fits one of the options, with the tag that ends it."""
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
        """Returns the brackets that open the arrays and objects among the options."""
        return tuple(self._OPENERS[option["type"]] for option in options if option["type"] in self._OPENERS)

    def _scalars(self, options: list[Schema]) -> list[str]:
        """Returns regexes for the options that may stand in a string's place. A number with bounds may not."""
        regexes = []
        for option in options:
            if option["type"] not in self._SCALARS or self._BOUND.search(" ".join(option)):
                continue
            if "const" in option:
                regexes.append(re.escape(json.dumps(option["const"])))
            else:
                regexes.append(self._SCALARS[option["type"]])
        return regexes

    def arguments(self, text: str, schema: Schema) -> str:
        members = []
        members_end = 0
        for member in self._MEMBER.finditer(text):
            key, value, end_tag = member.groups()
            stated = [alternative.get("properties", {}).get(key) for alternative in alternatives(schema, schema)]
            value_schema = next(filter(None, stated), schema.get("additionalProperties") or {})
            settled = value if end_tag else StopFilter([self._END]).add(value)
            as_json = self._as_json(settled, alternatives(value_schema, schema), ended=bool(end_tag))
            members.append(f"{quoted(key)}: {as_json}")
            members_end = member.end()
        closing_brace = "}" if "</function>" in text[members_end:] else ""
        return "{" + ", ".join(members) + closing_brace

    def _spelled(self, call: Call) -> str:
        members = ""
        for key, value in call["arguments"].items():
            members += f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}{self._END}\n"
        return f"\n{self.head(call['name'])}{members}</function>\n"

    def _as_json(self, value: str, options: list[Schema], ended: bool) -> str:
        """Returns as much of the value's JSON as is certain. A string that hasn't ended has no closing quote."""
        if all(option["type"] != "string" for option in options) or value.startswith(self._openers(options)):
            return value
        if ended:
            is_scalar = any(re.fullmatch(scalar, value) for scalar in self._scalars(options))
            return value if is_scalar else quoted(value)
        may_become_scalar = re.fullmatch(r"[-+.e\d]*|[a-z]{,5}", value)  # a number, or true, false or null
        return "" if may_become_scalar else quoted(value)[:-1]


class GemmaCalls(CallFormat):
    """This is Gemma 4's and FunctionGemma's format: JSON with sorted, bare keys, and raw strings between two tags."""

    _SYNTAX = ObjectSyntax(spell=str, any_key=BARE_KEY, after_key=":", separator='","')
    _KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
    _UNSETTLED = re.compile(r"(?<=[{}\[\],:])[^{}\[\],:]*\Z|\A[^{}\[\],:]*\Z")  # a key, or the start of a tag

    def __init__(self, opening: str, closing: str, quote: str) -> None:
        self.opening = opening
        self.closing = closing
        self.inner_tags = (quote,)
        self._quote = quote

    def head(self, name: str) -> str:
        return f"call:{name}{{"

    def rule(self, name: str, schema: Schema, rules: Rules) -> str:
        members = " | ".join(self._members(alternative, schema, rules) for alternative in alternatives(schema, schema))
        return f'{quoted(self.head(name))} ({members}) "}}"'

    def _members(self, schema: Schema, root: Schema, rules: Rules) -> str:
        properties = dict(sorted(schema.get("properties", {}).items(), key=lambda item: item[0].lower()))
        if not all(self._KEY.fullmatch(f",{name}:", pos=1) for name in (*properties, *schema.get("required", []))):
            raise ValueError("a key can't be written bare")

        def member(key: str, value: Schema) -> str:
            return f"{key} {self._value(value, root, rules)}"

        return rules.members(schema | {"properties": properties}, member, self._SYNTAX)

    def _value(self, schema: Schema, root: Schema, rules: Rules) -> str:
        def choices() -> str:
            options = alternatives(schema, root)
            found = [self._non_string(option, root, rules) for option in options if option["type"] != "string"]
            if texts := [text_terminal(option) for option in options if option["type"] == "string"]:
                found.append(f"{rules.literal(self._quote)} {rules.text_until(self._quote, ' | '.join(texts))}")
            return " | ".join(found)

        return rules.recursive((id(root), json.dumps(schema)), choices)

    def _non_string(self, schema: Schema, root: Schema, rules: Rules) -> str:
        if schema["type"] == "object":
            return f'"{{" {self._members(schema, root, rules)} "}}"'
        if schema["type"] != "array":
            return rules.add(json_rule({key: schema[key] for key in schema if key[0] != "$"}, lenient=True))
        return array_rule(schema, lambda item: self._value(item, root, rules), comma='","')

    def arguments(self, text: str, schema: Schema) -> str:
        # Between the quotes, structure and strings take turns. The head has taken the opening brace.
        *ended, last = ("{" + text).split(self._quote)
        pieces = [quoted(piece) if i % 2 else self._with_quoted_keys(piece) for i, piece in enumerate(ended)]
        is_in_string = len(ended) % 2 == 1
        if is_in_string:
            return "".join(pieces) + quoted(StopFilter([self._quote]).add(last))[:-1]
        return "".join(pieces) + self._with_quoted_keys(self._UNSETTLED.sub("", last))

    def _with_quoted_keys(self, structure: str) -> str:
        return self._KEY.sub(lambda key: f"{quoted(key[1])}: ", structure)

    def _spelled(self, call: Call) -> str:
        return f"call:{call['name']}{self._spelled_value(call['arguments'])}"

    def _spelled_value(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (f"{key}:{self._spelled_value(value[key])}" for key in sorted(value, key=str.lower))
            return "{" + ",".join(members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._spelled_value, value)) + "]"
        return self._quote + value + self._quote if isinstance(value, str) else to_json(value)


JSON_CALLS = JsonCalls()
XML_CALLS = XmlCalls()
GEMMA_CALLS = GemmaCalls("<|tool_call>", "<tool_call|>", '<|"|>')
FUNCTION_GEMMA_CALLS = GemmaCalls("<start_function_call>", "<end_function_call>", "<escape>")
