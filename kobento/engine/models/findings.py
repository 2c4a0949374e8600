"""One line of a checkup."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]  # a problem: the files are broken, or contradict each other
    message: str
