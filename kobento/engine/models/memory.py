"""One budget covers the weights and the KV caches of all models. It is the memory that the runtime leaves."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kobento.errors import ModelError
from kobento.runners.base import KVDemand

MEGABYTE = 1 << 20
LARGEST_KV_CACHE = 4096 * MEGABYTE  # unless the user asks for more
SMALLEST_KV_CACHE = 64 * MEGABYTE  # the limit on weights leaves this much
_UNLIMITED = 1 << 62


class Size(NamedTuple):
    weights: int  # bytes
    working: int = 0  # bytes beside the weights, as in a KV cache that is full


# What a model needs in memory. Models that share a part, such as a base, have the same key for it.
Sizes = dict[Hashable, Size]


def weight_bytes(sizes: Sizes) -> int:
    return sum(size.weights for size in sizes.values())


def total_bytes(sizes: Sizes) -> int:
    return sum(size.weights + size.working for size in sizes.values())


@dataclass(frozen=True)
class MemoryBudget:
    total: int = _UNLIMITED  # bytes
    weights: int = _UNLIMITED  # the most of those that weights may take
    kv_cache: int | None = None  # for each model, if the user has said

    def check(self, sizes: Sizes, why: str = "") -> None:
        """Raises ModelError if these weights exceed the budget. `why` is added to its message."""
        if weight_bytes(sizes) > self.weights:
            raise ModelError(
                f"Its weights need {weight_bytes(sizes) / MEGABYTE:,.0f} MB of a memory budget of "
                f"{self.weights / MEGABYTE:,.0f} MB (KOBENTO_MEMORY_MB){why}."
            )

    def holds(self, sizes: Sizes) -> bool:
        return weight_bytes(sizes) <= self.weights and total_bytes(sizes) <= self.total

    def kv_share(self, demand: KVDemand, own: Sizes, others: Sizes) -> int:
        """Returns the bytes for the KV cache of a model that needs `own` beside the loaded `others`.

        It gets a third of what is free, so that later models find room too. If that doesn't hold one whole context, it
        may take up to a third of the budget, and others may have to leave.
        """
        free = self.total - total_bytes(others | own)
        if_alone = max(self.total - total_bytes(own), SMALLEST_KV_CACHE)
        for_one_context = min(demand.one_context, max(self.total // 3, SMALLEST_KV_CACHE), if_alone)
        return min(max(free // 3, for_one_context), demand.most, LARGEST_KV_CACHE)
