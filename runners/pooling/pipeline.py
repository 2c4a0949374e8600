"""Turns the rows that a runner gives for one text into its vector. It sees no other text, so no batch changes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kobento.runners.weights.floats import Array

Step = Callable[[Array], Array]

USUAL_PROMPTS = ("query", "document")  # Every model has prompts of these names, which may be empty.


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: Array) -> Array:
    return np.exp(x - np.logaddexp.reduce(x))


def identity(x: Array) -> Array:
    return x


def normalised(x: Array) -> Array:
    return x / max(math.sqrt(np.square(x).sum()), 1e-12)


# By the names of torch's classes.
ACTIVATIONS: dict[str, Step] = {
    "Identity": identity,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + np.array(list(map(math.erf, x / math.sqrt(2))), np.float32)) / 2,
}


def _weighted_mean(rows: Array, first: int) -> Array:
    """Returns the mean in which each row weighs as much as its position, counted from 1."""
    return np.average(rows, axis=0, weights=first + 1 + np.arange(len(rows), dtype=np.float32))


# Each takes the rows, and the position of the first.
POOLING_MODES: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(axis=0),
    "mean": lambda rows, _: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / math.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


def logit_score(yes: int, no: int | None) -> Step:
    """Returns the step that scores a text by the logit of its "true" token, less that of any "false" one."""
    return lambda logits: logits[[yes]] - (0 if no is None else logits[no])  # a vector of one value


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array | float
    activation: Step
    residual: Step | None = None

    def __call__(self, x: Array) -> Array:
        """Applies the layer. It avoids BLAS, whose threads would spin on the runner's cores."""
        output = self.activation(np.einsum("oi,i->o", self.weight, x) + self.bias)
        return output + self.residual(x) if self.residual else output


@dataclass(frozen=True)
class Pipeline:
    """The settings that prepare a text for the transformer, and the steps that turn its rows into a result."""

    modules: tuple[str, ...] = ()  # their names, in order
    pooling: tuple[str, ...] = ("lasttoken",)  # the modes, whose results lie side by side
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()
    score: Step = sigmoid  # of a reranker
    probabilities: Step = softmax  # of a classifier
    labels: tuple[str, ...] = ()

    longest: int | None = None  # the most tokens in a text; None leaves it to the tokenizer
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    chat: str | None = None  # if texts go through the chat template, their format: flat, structured or auto
    keeps_chat_ending: bool = True  # when a text is cut
    chat_options: dict[str, Any] = field(default_factory=dict)

    def vector(self, rows: Array, skipped: int = 0) -> Array:
        """Returns a text's vector: its rows after the first `skipped`, pooled and taken through the steps.

        If all the rows are skipped, it pools zeros, as sentence-transformers does.
        """
        kept = rows[skipped:] if skipped < len(rows) else np.zeros_like(rows[:1])
        vector = np.concatenate([POOLING_MODES[mode](kept, skipped) for mode in self.pooling])
        for step in self.steps:
            vector = step(vector)
        return vector

    def shortened(self, vector: Array, size: int) -> Array:
        """Returns a vector's first `size` values, normalised again if the pipeline normalises."""
        return normalised(vector[:size]) if normalised in self.steps else vector[:size]
