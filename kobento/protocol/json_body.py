"""A request's JSON, within limits that keep it cheap to read."""

from typing import Any

from pydantic_core import from_json

from kobento.engine.errors import InvalidRequest

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 50_000  # objects and arrays; each costs the event loop some microseconds


def parse_json(body: bytes | bytearray) -> Any:
    try:
        content = from_json(body, allow_inf_nan=False)  # this parser also refuses lone surrogates
    except ValueError as error:
        cause = f"it nests deeper than the limit of {MAX_NESTING} levels" if "recursion" in str(error) else error
        raise InvalidRequest(f"The body is not valid JSON: {cause}.") from error
    _check_nesting(content)
    return content


def _check_nesting(content: Any) -> None:
    level = [content]
    count = 0
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        if (count := count + len(containers)) > MAX_CONTAINERS:
            raise InvalidRequest(f"The body has more than the limit of {MAX_CONTAINERS:,} objects and arrays.")
        level = [item for container in containers for item in container]
    raise InvalidRequest(f"The body nests deeper than the limit of {MAX_NESTING} levels.")
