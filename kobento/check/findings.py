"""These types hold the results of a checkup."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]  # a problem: the files are broken, or contradict each other
    message: str


@dataclass(frozen=True)
class Loss:
    """A loss is the mean cross-entropy of a token, in nats. Every token counts the same, as in Trainer's `loss`."""

    all_tokens: float | None
    answers_only: float | None
    tokens: int
    answer_tokens: int
    examples_cut: int  # those that were longer than the context


@dataclass(frozen=True)
class Quantising:
    """This compares the quantised model with the same in float32, and with what would be served without quantising."""

    tokens: int
    kl_divergence: float  # the mean for a token, in nats
    top_token_agreement: float
    precision: str
    unquantised_precision: str
    weights_mb: float
    unquantised_weights_mb: float
    tokens_per_second: float | None
    unquantised_tokens_per_second: float | None  # None if both can't be in memory at once


@dataclass
class Checkup:
    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    answers: list[dict[str, str]] = field(default_factory=list)  # an adapter's and its base's, side by side
    losses: dict[str, Loss] = field(default_factory=dict)  # by model
    quantising: Quantising | None = None

    @property
    def ok(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)
