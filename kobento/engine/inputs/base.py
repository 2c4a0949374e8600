"""What the input processors of all kinds of model have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest
from kobento.engine.inputs.vocabulary import Vocabulary
from kobento.engine.jobs import AnyJob
from kobento.engine.requests import AnyRequest
from kobento.engine.specs import ModelSpec
from kobento.runners.base import AttachedAdapter
from kobento.runners.loading.plan import LoadPlan


@dataclass(frozen=True, kw_only=True)
class ProcessorSetup:
    """All that a processor must know of its loaded model."""

    plan: LoadPlan
    spec: ModelSpec
    vocabulary: Vocabulary
    vocab_size: int  # the tokens that both the tokenizer and the embedding have
    context: int  # within the model's own, its settings' and the KV cache's
    bidirectional: bool = False  # as in the runner's StepLimits
    adapter: AttachedAdapter | None = None  # that its jobs are computed with
    adapter_folder: Path | None = None


class BaseProcessor(ABC):
    """It has a model's tokenizer and its limits. Any thread may use it."""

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
        """Raises WrongKind for what its model can't do."""

    @abstractmethod
    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def detokenize(self, ids: list[int]) -> str:
        limits.check("tokens", len(ids), max(limits.MAX_TOKENS, self.context))
        self._check_ids("tokens", ids)
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _check_ids(self, field: str, ids: list[int], advice: str = "") -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            message = f"{field} has a token id outside the model's 0 to {self.vocab_size - 1}."
            if self.vocab_size <= max(ids) < self._vocabulary.size:
                message += f" The model has no embedding for {self.tokenizer.convert_ids_to_tokens(max(ids))!r}."
            raise InvalidRequest(message + advice, field)

    def check_characters(self, field: str, count: int) -> None:
        if count > (limit := limits.prompt_characters(self.context)):
            raise ContextExceeded(
                f"This model's maximum context length is {self.context} tokens, and {field} has {count:,} characters, "
                f"past the limit of {limit:,}.",
                field,
            )
