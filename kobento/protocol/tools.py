"""This module reads the tools that a request offers, in any of the APIs. The engine knows only functions."""

import logging
from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import Field
from pydantic_core import from_json

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Tools
from kobento.protocol.fields import Body, Json

logger = logging.getLogger(__name__)

CUSTOM_ARGUMENT = "input"  # the one argument of the function that stands for a custom tool
_MAX_NAME_CHARACTERS = 128


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=_MAX_NAME_CHARACTERS)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None


class Grammar(Body):
    """This is the form that a custom tool's input should have. Without a definition, any text will do."""

    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


def hosted_tool_error(kind: str) -> InvalidRequest:
    """Returns the error for a request that needs a tool which the API's own host would run, or define."""
    message = f"tool_choice needs a tool of type {kind!r:.40}, but only tools that the request defines can be called."
    return InvalidRequest(message, "tool_choice")


def function_of(name: str | None, description: str | None = None, parameters: Json | None = None) -> Function:
    """Returns a tool's fields as a Function, and raises InvalidRequest if its name is wrong."""
    if not name or len(name) > _MAX_NAME_CHARACTERS:
        raise InvalidRequest(f"Each function in tools needs a name of 1 to {_MAX_NAME_CHARACTERS} characters.", "tools")
    return Function(name=name, description=description, parameters=parameters)


def custom_function(name: str | None, description: str | None, grammar: Grammar) -> Function:
    """Returns the function that stands for a custom tool, which takes one text.

    A regex is enforced. A Lark grammar is only shown to the model, because the text is written inside a string.
    """
    text = {"type": "string", "description": "The tool's whole input."}
    if grammar.definition and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar.definition:
        text["description"] += f" It must fit this Lark grammar:\n{grammar.definition}"
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return function_of(name, description, parameters)


class CustomInput:
    """This takes the text of a custom tool's call out of its function's arguments, as those come."""

    def __init__(self) -> None:
        self.text = ""
        self._arguments = ""

    def add(self, arguments: str) -> str:
        """Takes the next piece of the arguments' JSON, and returns what that adds to the text."""
        self._arguments += arguments
        try:
            so_far = from_json(self._arguments, allow_partial="trailing-strings").get(CUSTOM_ARGUMENT, "")
        except ValueError:  # the object has not begun
            return ""
        added = str(so_far)[len(self.text) :]
        self.text += added
        return added


def offered_tools(
    functions: Iterable[Function],
    mode: str = "auto",
    only: str | None = None,
    allowed: Collection[str] | None = None,
    parallel: bool = True,
    hosted: Collection[str] = (),
) -> Tools | None:
    """Returns the tools that the model may call, or None if it may call none.

    `mode` is none, auto or required. `only` names the one that must be called, and `allowed` those that may be.
    `hosted` has the types of the request's other tools. They are left out, unless no call can be made without them.
    """
    by_name: dict[str, Function] = {}
    for function in functions:
        if by_name.setdefault(function.name, function) != function:
            raise InvalidRequest(f"Two different tools have the same name, {function.name!r}.", "tools")
    asked_for = set(allowed or ())
    if only:
        asked_for.add(only)
    if missing := asked_for - by_name.keys():
        raise InvalidRequest(f"tool_choice asks for {min(missing)!r:.130}, which is not in tools.", "tool_choice")
    described = [
        function.model_dump(exclude_none=True)
        for function in by_name.values()
        if allowed is None or function.name in allowed
    ]
    if mode == "required" and not described:
        if hosted:
            raise hosted_tool_error(min(hosted))
        raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if hosted:
        logger.info("Hosted tools can't be run here, so the model was not offered these: %.200r", sorted(set(hosted)))
    if not described or mode == "none":
        return None
    return Tools(described, required=bool(only) or mode == "required", only=only, parallel=parallel)
