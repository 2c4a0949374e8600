"""Measures what a guess of the 4-bit copy gains and costs, so that only those are made that pay."""

from collections import deque
from statistics import median

LEAD_BANDS = 10
_MEMORY = 32  # about so many of the latest measurements count
_HOPED_SHARE = 0.8  # of guesses that are right, until some have been checked
_LONGEST_PAUSE = 64  # steps between two guesses that only test whether guessing pays again


class Odds:
    """Odds say how often guesses have lately been right, in all and by their lead.

    A guess's lead is its probability less that of the likeliest other token, by the copy's logits.
    """

    def __init__(self) -> None:
        self.overall = _HOPED_SHARE
        self._by_band = [_HOPED_SHARE] * LEAD_BANDS
        self._checked = 0
        self._pause = 1
        self._steps_paused = 0

    def given(self, lead: float) -> float:
        return self._by_band[_band_of(lead)]

    def record(self, lead: float, was_right: bool) -> None:
        self._checked += 1
        memory = min(4 + self._checked, _MEMORY)  # so that the first results soon outweigh _HOPED_SHARE
        self.overall += (was_right - self.overall) / memory
        band = _band_of(lead)
        self._by_band[band] += (was_right - self._by_band[band]) / (memory / 2)
        if was_right:
            self._pause = 1

    def is_test_due(self) -> bool:
        """Counts a step in which guessing would not pay, and returns whether to try one guess all the same."""
        self._steps_paused += 1
        if self._steps_paused < self._pause:
            return False
        self._steps_paused = 0
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True


def _band_of(lead: float) -> int:
    """Returns the band of a lead, which is from -1 to 1. The bands are narrowest at 0, where the odds change most."""
    spread = abs(lead) ** 0.5 if lead >= 0 else -(abs(lead) ** 0.5)
    return min(int((spread + 1) / 2 * LEAD_BANDS), LEAD_BANDS - 1)


class Costs:
    """Costs are the latest times of the copy's steps and of the model's, which depend on the CPU and the context."""

    def __init__(self) -> None:
        self._passes: deque[float] = deque(maxlen=_MEMORY)  # seconds for a step of the copy
        self._rows: deque[float] = deque(maxlen=_MEMORY)  # seconds that one more row adds to a step of the model
        self._seconds: deque[float] = deque(maxlen=_MEMORY)  # of the model's steps, with the guessing before them
        self._tokens: deque[int] = deque(maxlen=_MEMORY)  # that those steps gave
        self._last_step: tuple[int, float] | None = None
        self._guessing = 0.0  # seconds since the last step

    def record_pass(self, seconds: float) -> None:
        self._passes.append(seconds)
        self._guessing += seconds

    def record_step(self, rows: int, tokens: int, seconds: float) -> None:
        """Notes a step of the model in which all sequences were decoding."""
        if self._last_step:
            last_rows, last_seconds = self._last_step
            if rows != last_rows:
                self._rows.append((seconds - last_seconds) / (rows - last_rows))
        self._last_step = rows, seconds
        self._seconds.append(self._guessing + seconds)
        self._tokens.append(tokens)
        self._guessing = 0

    def is_worth_a_pass(self, expected_tokens: float, rows: int) -> bool:
        """Whether one more step of the copy is likely to save time.

        It costs its own time, and adds `rows` to the model's next step. It saves the time of `expected_tokens`.
        """
        if not self._passes or not any(self._tokens):
            return False
        row_seconds = max(0, median(self._rows)) if self._rows else 0
        token_seconds = sum(self._seconds) / sum(self._tokens)
        return expected_tokens * token_seconds > median(self._passes) + rows * row_seconds
