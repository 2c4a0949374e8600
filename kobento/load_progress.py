"""This module tracks how far a model's load has come. The loading code reports here, and whoever waits for it reads."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class LoadProgress:
    stage: str = "looking for its files"
    done: int = 0  # bytes, of a stage that knows its size
    total: int = 0


current: ContextVar[LoadProgress] = ContextVar("load_progress")


def begin(stage: str) -> LoadProgress:
    """Starts a new stage of the current load, and returns its progress, which any thread may add to."""
    progress = current.get(LoadProgress())
    progress.stage = stage
    progress.done = 0
    progress.total = 0
    return progress
