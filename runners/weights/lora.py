"""This module reads the files that peft saves for a LoRA, without torch.

What can't be accounted for raises UnsuitableRunner.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kobento.runners.base import UnsuitableRunner
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.names import adapter_name, is_for_tower
from kobento.runners.weights.source import FLOATS, WeightSource

MAX_RANK = 512

# Settings that are read here, or whose whole effect shows in the saved tensors. Any other must be off.
_UNDERSTOOD = re.compile(
    r"r|lora_alpha|rank_pattern|alpha_pattern|use_rslora|use_dora|trainable_token_indices|modules_to_save"
    r"|target_modules|exclude_modules|layers_to_transform|layers_pattern|bias|lora_bias|ensure_weight_tying"
    r"|peft_type|init_lora_weights|eva_config|fan_in_fan_out|lora_dropout|inference_mode|task_type|auto_mapping"
    r"|peft_version|base_model_name_or_path|revision|megatron_core|qalora_group_size|runtime_config"
)
# The other initialisations, such as PiSSA, change the base too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LowRank:
    """This is a change of `up @ down` to a matrix, after which DoRA rescales each output."""

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank], with alpha's scaling in it
    magnitudes: Array | None  # [outputs]: the lengths of the changed matrix's rows
    bias: Array | None  # [outputs]

    def row_scales(self, read_weight: Callable[[], Array]) -> Array | None:
        """Returns the factors that give the rows of `weight + up @ down` their magnitudes, or None without DoRA.

        That sum is never made.
        """
        if self.magnitudes is None:
            return None
        weight = widened(read_weight())
        # For a row w of the weight and its row u of `up`, |w + u @ down|^2 = w . w + cross . u.
        cross = 2 * weight @ self.down.T + self.up @ (self.down @ self.down.T)
        return self.magnitudes / np.sqrt(np.einsum("ij,ij->i", weight, weight) + np.einsum("ij,ij->i", cross, self.up))


class PeftFiles:
    """This holds an adapter's settings and tensors, and records which tensors have been taken.

    Modules go by their names in a text-only model.
    """

    def __init__(self, folder: Path, with_tower: bool) -> None:
        """Without `with_tower`, what the adapter has for a tower is left out."""
        self._settings: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
        if (kind := self._settings.get("peft_type")) != "LORA":
            raise UnsuitableRunner(f"it is of the type {kind}, and no LoRA")
        if (method := self._settings.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
            raise UnsuitableRunner(f"its {method} initialisation changes the base's weights")
        if others := [key for key, value in self._settings.items() if value and not _UNDERSTOOD.fullmatch(key)]:
            raise UnsuitableRunner(f"it sets {others[0]}")
        self._tensors = WeightSource.of_folder(folder).tensors
        self._keys: dict[str, str] = {}  # the stored keys, by their names in a text-only model
        for key in self._tensors:
            if name := adapter_name(key, with_tower):
                self._keys[_renamed(name)] = key
        self.unread = set(self._keys)

    def take(self, module: str, *endings: str, shape: tuple[int | None, ...]) -> Array | None:
        """Returns the module's tensor with the first of these endings that there is, as it is stored, or None.

        In `shape`, None fits any size.
        """
        name = self._find(module, endings)
        if name is None:
            return None
        self.unread.discard(name)
        tensor = self._tensors[self._keys[name]]
        if tensor.dtype not in FLOATS or not _fits(tensor.shape, shape):
            raise UnsuitableRunner(f"its {name} doesn't fit the base")
        return tensor.read()

    def floats(self, module: str, *endings: str, shape: tuple[int | None, ...]) -> Array | None:
        """Returns what `take` does, as float32. Raises UnsuitableRunner unless all its values are finite."""
        stored = self.take(module, *endings, shape=shape)
        return None if stored is None else finite(widened(stored), module)

    def low_rank(self, module: str, outputs: int, inputs: int) -> LowRank | None:
        """Returns the adapter's change to a module, or None. For an embedding, the inputs are the tokens."""
        endings = ("lora_A.weight", "lora_embedding_A")
        name = self._find(module, endings)
        if name is None:
            if self._is_target(module):
                raise UnsuitableRunner(f"it has no weights for its target {module}")
            return None
        trained_as = self._keys[name].removeprefix("base_model.model.").rpartition(".lora_")[0]
        rank = self._for_module("rank_pattern", trained_as, self._settings.get("r", 8))
        alpha = self._for_module("alpha_pattern", trained_as, self._settings.get("lora_alpha", 8))
        if rank > MAX_RANK:
            raise UnsuitableRunner(f"its rank is above {MAX_RANK}")
        scaling = np.float32(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))
        down = self.floats(module, *endings, shape=(rank, inputs))
        up = self.floats(module, "lora_B.weight", "lora_embedding_B", shape=(outputs, rank))
        magnitudes = self.floats(module, "lora_magnitude_vector", "lora_magnitude_vector.weight", shape=(outputs,))
        bias = self.floats(module, "lora_B.bias", shape=(outputs,))
        if down is None or up is None or bool(self._settings.get("use_dora")) != (magnitudes is not None):
            raise UnsuitableRunner(f"its weights for {module} are incomplete")
        return LowRank(down, up * scaling, magnitudes, None if bias is None else bias * scaling)

    def trained_tokens(self, module: str, width: int) -> tuple[list[int], Array] | None:
        """Returns the ids that `trainable_token_indices` names and the rows that replace theirs, or None."""
        ids = self._settings.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            last_part = module.split(".")[-1]
            ids = next((listed for name, listed in ids.items() if name.split(".")[-1] == last_part), ids)
        if isinstance(ids, dict):  # the module is not listed: a tied head follows the embedding
            ids = next(iter(ids.values()))
        rows = self.floats(module, "token_adapter.trainable_tokens_delta", shape=(len(ids), width))
        return None if rows is None else (ids, rows)

    def has_own_copy(self, module: str) -> bool:
        """Whether the adapter has a whole copy of the module, which is then no longer tied to another."""
        return any(module.endswith(_renamed(name)) for name in self._settings.get("modules_to_save") or ())

    def _find(self, module: str, endings: tuple[str, ...]) -> str | None:
        """Returns the name of the module's tensor with the first of these endings that there is, or None."""
        for ending in endings:
            name = f"{module}.{ending}"
            if name in self._keys:
                return name
        return None

    def _for_module(self, setting: str, module: str, default: Any) -> Any:
        """Returns the value of the first of a setting's patterns that matches the module, or else the default."""
        listed = self._settings.get(setting) or {}
        for pattern, value in listed.items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return default

    def _is_target(self, module: str) -> bool:
        """Whether a plain list of `target_modules` names the module.

        A target without weights shows that the adapter was trained on a shallower model.
        """
        targets = self._settings.get("target_modules")
        narrowed = self._settings.get("exclude_modules") or self._settings.get("layers_to_transform") not in (None, [])
        if narrowed or not isinstance(targets, list) or self.has_own_copy(module):
            return False
        if is_for_tower(module):  # the class that was trained may have had none
            return False
        return any(f".{module}".endswith(f".{target}") for target in targets)


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, expected, strict=True))


def _renamed(name: str) -> str:
    """Returns the name with `lm_head` for `embed_out`, as earlier releases of transformers called GPT-NeoX's head."""
    return re.sub(r"^embed_out\b", "lm_head", name)


def finite(values: Array, module: str) -> Array:
    """Returns the values, or raises UnsuitableRunner if any is infinite or NaN."""
    if not np.isfinite(values).all():
        raise UnsuitableRunner(f"its weights for {module} aren't finite")
    return values
