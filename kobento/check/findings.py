"""The results of a checkup."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]  # a problem: the files are broken, or contradict each other
    message: str


@dataclass(frozen=True)
class Loss:
    """The mean cross-entropy of a token, in nats. Every token counts the same, as in Trainer's `loss`."""

    all_tokens: float | None
    answers_only: float | None
    tokens: int
    answer_tokens: int
    examples_cut: int  # to the context


@dataclass(frozen=True)
class Quantising:
    """The quantised model beside the same in float32, and beside what `auto` would serve."""

    tokens: int
    kl_divergence: float  # the mean for a token, in nats
    top_token_agreement: float
    weights_mb: float
    unquantised_weights_mb: float
    tokens_per_second: float | None
    unquantised_tokens_per_second: float | None  # None if both can't be in memory at once


@dataclass
class Checkup:
    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    answers: list[dict[str, str]] = field(default_factory=list)  # of an adapter and its base
    losses: dict[str, Loss] = field(default_factory=dict)  # by model
    quantising: Quantising | None = None

    @property
    def ok(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)
