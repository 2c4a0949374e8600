"""These clients are typed wrappers over the ones that BentoML generates."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, TypedDict, Unpack

import bentoml
import httpx
from bentoml.exceptions import BentoMLException
from pydantic import BaseModel

from kobento.errors import IncompleteAnswerError, UnreachableError, error_for, message_in
from kobento.pictures import with_pictures_inline
from kobento.replies import Classification, Completion, ModelCard, Parsed, RankedDocument

Messages = Sequence[Mapping[str, Any]]
Inputs = str | Iterable[str | tuple[str, str]]

DEFAULT_URL = "http://127.0.0.1:3000"


class Options(TypedDict, total=False):
    """These are the options for generating text. docs/clients.md describes each."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | list[str] | None
    ignore_eos: bool | None
    json_schema: dict[str, Any] | None
    regex: str | None
    choices: list[str] | None
    cache_salt: str | None


class TextOptions(TypedDict, total=False):
    """These are the options for embedding, reranking and classifying. docs/retrieval.md describes each."""

    model: str | None
    truncate: bool
    prompt_name: str | None
    cache_salt: str | None


class _Base:
    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, timeout: float = 600) -> None:
        """Makes a client, which sends nothing until the first call. The key defaults to KOBENTO_API_KEY."""
        self.url = url
        token = (api_key or os.environ.get("KOBENTO_API_KEY") or "").strip()
        self._settings: dict[str, Any] = {"timeout": timeout, "server_ready_timeout": 0, "token": token}

    @contextmanager
    def _public_errors(self) -> Iterator[None]:
        """Turns the errors of BentoML and httpx into Kobento's own."""
        try:
            yield
        except BentoMLException as error:
            status = int(error.error_code)
            body = error.message
            if body.startswith("Failed to fetch schema"):  # BentoML doesn't say why
                reply = httpx.get(f"{self.url.rstrip('/')}/schema.json")
                status = reply.status_code
                body = reply.text
            raise error_for(status, message_in(body)) from error
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            raise UnreachableError(f"No Kobento answers at {self.url} ({error}). Is it running?") from error
        except httpx.TransportError as error:
            raise IncompleteAnswerError(f"The answer broke off ({error}). The server's log says why.") from error


def _with_pictures(messages: Messages) -> list[Any]:
    return with_pictures_inline(list(messages), strings_are_paths=False)


def _prompt_fields(prompt: str | Messages) -> dict[str, Any]:
    return {"prompt": prompt} if isinstance(prompt, str) else {"messages": _with_pictures(prompt)}


def _with_schema(shape: type[BaseModel], options: Options) -> Options:
    return {**options, "json_schema": shape.model_json_schema()}


def _texts(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str) else list(texts)


def _vectors(reply: Any) -> list[list[float]]:
    return [item["embedding"] for item in reply["data"]]


def _ranked(reply: Any) -> list[RankedDocument]:
    return [
        RankedDocument(index=result["index"], score=result["relevance_score"], text=result["document"]["text"])
        for result in reply["results"]
    ]


def _classifications(reply: Any) -> list[Classification]:
    return list(map(Classification.model_validate, reply["data"]))


class Client(_Base):
    @cached_property
    def _generated(self) -> Any:
        return bentoml.SyncHTTPClient(self.url, **self._settings)

    def generate(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Streams the answer to one user turn."""
        with self._public_errors():
            yield from self._generated.generate(prompt, **options)

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Iterator[str]:
        """Streams the next turn of a conversation."""
        with self._public_errors():
            yield from self._generated.chat(_with_pictures(messages), **options)

    def complete(self, prompt: str | Messages, **options: Unpack[Options]) -> Completion:
        """Returns the whole answer to one user turn or a conversation."""
        with self._public_errors():
            return Completion.model_validate(self._generated.complete(**_prompt_fields(prompt), **options))

    def parse(self, shape: type[Parsed], prompt: str | Messages, **options: Unpack[Options]) -> Parsed:
        """Returns an answer that is an instance of a pydantic class."""
        return self.complete(prompt, **_with_schema(shape, options)).parse(shape)

    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, **options: Unpack[TextOptions]
    ) -> list[list[float]]:
        """Returns a vector for each text."""
        with self._public_errors():
            return _vectors(self._generated.embed(_texts(texts), dimensions=dimensions, **options))

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, **options: Unpack[TextOptions]
    ) -> list[RankedDocument]:
        """Returns the documents, with those that suit the query best first."""
        with self._public_errors():
            return _ranked(self._generated.rerank(query, _texts(documents), top_n=top_n, **options))

    def classify(self, texts: Inputs, **options: Unpack[TextOptions]) -> list[Classification]:
        """Returns the likeliest label of each text or pair of texts, and the probabilities of all."""
        with self._public_errors():
            return _classifications(self._generated.classify(_texts(texts), **options))

    def list_models(self) -> list[ModelCard]:
        with self._public_errors():
            return [ModelCard.model_validate(card) for card in self._generated.list_models()]

    def close(self) -> None:
        if generated := self.__dict__.pop("_generated", None):
            generated.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """This client has the methods of `Client`, to await."""

    _generated: Any = None

    @cached_property
    def _opening(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def _connected(self) -> Any:
        async with self._opening:
            if self._generated is None:
                self._generated = await bentoml.AsyncHTTPClient(self.url, **self._settings).__aenter__()
        return self._generated

    async def generate(self, prompt: str, **options: Unpack[Options]) -> AsyncIterator[str]:
        with self._public_errors():
            generated = await self._connected()
            async for text in generated.generate(prompt, **options):
                yield text

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[str]:
        with self._public_errors():
            generated = await self._connected()
            async for text in generated.chat(_with_pictures(messages), **options):
                yield text

    async def complete(self, prompt: str | Messages, **options: Unpack[Options]) -> Completion:
        with self._public_errors():
            generated = await self._connected()
            return Completion.model_validate(await generated.complete(**_prompt_fields(prompt), **options))

    async def parse(self, shape: type[Parsed], prompt: str | Messages, **options: Unpack[Options]) -> Parsed:
        completion = await self.complete(prompt, **_with_schema(shape, options))
        return completion.parse(shape)

    async def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, **options: Unpack[TextOptions]
    ) -> list[list[float]]:
        with self._public_errors():
            generated = await self._connected()
            return _vectors(await generated.embed(_texts(texts), dimensions=dimensions, **options))

    async def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, **options: Unpack[TextOptions]
    ) -> list[RankedDocument]:
        with self._public_errors():
            generated = await self._connected()
            return _ranked(await generated.rerank(query, _texts(documents), top_n=top_n, **options))

    async def classify(self, texts: Inputs, **options: Unpack[TextOptions]) -> list[Classification]:
        with self._public_errors():
            generated = await self._connected()
            return _classifications(await generated.classify(_texts(texts), **options))

    async def list_models(self) -> list[ModelCard]:
        with self._public_errors():
            generated = await self._connected()
            return [ModelCard.model_validate(card) for card in await generated.list_models()]

    async def close(self) -> None:
        if generated := self.__dict__.pop("_generated", None):
            await generated.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
