"""The penalties and biases of one answer, for the host's sampler and a GPU's alike."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kobento.engine.requests import SamplingParams


class Changes(NamedTuple):
    """To the logits of some tokens, each of which is listed once."""

    ids: Any
    penalties: Any
    shifts: Any

    def apply(self, logits: Any, where: Callable[..., Any]) -> None:
        """To arrays with numpy's `where`, or to tensors with torch's."""
        seen = logits[self.ids]
        logits[self.ids] = where(seen > 0, seen / self.penalties, seen * self.penalties) + self.shifts


class Penalties:
    """The repetition penalty covers all that the model sees, as in transformers. OpenAI's two cover the answer.

    A step adds only its own token, however long the text is.
    """

    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._counts_tokens = bool(sampling.frequency_penalty or sampling.presence_penalty)
        self._is_needed = self._counts_tokens or sampling.repetition_penalty != 1 or bool(sampling.logit_bias)
        self._prompt_length: int | None = None

    def _start(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._visible = self._generated = 0  # the tokens of each that have been added
        self._answered: set[int] = set()
        self._places: dict[int, int] = {}
        self._ids, self._penalties, self._shifts = array("q"), array("f"), array("f")
        for token, bias in self._sampling.logit_bias.items():
            self._shifts[self._place(token)] = bias

    def changes(self, visible: list[int], generated: list[int]) -> Changes | None:
        if not self._is_needed:
            return None
        sampling = self._sampling
        if self._prompt_length != len(visible) - len(generated):  # at first, and whenever the context has slid
            self._start(len(visible) - len(generated))
        for token in visible[self._visible :] if sampling.repetition_penalty != 1 else ():
            self._penalties[self._place(token)] = sampling.repetition_penalty
        for token in generated[self._generated :] if self._counts_tokens else ():
            is_first = token not in self._answered
            self._shifts[self._place(token)] -= sampling.frequency_penalty + is_first * sampling.presence_penalty
            self._answered.add(token)
        self._visible, self._generated = len(visible), len(generated)
        return Changes(np.array(self._ids), np.array(self._penalties), np.array(self._shifts))

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self._ids)
            self._ids.append(token)
            self._penalties.append(1)
            self._shifts.append(0)
        return self._places[token]
