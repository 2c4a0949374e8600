"""The one request type that every route translates to, and what comes back."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.errors import InvalidRequest

Message = dict[str, Any]  # a role, and content that is a string
Options = dict[str, Any]  # some fields of Sampling
FinishReason = Literal["stop", "length"]

MAX_CHOICES = 128

_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, MAX_CHOICES),
}


@dataclass(frozen=True)
class Sampling:
    """The defaults here hold where neither the model's settings, the route nor the generation config has one."""

    max_tokens: int = 512
    temperature: float = 0.7  # 0 is greedy
    top_p: float = 0.95
    top_k: int = 50  # 0 and -1 turn it off
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    stop: tuple[str, ...] = ()
    n: int = 1
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            if not lowest <= getattr(self, name) <= highest:
                allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
                raise InvalidRequest(f"{name} must be {allowed}.", name)


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    model: str | None = None
    options: Options = field(default_factory=dict)  # what the client asked for
    route: str | None = None  # a model may claim the requests of a route that name no model
    route_defaults: Options = field(default_factory=dict)


@dataclass(slots=True)
class Delta:
    """One generated token of one choice. Its text is empty while a character or a stop string is incomplete."""

    choice: int
    text: str
    finish_reason: FinishReason | None = None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass
class Answer:
    text: str
    finish_reason: FinishReason
