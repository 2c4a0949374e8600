"""This module reads the tools that a request offers, in any of the APIs."""

from collections.abc import Collection, Iterable

from pydantic import Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Tools
from kobento.protocol.fields import Body, Json

_MAX_NAME_CHARACTERS = 128


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=_MAX_NAME_CHARACTERS)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None


def refuse_other_tools(kind: str) -> None:
    """Raises InvalidRequest unless the tool is a function. Other kinds are run, or defined, by the API's own host."""
    if kind != "function":
        raise InvalidRequest(f"A tool of type {kind!r:.40} is not supported: only functions are.", "tools")


def function_of(
    kind: str, name: str | None, description: str | None = None, parameters: Json | None = None
) -> Function:
    """Returns a tool's fields as a Function, and raises InvalidRequest if its kind or its name is wrong."""
    refuse_other_tools(kind)
    if not name or len(name) > _MAX_NAME_CHARACTERS:
        raise InvalidRequest(f"Each function in tools needs a name of 1 to {_MAX_NAME_CHARACTERS} characters.", "tools")
    return Function(name=name, description=description, parameters=parameters)


def offered_tools(
    functions: Iterable[Function],
    mode: str = "auto",
    only: str | None = None,
    allowed: Collection[str] | None = None,
    parallel: bool = True,
) -> Tools | None:
    """Returns the tools that the model may call, or None if it may call none.

    `mode` is none, auto or required. `only` names the one that must be called, and `allowed` those that may be.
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
        raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if not described or mode == "none":
        return None
    return Tools(described, required=bool(only) or mode == "required", only=only, parallel=parallel)
