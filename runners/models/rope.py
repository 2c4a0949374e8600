"""This module computes RoPE's frequencies, for each way of scaling them.

They are float32, since an angle multiplies any rounding.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import Rope
from kobento.runners.models.reader import Reader

Floats = NDArray[np.float32]


def rope_settings(reader: Reader, theta: float = 1e4) -> dict[str, Any]:
    """Returns RoPE's settings as one dict, wherever config.json has them.

    transformers 5 writes them as `rope_parameters`. Earlier versions had `rope_scaling`, and keys beside it.
    """
    settings = {"rope_theta": reader.get("rope_theta", theta)}
    if fraction := reader.get("partial_rotary_factor"):
        settings["partial_rotary_factor"] = fraction
    newer = reader.get("rope_parameters", {})
    settings |= reader.get("rope_scaling") or newer
    if original := reader.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    return settings


def text_rope_settings(reader: Reader, theta: float = 1e4) -> dict[str, Any]:
    """Returns what a multimodal RoPE's settings mean for text, in which a token's three positions are the same."""
    return {key: value for key, value in rope_settings(reader, theta).items() if not key.startswith("mrope_")}


def multimodal_axes(reader: Reader, pairs: int) -> tuple[int, ...]:
    """Returns the axis of each pair in Qwen3.5's RoPE, which deals them out in turn until each has its section."""
    sections = rope_settings(reader).get("mrope_section", (11, 11, 10))
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


def read_rope(settings: dict[str, Any], head_size: int, context: int, partial: bool = False) -> Rope:
    """Returns the RoPE that these settings describe, or raises UnsuitableRunner if any is unknown.

    `partial` says whether the family can leave a part of each head unrotated.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    # Each setting is taken out of `given` as it is read, so that any unknown ones are left at the end.
    older_name = given.pop("type", "default")
    kind = given.pop("rope_type", older_name)
    theta = given.pop("rope_theta")
    fraction = given.pop("partial_rotary_factor", 1)
    original = given.pop("original_max_position_embeddings", context)
    factor = given.pop("factor", context / original if kind in ("yarn", "longrope") else 1)
    size = int(head_size * fraction) if partial else head_size
    is_fraction_unsupported = fraction != 1 and not partial and kind not in ("default", "proportional")
    if size % 2 or not 0 <= size <= head_size or is_fraction_unsupported:
        raise UnsuitableRunner(f"its RoPE turns {fraction:g} of {head_size} values")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (np.float64(np.float32(theta)) ** exponents).astype(np.float32)  # in positions for each radian

    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context
        rope = Rope(_listed(1 / periods))
    elif kind == "linear":
        rope = Rope(_listed(1 / periods / factor))
    elif kind == "proportional":  # pairs as in a whole head, of which only the first few rotate
        is_rotated = np.arange(size // 2) < fraction * size // 2
        rope = Rope(_listed(1 / periods / factor * is_rotated))
    elif kind == "llama3":
        turns = original / (2 * math.pi / (1 / periods))  # of each pair, within the original context
        slowed_at = given.pop("low_freq_factor")
        kept_at = given.pop("high_freq_factor")
        rope = Rope(_blended(periods, factor, turns, slowed_at, kept_at))
    elif kind == "yarn":
        rope = _yarn(periods, theta, factor, original, given)
    elif kind == "longrope":
        short = 1 / (np.float32(given.pop("short_factor")) * periods)
        long = 1 / (np.float32(given.pop("long_factor")) * periods)
        scale = given.pop("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
        rope = Rope(_listed(short), scale, boundary=original, long_frequencies=_listed(long))
    else:
        raise UnsuitableRunner(f"the fused decoder lacks the RoPE type {kind!r}")
    if given:
        raise UnsuitableRunner(f"the fused decoder lacks the RoPE setting {min(given)}")
    return rope


def _yarn(periods: Floats, theta: float, factor: float, original: int, given: dict[str, Any]) -> Rope:
    """Returns RoPE with YaRN's scaling, and takes the settings that it reads out of `given`."""

    def pair_that_turns(times: float) -> float:
        """Returns the fractional index of the pair that makes so many full turns within the original context."""
        return len(periods) * math.log(original / (2 * math.pi * times)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = pair_that_turns(given.pop("beta_fast", 0) or 32)
    slow = pair_that_turns(given.pop("beta_slow", 0) or 1)
    if given.pop("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * len(periods) - 1)
    if slow == fast:
        slow += 0.001  # the blend divides by their difference
    mscale = given.pop("mscale", 0)
    mscale_all_dim = given.pop("mscale_all_dim", 0)
    default_scale = magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
    scale = given.pop("attention_factor", default_scale)
    pairs = np.arange(len(periods), dtype=np.float32)
    return Rope(_blended(periods, factor, pairs, slowed_at=float(slow), kept_at=fast), scale)


def _blended(periods: Floats, factor: float, measure: Floats, slowed_at: float, kept_at: float) -> tuple[float, ...]:
    """Returns frequencies that are slowed by `factor` for some pairs, and kept for others.

    A pair is slowed where its measure is `slowed_at`, unchanged where that is `kept_at`, and blended in between.
    """
    kept = np.clip((measure - slowed_at) / (kept_at - slowed_at), 0, 1)
    return _listed((1 - kept) / (factor * periods) + kept / periods)


def _listed(frequencies: Any) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())
