"""Keeps the penalties and biases of one answer, for the host's sampler and a GPU's alike."""

import copy
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kobento.engine.requests import SamplingParams


class Changes(NamedTuple):
    """These are changes to the logits of some tokens, each of which is listed once."""

    ids: Any
    penalties: Any  # each divides a positive logit, and multiplies any other
    shifts: Any  # each is added after that

    def apply(self, logits: Any, where: Callable[..., Any]) -> None:
        """Changes the logits in place. `where` is numpy's for arrays, and torch's for tensors."""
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
        """Starts afresh, with nothing but the biases."""
        self._prompt_length = prompt_length
        self._visible_added = 0  # the number of visible tokens that the arrays account for
        self._generated_added = 0  # and of generated ones
        self._answered: set[int] = set()
        self._places: dict[int, int] = {}
        self._ids = array("q")
        self._penalties = array("f")
        self._shifts = array("f")
        for token, bias in self._sampling.logit_bias.items():
            self._shifts[self._place(token)] = bias

    def copy(self) -> "Penalties":
        """Returns penalties that can follow some guesses, while these stay as they are."""
        twin = Penalties(self._sampling)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def changes(self, visible: list[int], generated: list[int]) -> Changes | None:
        """Returns the changes to the next token's logits, or None if the request has no penalty or bias."""
        if not self._is_needed:
            return None
        sampling = self._sampling
        prompt_length = len(visible) - len(generated)
        if self._prompt_length != prompt_length:  # at first, and whenever the context has slid
            self._start(prompt_length)
        if sampling.repetition_penalty != 1:
            for token in visible[self._visible_added :]:
                self._penalties[self._place(token)] = sampling.repetition_penalty
        if self._counts_tokens:
            for token in generated[self._generated_added :]:
                presence_penalty = 0 if token in self._answered else sampling.presence_penalty
                self._shifts[self._place(token)] -= sampling.frequency_penalty + presence_penalty
                self._answered.add(token)
        self._visible_added = len(visible)
        self._generated_added = len(generated)
        return Changes(np.array(self._ids), np.array(self._penalties), np.array(self._shifts))

    def _place(self, token: int) -> int:
        """Returns the token's index in the arrays. A new token gets an entry that changes nothing."""
        if token not in self._places:
            self._places[token] = len(self._ids)
            self._ids.append(token)
            self._penalties.append(1)
            self._shifts.append(0)
        return self._places[token]
