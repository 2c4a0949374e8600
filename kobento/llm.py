"""`LLM` runs the engine in the caller's own process."""

import gc
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.forking import Activity, outside_forking_thread
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import Delta, Request
from kobento.engine.specs import Weights
from kobento.errors import ModelError, error_for
from kobento.models_file import overridden, spec_for, unknown
from kobento.pictures import with_pictures_inline
from kobento.progress import Progress
from kobento.protocol.conversation import user_turn
from kobento.protocol.errors import status_of
from kobento.protocol.library import OPTION_NAMES, chat_request, text_request, validated
from kobento.protocol.methods import GENERATE_DEFAULTS, completion_of, token_logprobs
from kobento.protocol.pooling import ClassifyBody, EmbedInput, PoolingBody, RerankBody, classification_of, values_of
from kobento.replies import Classification, Completion, Parsed, RankedDocument, Score
from kobento.settings import read_settings

Messages = Sequence[Mapping[str, Any]]

# Opening any model holds locks of transformers, of numba and of Python's imports, which a fork would leave held.
_opening = Activity()


class LLM:
    """An LLM is a model in this process.

    Its methods take lists and batch them, and any number of threads may call them. docs/library.md describes the
    options.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        weights: Weights | None = None,
        threads: int | None = None,
        kv_cache_mb: int | None = None,
        progress: bool = True,
        **keys: Any,
    ) -> None:
        """Loads the model.

        `keys` are those of a model in a settings file. What is not given comes from the environment.
        """
        settings = read_settings(CPU_THREADS=threads, kv_cache_mb=kv_cache_mb)
        (spec,) = overridden([spec_for(os.fspath(source))], keys | {"weights": weights})
        self.name = spec.name
        self._progress = progress
        if _opening.cut_off:
            raise ModelError("This process was forked while a model was being opened. Use multiprocessing's `spawn`.")
        with _opening.under_way():
            self._engine = OfflineEngine(outside_forking_thread(lambda: settings.loader().open(spec)))
        self._close = weakref.finalize(self, self._engine.close)

    def generate(self, prompts: str | Iterable[str], *, raw: bool = False, **options: Any) -> list[Completion]:
        """Returns the answers to the prompts. Each is one user turn or, with `raw`, plain text to continue."""
        prompts = _as_list(prompts)
        return self._complete(prompts, partial(_prompt_request, raw=raw, options=_known(options)))

    def chat(self, conversations: Messages | Iterable[Messages], **options: Any) -> list[Completion]:
        """Returns the next turn of each conversation."""
        return self._complete(_as_list_of_prompts(conversations), partial(_chat_request, options=_known(options)))

    def parse(
        self, shape: type[Parsed], prompts: str | Messages | Iterable[str | Messages], **options: Any
    ) -> list[Parsed]:
        """Returns an instance of a pydantic class for each prompt or conversation."""
        chats = [user_turn(given) if isinstance(given, str) else given for given in _as_list_of_prompts(prompts)]
        return [answer.parse(shape) for answer in self.chat(chats, json_schema=shape.model_json_schema(), **options)]

    def stream(self, prompt: str | Messages, *, raw: bool = False, **options: Any) -> Iterator[str]:
        """Yields the answer to one prompt or conversation, as it comes. Closing the iterator stops the work."""
        with _public_errors(), self._engine.calls.under_way():
            if isinstance(prompt, str) or raw:
                request = _prompt_request(prompt, raw, _known(options))
            else:
                request = _chat_request(prompt, _known(options))
            if request.options.get("n", 1) != 1 or request.tools or request.logprobs is not None:
                raise InvalidRequest("A stream is one answer's text. For n, tools or logprobs, use `chat`.")
            with closing(self._engine.run([(0, replace(request, text_only=True))])) as events:
                for _, event in events:
                    if isinstance(event, RequestError):
                        raise event
                    if isinstance(event, Delta) and event.text:
                        yield event.text

    def score(self, texts: str | Iterable[str], *, after: str = "", top_logprobs: int = 0) -> list[Score]:
        """Returns how likely each text is, with no chat template. `after` comes before each, and is not scored."""
        with _public_errors(), self._engine.calls.under_way():
            encode = self._engine.model.inputs.prompter.encode_text
            after_ids = encode(after)
        options = {"max_tokens": 0, "logprobs": True, "top_logprobs": top_logprobs}
        starts: list[int] = []  # the position of each text's first scored token

        def request_for(text: str) -> Request:
            request = text_request(text, options, {})
            self._engine.model.inputs.check_characters("prompt", len(after + text))
            ids = encode(after + text)
            starts.append(max(1, _first_difference(after_ids, ids)))  # nothing predicts the first token
            if len(ids) <= starts[-1]:
                raise InvalidRequest("The text has no token to score. A first token needs some text to come `after`.")
            return replace(request, prompts=[ids], echo=True)

        answers = self._answers(_as_list(texts), request_for)
        scores = []
        for answer, start in zip(answers, starts, strict=True):
            tokens = token_logprobs(answer.choices[0].logprobs[start:])
            scores.append(Score(logprob=sum(token.logprob for token in tokens), tokens=tokens))
        return scores

    def embed(self, texts: str | Iterable[str], **options: Any) -> list[list[float]]:
        """Returns a vector for each text."""
        return list(map(values_of, self._pool(EmbedInput, "input", texts, options)))

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        """Returns the documents, with those that suit the query best first."""
        texts = _as_list(documents)
        with _public_errors():
            body = validated(RerankBody, {"query": query, "documents": texts, "top_n": top_n})
        return body.ranked(self._pool(RerankBody, "documents", texts, options | {"query": query}))

    def classify(self, texts: str | Iterable[str | tuple[str, str]], **options: Any) -> list[Classification]:
        """Returns the likeliest label of each text or pair of texts, and the probabilities of all."""
        return list(map(classification_of, self._pool(ClassifyBody, "input", texts, options)))

    def close(self) -> None:
        """Frees the model's threads and memory. Calls that are still running fail."""
        self._close()
        gc.collect()  # a transformers model refers to itself

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, inputs: list[Any], request_for: Callable[[Any], Request]) -> list[Completion]:
        answers = self._answers(inputs, request_for)
        return [completion_of(choice, answer.usage, self.name) for answer in answers for choice in answer.choices]

    def _pool(self, shape: type[PoolingBody], field: str, texts: Any, options: dict[str, Any]) -> list[Delta]:
        """Returns a result for each of any number of texts, which it splits into requests that keep to the limits."""
        _known(options, shape.model_fields.keys() - {field})
        listed = _as_list(texts)
        results: list[Delta] = []
        with _public_errors():
            per_request = max(1, min(limits.TEXTS, limits.ALL_TEXT_TOKENS // self._engine.model.processor.context))
        with _public_errors(), self._engine.calls.under_way(), Progress(len(listed), shown=self._progress) as bar:
            requests = []
            for start in range(0, len(listed), per_request):
                body = validated(shape, options | {field: listed[start : start + per_request]})
                requests.append(replace(body.request(), first_index=start))
            for request in requests[1:]:  # so that a bad input late in a long list wastes no work
                self._engine.model.processor.prepare(request)
            for request in requests:
                with closing(self._engine.run([(0, request)])) as events:
                    for _, event in events:
                        if isinstance(event, RequestError):
                            raise event
                        if isinstance(event, Answer):
                            results += event.choices
                        bar.update(1 if isinstance(event, Delta) else 0)
        return results

    def _answers(self, inputs: list[Any], request_for: Callable[[Any], Request]) -> list[Answer]:
        with self._engine.calls.under_way():
            return self._run(inputs, request_for)

    def _run(self, inputs: list[Any], request_for: Callable[[Any], Request]) -> list[Answer]:
        """Runs a request for each input, and returns the answers in the inputs' order. The first error is raised."""
        requests: list[Request] = []
        for index, given in enumerate(inputs):
            with _public_errors(index if len(inputs) > 1 else None):
                requests.append(request_for(given))
        with _public_errors():
            in_flight = self._engine.in_flight
        for index, request in islice(enumerate(requests), in_flight, None):
            with _public_errors(index):  # so that a bad input late in a long list wastes no work
                self._engine.model.processor.prepare(request)
        answers: dict[int, Answer] = {}
        events = self._engine.run(enumerate(requests))
        with _public_errors(), closing(events), Progress(len(requests), shown=self._progress) as bar:
            for index, event in events:
                if isinstance(event, RequestError):
                    with _public_errors(index if len(inputs) > 1 else None):
                        raise event
                if isinstance(event, Answer):
                    answers[index] = event
                bar.update(1 if isinstance(event, Answer) else 0)
        return [answers[index] for index in range(len(requests))]


def _chat_request(messages: Any, options: dict[str, Any]) -> Request:
    return chat_request(with_pictures_inline(messages, strings_are_paths=True), options, {})


def _prompt_request(prompt: Any, raw: bool, options: dict[str, Any]) -> Request:
    if not isinstance(prompt, str):
        raise InvalidRequest(f"A prompt must be a string, not {type(prompt).__name__}. Give conversations to `chat`.")
    if raw:
        return text_request(prompt, options, GENERATE_DEFAULTS)
    return chat_request(user_turn(prompt), options, GENERATE_DEFAULTS)


def _first_difference(prefix: Sequence[int], ids: Sequence[int]) -> int:
    """Returns the first position at which the two have different tokens, or the length of `prefix` if there is none."""
    for position, (expected, found) in enumerate(zip(prefix, ids, strict=False)):
        if expected != found:
            return position
    return len(prefix)


def _as_list(texts: Any) -> list[Any]:
    """Returns the texts as a list. A lone string is a list of one."""
    return [texts] if isinstance(texts, str) else list(texts)


def _as_list_of_prompts(inputs: Any) -> list[Any]:
    """Returns the inputs as a list. A lone prompt or conversation is a list of one."""
    listed = _as_list(inputs)
    return [listed] if listed and isinstance(listed[0], Mapping) else listed


def _known(options: dict[str, Any], names: Collection[str] = OPTION_NAMES) -> dict[str, Any]:
    """Returns the options, or raises TypeError for an unknown one. HTTP ignores those, but here it is a mistake."""
    if unknown_names := options.keys() - set(names):
        raise TypeError(unknown("option", next(iter(unknown_names)), sorted(names)))
    return options


@contextmanager
def _public_errors(index: int | None = None) -> Iterator[None]:
    """Turns a RequestError into what a client would get from the server. `index` says which input caused it."""
    try:
        yield
    except RequestError as error:
        raise error_for(status_of(error), str(error) if index is None else f"Input {index}: {error}") from None
