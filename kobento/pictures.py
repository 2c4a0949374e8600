"""A Python caller may give a picture as a file or as a Pillow image. This module puts it into the message itself."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kobento.errors import error_for

MOST_BYTES = 24_000_000  # of one picture's file
_LARGEST_MADE_PNG = 4_000_000  # bytes


def data_url(picture: Any) -> str:
    """Returns a path's file, some bytes or a Pillow image as a data URL. A server tells the format from the bytes."""
    if isinstance(picture, str | os.PathLike):
        content = _file_content(Path(picture).expanduser())
    elif isinstance(picture, bytes):
        content = picture
    else:
        content = _saved(picture)
    return f"data:image/*;base64,{base64.b64encode(content).decode()}"


def with_pictures_inline(messages: Any, *, strings_are_paths: bool) -> Any:
    """Returns the messages with the `image` or `path` of each part of the type `image` made a data URL.

    Messages that came as JSON from someone else can hold only strings, so unless `strings_are_paths` they name no file.
    Whatever is malformed is left for the validation to find.
    """

    def part_inline(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") != "image":
            return part
        picture = part.get("image", part.get("path"))
        is_path = (
            strings_are_paths and isinstance(picture, str) and not picture.startswith("data:") and "://" not in picture
        )
        if not (is_path or isinstance(picture, bytes | os.PathLike) or hasattr(picture, "getexif")):
            return part
        return {"type": "image", "image": data_url(picture), "detail": part.get("detail")}

    def message_inline(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            return {**message, "content": list(map(part_inline, message["content"]))}
        return message

    return list(map(message_inline, messages)) if isinstance(messages, list | tuple) else messages


def _file_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise error_for(400, f"The picture {str(path)[:200]} can't be read: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise error_for(400, f"The picture {path} is larger than the limit of {MOST_BYTES:,} bytes.")
    return content


def _saved(image: Any) -> bytes:
    """Returns a Pillow image as a PNG or, if that is large, as a fine JPEG. A photo's PNG could pass the limits."""
    from kobento.appearance import as_seen  # it needs Pillow and numpy

    try:
        seen = as_seen(image).copy()
        seen.info.clear()
        file = io.BytesIO()
        seen.save(file, "PNG", compress_level=3)
        if file.tell() > _LARGEST_MADE_PNG:
            file = io.BytesIO()
            seen.save(file, "JPEG", quality=95, subsampling="4:4:4")
    except (OSError, ValueError) as error:
        raise error_for(400, f"A Pillow image can't be read: {error}") from None
    return file.getvalue()
