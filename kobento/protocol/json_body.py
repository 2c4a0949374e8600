"""This module parses a request's JSON, within limits that keep it cheap to read."""

from itertools import chain
from typing import Any

from pydantic_core import from_json

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 50_000  # objects and arrays; each costs the event loop some microseconds
_CONTAINERS = {dict, list}
_LIST_LIMITS = {
    "messages": limits.MESSAGES,
    "input": limits.MESSAGES,
    "tools": limits.TOOLS,
    "functions": limits.TOOLS,
    "documents": limits.TEXTS,
}


def parse_json(body: bytes | bytearray) -> Any:
    """Returns the parsed JSON, and raises InvalidRequest if it is malformed or past the limits of `check_nesting`."""
    try:
        content = from_json(body, allow_inf_nan=False)  # this parser also refuses lone surrogates
    except ValueError as error:
        cause = f"it nests deeper than the limit of {MAX_NESTING} levels" if "recursion" in str(error) else error
        raise InvalidRequest(f"The body is not valid JSON: {cause}.") from error
    check_nesting(content)
    return content


def parse_body(body: bytes | bytearray) -> Any:
    """Returns a request's JSON. Long lists are refused here, since validating them takes the event loop far longer."""
    content = parse_json(body)
    if isinstance(content, dict):
        for field, limit in _LIST_LIMITS.items():
            items = content.get(field)
            if isinstance(items, list) and not _are_token_ids(items):
                limits.check(field, len(items), limit)
    return content


def _are_token_ids(items: list[Any]) -> bool:
    return bool(items) and type(items[0]) is int


def check_nesting(content: Any) -> None:
    """Raises InvalidRequest if parsed JSON nests too deeply, or has too many objects and arrays."""
    level = [content]
    count = 0
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in _CONTAINERS]
        if not containers:
            return
        count += len(containers)
        if count > MAX_CONTAINERS:
            raise InvalidRequest(f"The body has more than the limit of {MAX_CONTAINERS:,} objects and arrays.")
        level = list(chain.from_iterable(containers))
    raise InvalidRequest(f"The body nests deeper than the limit of {MAX_NESTING} levels.")
