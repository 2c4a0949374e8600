"""A Reader gives a family's function a checkpoint's settings and tensors, and records those that it has taken."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import Activation, Convolution, Linear, ModelConfig, Norm, Summary
from kobento.runners.pooling.kinds import Output, label_count
from kobento.runners.weights.floats import rounded
from kobento.runners.weights.source import HEAD_BIAS, Weight, WeightSource

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_COMPARED_ROWS = 4096  # at a time, so that neither of two large matrices need be read whole


class Reader:
    """This holds a checkpoint's settings and tensors. It raises UnsuitableRunner for what can't be read.

    `reader[key]` is a setting of config.json, or else the family's default.
    """

    def __init__(
        self, settings: dict[str, Any], weights: WeightSource, names: dict[str, str], dtype: str, output: Output
    ) -> None:
        """`names` maps the names of a text-only checkpoint to the stored ones. The weights will be used in `dtype`."""
        self.output = output
        self._settings = settings
        self._weights = weights
        self._names = names
        self._dtype = dtype
        self._defaults: dict[str, Any] = {}
        self._has_plain_head = False
        self.settings_read: set[str] = set()
        self.tensors_read: set[Weight] = set()
        self.unread_tensors = set(names)

    def defaults(self, **values: Any) -> None:
        """Sets the values of absent settings, which must be as the family's config class in transformers has them."""
        self._defaults |= values

    def override(self, **older_keys: str) -> None:
        """Gives each of these settings the value under its older name, if config.json has that name."""
        overrides = {key: self._settings[older] for key, older in older_keys.items() if older in self._settings}
        self._settings = self._settings | overrides

    def rename(self, stored: str, held: str) -> None:
        """Replaces a part of the tensors' names by what transformers makes of it when it loads them."""
        self._names = {name.replace(stored, held): key for name, key in self._names.items()}
        self.unread_tensors = {name.replace(stored, held) for name in self.unread_tensors}

    def __getitem__(self, key: str) -> Any:
        self.settings_read.add(key)
        if key not in self._settings and key not in self._defaults:
            raise UnsuitableRunner(f"its config.json has no {key}")
        return self._settings.get(key, self._defaults.get(key))

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a setting, or `default` if it is absent or null."""
        self.settings_read.add(key)
        value = self._settings.get(key, self._defaults.get(key))
        return default if value is None else value

    def require(self, key: str, *allowed: Any) -> None:
        """Raises UnsuitableRunner unless the setting has one of these values, for which Kobento has the maths."""
        if self.get(key) not in allowed:
            raise UnsuitableRunner(f"the fused decoder lacks {key}={self.get(key)!r:.80}")

    def ignore(self, *patterns: str, settings: Iterable[str] = ()) -> None:
        """Counts as read the tensors and settings that match these patterns. They must not affect the logits."""
        self.unread_tensors -= {name for name in self._names if any(re.search(pattern, name) for pattern in patterns)}
        self.settings_read.update(settings)

    def require_encoder(self) -> None:
        """Raises UnsuitableRunner if a model whose tokens see the later ones is asked for the next token's logits."""
        if self.output == "logits":
            raise UnsuitableRunner("the fused runner has a model that looks both ways only as an encoder")

    def activation(self, key: str) -> Activation:
        self.require(key, *_ACTIVATIONS)
        return _ACTIVATIONS[self[key]]

    def rounded(self, value: float) -> float:
        """Returns the value rounded to the weights' precision, as transformers keeps some constants."""
        return rounded(np.array([value], np.float32), self._dtype).item()

    def tensor(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """Returns a tensor as a Weight, and records it as read.

        Raises UnsuitableRunner if it is missing, or has another shape or a type that can't be read.
        """
        found = self._find(name)
        if min(shape, default=1) < 1:
            raise UnsuitableRunner(f"its {name} would be empty")
        if found is None:
            raise UnsuitableRunner(f"it has no tensor {name}")
        self.unread_tensors.discard(found)
        weight = Weight(self._names[found], shape, transposed and self._weights.transposes, parameter=name)
        if (problem := self._weights.mismatch(weight)) is not None:
            raise UnsuitableRunner(problem)
        self.tensors_read.add(weight)
        return weight

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> str | None:
        """Returns the form of this name that the checkpoint has, or None.

        A checkpoint that was saved from the model's body alone lacks the first part of every name.
        """
        if name in self._names:
            return name
        name_in_body = name.partition(".")[2]
        return name_in_body if name_in_body in self._names else None

    def scalar(self, name: str, shape: tuple[int, ...] = (1,)) -> float:
        """Returns the value of a tensor that has only one, rounded to the weights' precision."""
        stored = self._weights.tensors[self.tensor(name, *shape).name]
        return rounded(stored.read().reshape(1), self._dtype).item()

    def linear(
        self, name: str, outputs: int, inputs: int, bias: bool = False, scale: float = 1, transposed: bool = False
    ) -> Linear:
        weight = self.tensor(f"{name}.weight", outputs, inputs, transposed=transposed)
        return Linear(weight, self.tensor(f"{name}.bias", outputs) if bias else None, scale)

    def rms_norm(self, name: str, size: int, offset: float = 0) -> Norm:
        return Norm(size, self["rms_norm_eps"], self.tensor(f"{name}.weight", size), offset=offset)

    def convolution(self, name: str, channels: int, taps: int, bias: bool = False) -> Convolution:
        weight = self.tensor(f"{name}.weight", channels, 1, taps)
        return Convolution(weight, self.tensor(f"{name}.bias", channels) if bias else None)

    def layer_norm(self, name: str, size: int, epsilon: float, affine: bool = True, biased: bool = True) -> Norm:
        weight = self.tensor(f"{name}.weight", size) if affine else None
        bias = self.tensor(f"{name}.bias", size) if affine and biased else None
        return Norm(size, epsilon, weight, bias, centred=True)

    def embedding_and_head(self, embedding: str, width: int, head: str = "lm_head") -> tuple[Weight, Weight]:
        """Returns the embedding's table and the head's matrix.

        If they are tied, either may stand for both. Where both are stored and differ, transformers unties them.
        """
        names = [f"{embedding}.weight", f"{head}.weight"]
        tied = self["tie_word_embeddings"]
        self._has_plain_head = True
        if self.output != "logits":  # `with_own_head` will replace it
            self.ignore(f"^{head}\\.")
            table = self.tensor(names[0], self["vocab_size"], width)
            return table, table
        present = [name for name in names if not tied or self.has(name)]
        stored = [self.tensor(name, self["vocab_size"], width) for name in present or names]
        if tied and len(stored) > 1 and self._equal(*stored):
            duplicate = stored.pop()
            self.tensors_read.remove(duplicate)
        return replace(stored[0], parameter=names[0]), replace(stored[-1], parameter="lm_head.weight")

    def classifier(self, name: str, width: int, bias: bool) -> Linear:
        """Returns a projection with an output for each label, which is never quantised."""
        return replace(self.linear(name, label_count(self._settings), width, bias), sensitive=True)

    def with_own_head(self, config: ModelConfig) -> ModelConfig:
        """Returns the config with the head that this model needs.

        A decoder's family gives it a plain head for logits. This adds a JuliaGPT's bias, or puts on a head for labels
        or hidden states.
        """
        if not self._has_plain_head:
            return config
        if self.output == "logits":
            if "juliagpt" not in self._settings or HEAD_BIAS not in self._names:
                return config
            assert config.head.output
            biased = replace(config.head.output, bias=self.tensor(HEAD_BIAS, config.vocab_size))
            return replace(config, head=replace(config.head, output=biased))
        head = replace(config.head, output=None, soft_cap=None)
        if self.output == "labels":
            head = replace(head, output=self.classifier("score", config.embedding.table.shape[1], bias=False))
            if config.is_encoder:  # it is still scored by its last token
                head = replace(head, summary=Summary("last", padding=self["pad_token_id"]))
        return replace(config, head=head)

    def _equal(self, first: Weight, second: Weight) -> bool:
        """Whether two weights are stored as the same bytes."""
        first_rows = self._weights.stored(first)
        second_rows = self._weights.stored(second)
        for start in range(0, first.shape[0], _COMPARED_ROWS):
            run = slice(start, start + _COMPARED_ROWS)
            first_bytes = np.asarray(first_rows[run]).view(np.uint8)
            second_bytes = np.asarray(second_rows[run]).view(np.uint8)
            if not np.array_equal(first_bytes, second_bytes):
                return False
        return True
