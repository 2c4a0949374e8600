"""How far a model's load has come. The code that loads it reports here, and whoever waits for it reads."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class LoadProgress:
    stage: str = "looking for its files"
    done: int = 0  # bytes, of a stage that knows its size
    total: int = 0


current: ContextVar[LoadProgress] = ContextVar("load_progress")


def begin(stage: str) -> LoadProgress:
    """Any thread may count in the result."""
    progress = current.get(LoadProgress())
    progress.stage, progress.done, progress.total = stage, 0, 0
    return progress
