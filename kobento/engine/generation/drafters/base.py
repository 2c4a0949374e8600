"""Says what the core asks of a drafter."""

from typing import Protocol

from kobento.engine.generation.choices import Choice

Rooms = dict[Choice, int]  # the most guesses that each of some decoding choices has room for, which is at least 1
Drafts = dict[Choice, list[int]]


class Drafter(Protocol):
    def draft(self, rooms: Rooms) -> Drafts:
        """Returns guesses at the next tokens of these choices, and leaves out those that it has none for."""


class MeasuringDrafter(Drafter, Protocol):
    """A drafter whose guesses take time, so that it must know what they gain."""

    def record_step(self, rows: int, tokens: int, seconds: float) -> None:
        """Learns from a step in which all sequences were decoding, whoever made its guesses."""
