"""A PoolingRequest becomes a Job. Everything that can be wrong with it is found here."""

from collections.abc import Callable, Iterator

import numpy as np

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest, WrongKind
from kobento.engine.inputs.base import BaseProcessor, ProcessorSetup
from kobento.engine.inputs.framing import ChatTurns, Cuts, Framed, SpecialTokens
from kobento.engine.jobs import Job
from kobento.engine.pooling import Text
from kobento.engine.requests import AnyRequest, PoolingRequest, Usage
from kobento.engine.scheduling.sequences import Sequence
from kobento.errors import ModelError
from kobento.runners.pooling.kinds import can_do
from kobento.runners.pooling.pipeline import Pipeline
from kobento.runners.weights.floats import Array

_OTHER_IDS = " If they are another tokenizer's, send text. LangChain does so with check_embedding_ctx_length=False."


class TextProcessor(BaseProcessor):
    """Prepares the requests of an embedding model, a reranker or a classifier."""

    def __init__(self, setup: ProcessorSetup, pipeline: Pipeline) -> None:
        super().__init__(setup)
        plan = setup.plan
        checkpoint = plan.checkpoint
        self._bidirectional = setup.bidirectional
        self._pipeline = pipeline
        self._prompts = {"query": "", "document": ""} | pipeline.prompts
        kind, self._output = checkpoint.purpose
        self._padding = checkpoint.settings.get("pad_token_id")
        self._plain = SpecialTokens(self.tokenizer, pipeline)
        texts_per_input = 2 if kind == "reranking" else 1
        self._framing = ChatTurns(self.tokenizer, pipeline, texts_per_input) if pipeline.chat else self._plain
        width = {"hidden": plan.width, "logits": plan.vocab_size, "labels": len(pipeline.labels)}
        try:
            self.dimensions = len(pipeline.vector(np.zeros((1, width[self._output]), np.float32)))
        except (ValueError, IndexError) as error:
            raise ModelError("The shapes of its sentence-transformers modules don't fit each other.") from error
        if kind == "reranking" and self.dimensions != 1:
            raise ModelError(f"It is saved as a cross-encoder, but gives {self.dimensions} scores for a pair.")

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def prepare(self, request: AnyRequest) -> Job[Text]:
        if not (isinstance(request, PoolingRequest) and can_do(self._kind, request.kind)):
            raise WrongKind(self._name, self._kind, request.kind)
        dimensions = self.dimensions if request.dimensions is None else request.dimensions
        if not 1 <= dimensions <= self.dimensions:
            raise InvalidRequest(f"dimensions must be from 1 to the model's {self.dimensions}.", "dimensions")
        prompt = self._prompt(request.prompt_name)
        skipped = 0  # the rows at the start that pooling leaves out
        if prompt and not self._pipeline.pools_prompt and not self._pipeline.chat:
            skipped = self._length_of(prompt)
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
        return self._prompts.get(name or self._pipeline.default_prompt or "", "")

    def _length_of(self, prompt: str) -> int:
        """Returns the number of the prompt's tokens, with the special tokens before it."""
        ids = self.tokenize(prompt)
        if ids and ids[-1] in self.tokenizer.all_special_ids:
            return len(ids) - 1
        return len(ids)

    def _framed(self, request: PoolingRequest, prompt: str) -> Iterator[Framed]:
        """Yields each input as the model takes it. Raises if one is too long, and may not be truncated."""
        cuts = Cuts(min(self.context, request.max_tokens or self.context), request.max_second_tokens)
        texts = [
            (given,) if isinstance(given, str) else given for given in request.inputs if not isinstance(given, list)
        ]
        if not request.truncate and not cuts.second:
            for index, given in enumerate(texts, request.first_index):
                self.check_characters(f"{request.field}[{index}]", sum(map(len, given)))
        framed = self._framing.frame(texts, prompt, cuts)
        for index, text_or_ids in enumerate(request.inputs, request.first_index):
            name = f"{request.field}[{index}]"
            item = self._framed_ids(name, text_or_ids, cuts.whole) if isinstance(text_or_ids, list) else next(framed)
            self._check_ids(name, item.ids)
            if item.length > cuts.whole and not request.truncate:
                counted = " with the query" if request.kind == "reranking" else ""
                raise ContextExceeded(
                    f"{name} has {item.length:,} tokens{counted}, past this model's limit of {cuts.whole:,}. "
                    "Shorten it, or set truncate to true.",
                    name,
                )
            yield item

    def _framed_ids(self, name: str, ids: list[int], limit: int) -> Framed:
        """Checks an input that came as token ids, and cuts it to the limit.

        Another tokenizer's ids would give a vector that means nothing. They are refused, as they lack this model's
        framing tokens.
        """
        self._check_ids(name, ids, _OTHER_IDS)
        opening = self._framing.opening
        closing = self._framing.closing
        end = len(ids) - len(closing)
        if end < len(opening) or ids[: len(opening)] != opening or ids[end:] != closing:
            sides = [f"{side} with {tokens}" for side, tokens in (("begin", opening), ("end", closing)) if tokens]
            raise InvalidRequest(f"This model's token ids {' and '.join(sides)}, and {name} doesn't.{_OTHER_IDS}", name)
        kept = ids[: min(end, max(0, limit - len(closing)))] + closing  # a cut keeps the tokens that close a text
        return Framed(kept[:limit], [], len(ids))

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
