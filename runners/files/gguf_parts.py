"""The names of a GGUF model's files. A split one has NAME-00001-of-00003.gguf and so on."""

import re
from pathlib import Path

_NAME = re.compile(r"(?P<model>.*?)(-\d{5}-of-(?P<count>\d{5}))?(?P<ending>\.gguf)", re.IGNORECASE)


def model_of(file_name: str) -> str | None:
    """Returns a GGUF file's name without its part number and ending, or None if the name is no GGUF file's."""
    match = _NAME.fullmatch(file_name)
    return match["model"] if match else None


def parts_of(path: Path) -> list[Path]:
    """Returns the paths of all of a model's parts, given any one. A file that is not split is its own only part."""
    match = _NAME.fullmatch(path.name)
    if not match:
        return [path]
    count = int(match["count"] or 0)
    if not count:
        return [path]
    return [
        path.with_name(f"{match['model']}-{part:05}-of-{count:05}{match['ending']}") for part in range(1, count + 1)
    ]
