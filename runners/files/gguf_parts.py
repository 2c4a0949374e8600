"""The names of a GGUF model's files. A split one has NAME-00001-of-00003.gguf and so on."""

import re
from pathlib import Path

_NAME = re.compile(r"(?P<model>.*?)(-\d{5}-of-(?P<count>\d{5}))?(?P<ending>\.gguf)", re.IGNORECASE)


def model_of(file_name: str) -> str | None:
    """None if the name is no GGUF file's."""
    return match["model"] if (match := _NAME.fullmatch(file_name)) else None


def parts_of(path: Path) -> list[Path]:
    """Given any part, all of them."""
    if not ((match := _NAME.fullmatch(path.name)) and (count := int(match["count"] or 0))):
        return [path]
    return [path.with_name(f"{match['model']}-{n + 1:05}-of-{count:05}{match['ending']}") for n in range(count)]
