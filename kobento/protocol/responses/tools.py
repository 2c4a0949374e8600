"""This module turns the tools of a Responses request into functions, and remembers which tool each stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Tools
from kobento.protocol.fields import Body, Json, ListOf
from kobento.protocol.tools import Function, Grammar, custom_function, function_of, hosted_tool_error, offered_tools

_CALLABLE = ("function", "custom")


class InputFormat(Grammar):
    type: Literal["text", "grammar"] = "text"


class SingleTool(Body):
    model_config = ConfigDict(extra="allow")  # a response repeats its request's tools, hosted ones too

    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: InputFormat | None = None  # of a custom tool

    def function(self, namespace: str, note: str = "") -> Function:
        """Returns the function that the model is offered for this tool, with the note after its description."""
        name = self.name and qualified(namespace, self.name)
        description = "\n\n".join(filter(None, [self.description, note])) if note else self.description
        if self.type == "custom":
            return custom_function(name, description, self.format or Grammar())
        return function_of(name, description, self.parameters)


class ResponsesTool(SingleTool):
    tools: ListOf[SingleTool] | None = None  # of a namespace


class ChosenTool(Body):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required"] | None = None
    tools: ListOf[ChosenTool] | None = None


@dataclass(frozen=True)
class Target:
    """This is the tool that a function stands for, as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def qualified(namespace: str, name: str) -> str:
    """Returns the name by which the model knows a tool, which is the same in every turn of a conversation."""
    return f"{namespace}.{name}" if namespace else name


def _flattened(tools: list[ResponsesTool]) -> Iterator[tuple[SingleTool, str, str]]:
    """Yields each tool with its namespace, if it has one, and with a note for its description."""
    for tool in tools:
        if tool.type != "namespace":
            yield tool, "", ""
            continue
        namespace = function_of(tool.name).name
        note = f"About all the {namespace} tools: {tool.description}" if tool.description else ""
        for member in tool.tools or ():
            yield member, namespace, note
            note = ""  # it may be long, so it is given once


class Toolbox:
    """A toolbox has a request's tools as one flat list of functions."""

    def __init__(self, lists: Iterable[list[ResponsesTool]]) -> None:
        """A tool in a later list replaces an earlier one of the same name."""
        self.targets: dict[str, Target] = {}  # by the function's name
        self._functions: dict[str, Function] = {}
        self._hosted: list[str] = []
        for tools in lists:
            self._add(tools)

    def _add(self, tools: list[ResponsesTool]) -> None:
        added: dict[str, tuple[Function, Target]] = {}
        for tool, namespace, note in _flattened(tools):
            if tool.type not in _CALLABLE:
                self._hosted.append(tool.type)
                continue
            function = tool.function(namespace, note)
            target = Target(tool.name or "", namespace, is_custom=tool.type == "custom")
            if added.setdefault(function.name, (function, target)) != (function, target):
                raise InvalidRequest(f"Two different tools have the same name, {function.name!r}.", "tools")
            self._functions[function.name] = function
            self.targets[function.name] = target

    def offered(self, choice: str | ResponsesToolChoice, parallel: bool) -> Tools | None:
        """Returns the tools that the model may call under this `tool_choice`."""
        functions = self._functions.values()
        if isinstance(choice, str):
            return offered_tools(functions, choice, parallel=parallel, hosted=self._hosted)
        if choice.type in _CALLABLE:
            return offered_tools(functions, only=self._name_of(choice), hosted=self._hosted)
        if choice.type != "allowed_tools":
            raise hosted_tool_error(choice.type)
        chosen = choice.tools or []
        namespaces = {tool.name for tool in chosen if tool.type == "namespace"}
        allowed = {name for name, target in self.targets.items() if target.namespace in namespaces}
        allowed |= {self._name_of(tool) for tool in chosen if tool.type in _CALLABLE}
        mode = choice.mode or "auto"
        return offered_tools(functions, mode, allowed=allowed, parallel=parallel, hosted=self._hosted)

    @staticmethod
    def _name_of(chosen: ChosenTool) -> str:
        return qualified(chosen.namespace or "", function_of(chosen.name).name)
