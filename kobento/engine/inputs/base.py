"""Holds what the input processors of all kinds of model have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest
from kobento.engine.inputs.vocabulary import Vocabulary
from kobento.engine.jobs import AnyJob
from kobento.engine.requests import AnyRequest
from kobento.engine.specs import ModelSpec
from kobento.runners.adapter import Updates
from kobento.runners.base import AttachedAdapter
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.selection.towers import LazyTower


@dataclass(frozen=True, kw_only=True)
class ProcessorSetup:
    """This is all that a processor must know of its loaded model."""

    plan: LoadPlan
    spec: ModelSpec
    vocabulary: Vocabulary
    vocab_size: int  # the tokens that both the tokenizer and the embedding have
    context: int  # within the model's own, its settings' and the KV cache's
    bidirectional: bool = False  # as in the runner's StepLimits
    adapter: AttachedAdapter | None = None  # the one that its jobs are computed with
    adapter_folder: Path | None = None
    tower: LazyTower | None = None  # if it can see pictures
    blindness: str = ""  # otherwise, why it can't, as a clause
    tower_updates: Updates = field(default_factory=dict)  # of any adapter
    image_processor: dict[str, Any] = field(default_factory=dict)  # its settings


class BaseProcessor(ABC):
    """A processor turns requests into jobs, with a model's tokenizer and limits. Any thread may use it."""

    def __init__(self, setup: ProcessorSetup) -> None:
        self.tokenizer = setup.vocabulary.tokenizer
        self.adapter = setup.adapter
        self.context = setup.context
        self.vocab_size = setup.vocab_size
        self._name = setup.spec.name
        self._kind = setup.plan.checkpoint.purpose.kind
        self._vocabulary = setup.vocabulary

    @abstractmethod
    def prepare(self, request: AnyRequest) -> AnyJob:
        """Returns the job for a request. Raises WrongKind for what its model can't do."""

    @abstractmethod
    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def detokenize(self, ids: list[int]) -> str:
        limits.check("tokens", len(ids), max(limits.MAX_TOKENS, self.context))
        self._check_ids("tokens", ids)
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _check_ids(self, field: str, ids: list[int], advice: str = "") -> None:
        """Raises InvalidRequest if an id is outside the model's vocabulary. `advice` is added to the message."""
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            message = f"{field} has a token id outside the model's 0 to {self.vocab_size - 1}."
            if self.vocab_size <= max(ids) < self._vocabulary.size:
                message += f" The model has no embedding for {self.tokenizer.convert_ids_to_tokens(max(ids))!r}."
            raise InvalidRequest(message + advice, field)

    def check_characters(self, field: str, count: int, advice: str = "") -> None:
        """Raises ContextExceeded if a text of so many characters is too long to be worth tokenising."""
        limit = limits.prompt_characters(self.context)
        if count > limit:
            raise ContextExceeded(
                f"This model's maximum context length is {self.context} tokens, and {field} has {count:,} characters, "
                f"past the limit of {limit:,}.{advice}",
                field,
            )
