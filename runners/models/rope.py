"""RoPE's frequencies, for each way of scaling them. They are float32, since an angle multiplies any rounding."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import Rope
from kobento.runners.models.reader import Reader

Floats = NDArray[np.float32]


def rope_settings(reader: Reader, theta: float = 1e4) -> dict[str, Any]:
    """transformers 5 writes them as `rope_parameters`. Earlier versions had `rope_scaling`, and keys beside it."""
    settings = {"rope_theta": reader.get("rope_theta", theta)}
    if fraction := reader.get("partial_rotary_factor"):
        settings["partial_rotary_factor"] = fraction
    newer = reader.get("rope_parameters", {})
    settings |= reader.get("rope_scaling") or newer
    if original := reader.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    return settings


def read_rope(settings: dict[str, Any], head_size: int, context: int, partial: bool = False) -> Rope:
    """`partial` says whether the family can leave a part of each head unturned."""
    given = {key: value for key, value in settings.items() if value is not None}
    older_name = given.pop("type", "default")
    kind = given.pop("rope_type", older_name)
    theta = given.pop("rope_theta")
    fraction = given.pop("partial_rotary_factor", 1)
    original = given.pop("original_max_position_embeddings", context)
    factor = given.pop("factor", context / original if kind in ("yarn", "longrope") else 1)
    size = int(head_size * fraction) if partial else head_size
    if (
        size % 2
        or not 0 <= size <= head_size
        or (fraction != 1 and not partial and kind not in ("default", "proportional"))
    ):
        raise UnsuitableRunner(f"its RoPE turns {fraction:g} of {head_size} values")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (np.float64(np.float32(theta)) ** exponents).astype(np.float32)  # in positions for each radian

    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context
        rope = Rope(_listed(1 / periods))
    elif kind == "linear":
        rope = Rope(_listed(1 / periods / factor))
    elif kind == "proportional":  # pairs as in a whole head, of which only the first turn
        rope = Rope(_listed(1 / periods / factor * (np.arange(size // 2) < fraction * size // 2)))
    elif kind == "llama3":
        turns = original / (2 * math.pi / (1 / periods))
        rope = Rope(_blended(periods, factor, turns, given.pop("low_freq_factor"), given.pop("high_freq_factor")))
    elif kind == "yarn":
        rope = _yarn(periods, theta, factor, original, given)
    elif kind == "longrope":
        short, long = (1 / (np.float32(given.pop(key)) * periods) for key in ("short_factor", "long_factor"))
        scale = given.pop("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
        rope = Rope(_listed(short), scale, original, _listed(long))
    else:
        raise UnsuitableRunner(f"the fused decoder lacks the RoPE type {kind!r}")
    if given:
        raise UnsuitableRunner(f"the fused decoder lacks the RoPE setting {min(given)}")
    return rope


def _yarn(periods: Floats, theta: float, factor: float, original: int, given: dict[str, Any]) -> Rope:
    def pair_that_turns(times: float) -> float:
        """Within the original context."""
        return len(periods) * math.log(original / (2 * math.pi * times)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = pair_that_turns(given.pop("beta_fast", 0) or 32)
    slow = pair_that_turns(given.pop("beta_slow", 0) or 1)
    if given.pop("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(periods) - 1)
    weights = given.pop("mscale", 0), given.pop("mscale_all_dim", 0)
    scale = given.pop(
        "attention_factor", magnitude(weights[0]) / magnitude(weights[1]) if all(weights) else magnitude(1)
    )
    pairs = np.arange(len(periods), dtype=np.float32)
    return Rope(_blended(periods, factor, pairs, slow + 0.001 * (slow == fast), fast), scale)


def _blended(periods: Floats, factor: float, measure: Floats, slowed_at: float, kept_at: float) -> tuple[float, ...]:
    """A pair is slowed by `factor` where its measure is `slowed_at`, unchanged at `kept_at`, and blended between."""
    kept = np.clip((measure - slowed_at) / (kept_at - slowed_at), 0, 1)
    return _listed((1 - kept) / (factor * periods) + kept / periods)


def _listed(frequencies: Any) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())
