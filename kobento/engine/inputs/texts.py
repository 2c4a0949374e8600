"""A PoolingRequest becomes a Job. Everything that can be wrong with it is found here."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest, WrongKind
from kobento.engine.inputs.base import BaseProcessor, ProcessorSetup
from kobento.engine.inputs.framing import ChatTurns, Cuts, Framed, Prompt, SpecialTokens, chat_turns, cut_within
from kobento.engine.jobs import Job
from kobento.engine.pooling import Text
from kobento.engine.requests import AnyRequest, PoolingRequest, Usage
from kobento.engine.scheduling.sequences import Sequence
from kobento.engine.specs import DEFAULT_PROMPT
from kobento.errors import ModelError
from kobento.runners.pooling.kinds import can_do
from kobento.runners.pooling.pipeline import USUAL_PROMPTS, Pipeline, logit_score
from kobento.runners.weights.floats import Array

logger = logging.getLogger(__name__)

_OTHER_IDS = " If they are another tokenizer's, send text. LangChain does so with check_embedding_ctx_length=False."
_TOO_LONG = (
    " Shorten it, or have it cut: set truncate to true in the request or in the model's settings, "
    "or serve with --truncate."
)


class TextProcessor(BaseProcessor):
    """Prepares the requests of an embedding model, a reranker or a classifier."""

    def __init__(self, setup: ProcessorSetup, pipeline: Pipeline) -> None:
        super().__init__(setup)
        plan = setup.plan
        checkpoint = plan.checkpoint
        self._bidirectional = setup.bidirectional
        kind, self._output = checkpoint.purpose
        if self._output == "logits" and not pipeline.modules:
            pipeline = _scored_by_yes_and_no(pipeline, self.tokenizer)
        self._pipeline = pipeline
        self._truncate = setup.spec.truncate
        stated_prompts = pipeline.prompts | setup.spec.prompts
        self._prompts = dict.fromkeys(USUAL_PROMPTS, "") | stated_prompts
        self._default_prompt = DEFAULT_PROMPT if DEFAULT_PROMPT in setup.spec.prompts else pipeline.default_prompt
        # A model with a prompt for queries alone means its documents to be bare, and a template may hold its prompts.
        self._warns_of_no_prompts = not (setup.spec.prompts or any(stated_prompts.values()) or pipeline.chat)
        self._padding = checkpoint.settings.get("pad_token_id")
        self._plain = SpecialTokens(self.tokenizer, pipeline)
        self._turns = self._chat_turns()
        width = {"hidden": plan.width, "logits": plan.vocab_size, "labels": len(pipeline.labels)}
        try:
            self.dimensions = len(pipeline.vector(np.zeros((1, width[self._output]), np.float32)))
        except (ValueError, IndexError) as error:
            raise ModelError("The shapes of its sentence-transformers modules don't fit each other.") from error
        if kind == "reranking" and self.dimensions != 1:
            raise ModelError(f"It is saved as a cross-encoder, but gives {self.dimensions} scores for a pair.")

    def _chat_turns(self) -> ChatTurns | None:
        """Returns the chat template's framing, if sentence-transformers would use the template for this model."""
        texts_per_input = 2 if self._kind == "reranking" else 1
        if self._pipeline.chat:
            return chat_turns(self.tokenizer, self._pipeline, texts_per_input)
        if not self._pipeline.modules and self.tokenizer.chat_template and self._kind != "classification":
            with contextlib.suppress(ModelError):  # the tokenizer may only have kept the template of a chat model
                return chat_turns(self.tokenizer, self._pipeline, texts_per_input)
        return None

    def _framing_for(self, request: PoolingRequest) -> ChatTurns | SpecialTokens:
        """Returns the request's framing. Classifying follows transformers' pipeline, unless a template is needed."""
        if request.kind == "classification" and not self._pipeline.chat:
            return self._plain
        return self._turns or self._plain

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def prepare(self, request: AnyRequest) -> Job[Text]:
        if not (isinstance(request, PoolingRequest) and can_do(self._kind, request.kind)):
            raise WrongKind(self._name, self._kind, request.kind)
        dimensions = self.dimensions if request.dimensions is None else request.dimensions
        if not 1 <= dimensions <= self.dimensions:
            raise InvalidRequest(f"dimensions must be from 1 to the model's {self.dimensions}.", "dimensions")
        task = request.prompt_name if request.prompt_name in USUAL_PROMPTS else None
        prompt = Prompt(self._prompt(request.prompt_name), task if request.kind == "embedding" else None)
        skipped = 0  # the rows at the start that pooling leaves out
        if prompt.text and not self._pipeline.pools_prompt and not self._turns:
            skipped = self._length_of(prompt.text)
        labels = self._pipeline.labels if request.kind == "classification" else ()
        job: Job[Text] = Job(Usage(0))
        for index, (ids, types, _) in enumerate(self._framed(request, prompt)):
            job.usage.prompt_tokens += len(ids)
            limits.check(request.field, job.usage.prompt_tokens, limits.ALL_TEXT_TOKENS, "tokens or more in all")
            if ids:
                pool = self._pooling(request, skipped)
            else:  # a text without tokens is computed as one token, and pooled as none
                pool = self._pooling(request, skipped=1 if self._output == "hidden" else 0)
            sequence = self._sequence(ids or [0], types, job, skipped, request.cache_salt)
            job.unfinished.append(Text(job, index, sequence, pool, labels))
        return job

    def _prompt(self, name: str | None) -> str:
        """Returns the text of the prompt with this name, or of the model's default prompt."""
        if name not in (None, *self._prompts):
            raise InvalidRequest(f"prompt_name must be one of: {', '.join(self._prompts)}.", "prompt_name")
        if name is None:
            return self._prompts[self._default_prompt] if self._default_prompt else ""
        if self._warns_of_no_prompts:
            self._warns_of_no_prompts = False
            message = "%s has no prompts, so prompt_name adds nothing. If it needs any, give `prompts` in its settings."
            logger.warning(message, self._name)
        return self._prompts[name]

    def _length_of(self, prompt: str) -> int:
        """Returns the number of the prompt's tokens, with the special tokens before it."""
        ids = self.tokenize(prompt)
        if ids and ids[-1] in self.tokenizer.all_special_ids:
            return len(ids) - 1
        return len(ids)

    def _framed(self, request: PoolingRequest, prompt: Prompt) -> Iterator[Framed]:
        """Yields each input as the model takes it. Raises if one is too long, and may not be truncated."""
        framing = self._framing_for(request)
        cuts = Cuts(
            total=min(self.context, request.max_tokens or self.context),
            second=request.max_second_tokens,
            from_left=(request.truncation_side or self.tokenizer.truncation_side) == "left",
        )
        truncate = self._truncate if request.truncate is None else request.truncate
        texts = []
        for index, given in enumerate(request.inputs, request.first_index):
            name = f"{request.field}[{index}]"
            if not isinstance(given, list):
                texts.append((given,) if isinstance(given, str) else given)
                if not truncate and not cuts.second:
                    self.check_characters(name, sum(map(len, texts[-1])), _TOO_LONG)
            elif request.prompt_name and prompt.text:
                message = f"prompt_name is for texts, and {name} is token ids. Send its text, or leave prompt_name out."
                raise InvalidRequest(message, "prompt_name")
        framed = framing.frame(texts, prompt, cuts)
        for index, text_or_ids in enumerate(request.inputs, request.first_index):
            name = f"{request.field}[{index}]"
            item = self._framed_ids(name, text_or_ids, framing, cuts) if isinstance(text_or_ids, list) else next(framed)
            self._check_ids(name, item.ids)
            if item.length > cuts.total and not truncate:
                counted = " with the query" if request.kind == "reranking" else ""
                raise ContextExceeded(
                    f"{name} has {item.length:,} tokens{counted}, past this model's limit of {cuts.total:,}."
                    + _TOO_LONG,
                    name,
                )
            yield item

    def _framed_ids(self, name: str, ids: list[int], framing: ChatTurns | SpecialTokens, cuts: Cuts) -> Framed:
        """Checks an input that came as token ids, and cuts it to the limit.

        Another tokenizer's ids would give a vector that means nothing. They are refused, as they lack this model's
        framing tokens.
        """
        self._check_ids(name, ids, _OTHER_IDS)
        opening = framing.opening
        closing = framing.closing
        end = len(ids) - len(closing)
        if end < len(opening) or ids[: len(opening)] != opening or ids[end:] != closing:
            sides = [f"{side} with {tokens}" for side, tokens in (("begin", opening), ("end", closing)) if tokens]
            raise InvalidRequest(f"This model's token ids {' and '.join(sides)}, and {name} doesn't.{_OTHER_IDS}", name)
        return Framed(cut_within(ids, len(opening), len(closing), cuts), [], len(ids))

    def _sequence(
        self, ids: list[int], types: list[int], job: Job[Text], skipped: int, cache_salt: str | None
    ) -> Sequence:
        """Returns the sequence for one input.

        It asks for one row if that is all that its pooling reads, and it is the row that the runner can give alone.
        Otherwise it asks for them all.
        """
        if self._output == "labels" and not self._bidirectional:  # a decoder scores its last token that is not padding
            while len(ids) > 1 and ids[-1] == self._padding:
                ids.pop()
        one_row_pooling = ("cls",) if self._bidirectional else ("lasttoken",)
        needs_one_row = self._output == "labels" or (not skipped and self._pipeline.pooling == one_row_pooling)
        first_logit = len(ids) - 1 if needs_one_row else 0
        return Sequence(tokens=ids, group=job.group, first_logit=first_logit, types=types, cache_salt=cache_salt)

    def _pooling(self, request: PoolingRequest, skipped: int) -> Callable[[Array], Array]:
        """Returns the function that turns an input's rows into the vector that the request asks for."""
        pipeline = self._pipeline
        kind = request.kind
        dimensions = request.dimensions

        def pool(rows: Array) -> Array:
            vector = pipeline.vector(rows, skipped)
            if kind == "embedding":
                return pipeline.shortened(vector, dimensions) if dimensions and dimensions < len(vector) else vector
            if kind == "reranking":
                return pipeline.score(vector)
            return pipeline.probabilities(vector)

        return pool


def _scored_by_yes_and_no(pipeline: Pipeline, tokenizer: Any) -> Pipeline:
    """Returns the pipeline that a CrossEncoder gives to a language model with no modules.json."""
    yes, no = map(tokenizer.backend_tokenizer.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise ModelError("Its chat template is a reranker's, but it lacks the tokens `yes` and `no` to score with.")
    return replace(pipeline, steps=(logit_score(yes, no),), chat="auto")
