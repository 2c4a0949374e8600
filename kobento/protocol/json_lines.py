"""This module reads the lines of a user's JSONL file."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from kobento.errors import KobentoError
from kobento.protocol.json_body import MAX_BYTES_WITH_PICTURES


def lines_of(file: Path, limit: int = MAX_BYTES_WITH_PICTURES + 1) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the UTF-8 bytes of each line that isn't blank. Only `limit` characters of each are kept."""
    with file.open("rb") as raw:
        stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="surrogateescape")
        try:
            for number, text in enumerate(iter(lambda: stream.readline(limit), ""), start=1):
                rest = text
                while rest and not rest.endswith("\n"):  # skips what is past the limit
                    rest = stream.readline(limit)
                if text.strip():
                    yield number, text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise KobentoError(f"{file} is not text ({error}). Save it as UTF-8.") from error
