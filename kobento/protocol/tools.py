"""The tools that a request offers, in any of the APIs."""

from collections.abc import Collection, Iterable

from pydantic import Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Tools
from kobento.protocol.fields import Body, Json


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=128)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None


def refuse_other_tools(kind: str) -> None:
    """Other kinds of tool are run, or defined, by the API's own host."""
    if kind != "function":
        raise InvalidRequest(f"A tool of type {kind!r:.40} is not supported: only functions are.", "tools")


def function_of(
    kind: str, name: str | None, description: str | None = None, parameters: Json | None = None
) -> Function:
    refuse_other_tools(kind)
    if not name or len(name) > 128:
        raise InvalidRequest("Each function in tools needs a name of 1 to 128 characters.", "tools")
    return Function(name=name, description=description, parameters=parameters)


def offered_tools(
    functions: Iterable[Function],
    mode: str = "auto",
    only: str | None = None,
    allowed: Collection[str] | None = None,
    parallel: bool = True,
) -> Tools | None:
    """`mode` is none, auto or required. `only` names the one that must be called, and `allowed` those that may be."""
    by_name: dict[str, Function] = {}
    for function in functions:
        if by_name.setdefault(function.name, function) != function:
            raise InvalidRequest(f"Two different tools have the same name, {function.name!r}.", "tools")
    if missing := {*filter(None, [only]), *(allowed or ())} - by_name.keys():
        raise InvalidRequest(f"tool_choice asks for {min(missing)!r:.130}, which is not in tools.", "tool_choice")
    described = [f.model_dump(exclude_none=True) for f in by_name.values() if allowed is None or f.name in allowed]
    if mode == "required" and not described:
        raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tool_choice")
    return Tools(described, bool(only) or mode == "required", only, parallel) if described and mode != "none" else None
