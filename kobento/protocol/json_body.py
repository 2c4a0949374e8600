"""This module parses a request's JSON, within limits that keep it cheap to read."""

import re
from itertools import chain
from typing import Any

from pydantic_core import from_json

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.protocol.errors import BodyTooLarge

MAX_BODY_BYTES = 4 << 20  # without its pictures
MAX_BYTES_WITH_PICTURES = 32 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 50_000  # objects and arrays; each costs the event loop some microseconds
_CONTAINERS = {dict, list}
_BEFORE_A_PICTURE = re.compile(rb';base64,|"data"\s*:\s*"')
_LIST_LIMITS = {
    "messages": limits.MESSAGES,
    "input": limits.MESSAGES,
    "tools": limits.TOOLS,
    "functions": limits.TOOLS,
    "documents": limits.TEXTS,
}


def size_without_pictures(json_text: bytes | bytearray) -> int:
    """Returns how many bytes of some JSON are not in its pictures. Past MAX_BODY_BYTES, the count may be too high.

    A picture is the rest of a string that looks like one, which is quick to parse whatever it really holds.
    """
    size = 0
    position = 0
    for _ in range(MAX_CONTAINERS):
        found = _BEFORE_A_PICTURE.search(json_text, position, position + MAX_BODY_BYTES - size)
        if not found:
            break
        size += found.end() - position
        position = max(found.end(), json_text.find(b'"', found.end()))
    return size + len(json_text) - position


def check_size(what: str, size: int, json_text: bytes | bytearray = b"") -> None:
    """Raises BodyTooLarge if JSON of this size is past its limits.

    The lower limit, on what is not pictures, is checked only if the whole `json_text` is given.
    """
    if size > MAX_BYTES_WITH_PICTURES or _has_too_much_text(json_text):
        raise BodyTooLarge(
            f"{what} is larger than the limit of {MAX_BODY_BYTES:,} bytes, "
            f"or {MAX_BYTES_WITH_PICTURES:,} with its pictures."
        )


def _has_too_much_text(json_text: bytes | bytearray) -> bool:
    return len(json_text) > MAX_BODY_BYTES and size_without_pictures(json_text) > MAX_BODY_BYTES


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
