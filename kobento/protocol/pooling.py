"""These bodies ask for embeddings as OpenAI has them, reranking as Cohere has it, and classification as vLLM has it."""

import base64
import time
from abc import ABC, abstractmethod
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictInt

from kobento.engine.requests import Delta, PoolingRequest, TextInput, Usage
from kobento.protocol.api import new_id
from kobento.protocol.fields import Body, Json, ListOf, cache_salt_field, example, optional
from kobento.replies import Classification, RankedDocument
from kobento.runners.pooling.kinds import Kind

EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATHS = ("/v1/rerank", "/v2/rerank")
CLASSIFY_PATH = "/classify"

_Texts = str | ListOf[str]
_Ids = ListOf[StrictInt] | ListOf[ListOf[StrictInt]]


class PoolingBody(Body, ABC):
    """Embedding, reranking and classification share these fields.

    A field with a single allowed value is another server's, and any other value is refused by its name.
    """

    model: str | None = optional("A served model's name or alias. Without it, the first of the right kind answers.")
    truncate: bool | None = optional("Cut an input past the model's limit, or refuse it. The model has a default.")
    truncate_prompt_tokens: int | None = optional("Cut each input to this many tokens. -1 is the model's limit.", ge=-1)
    prompt_name: str | None = optional("One of the model's prompts, such as `query`, to put before each text.")
    truncation_side: Literal["left", "right"] | None = optional("Where to cut. The default is the tokenizer's side.")
    add_special_tokens: Literal[True] | None = None
    use_activation: Literal[True] | None = None
    cache_salt: str | None = cache_salt_field()

    @abstractmethod
    def request(self) -> PoolingRequest: ...

    @abstractmethod
    def whole(self, answers: list[Delta], model: str, usage: Usage) -> Json:
        """Returns the body of the reply."""

    def _request(self, kind: Kind, inputs: list[TextInput], **more: Any) -> PoolingRequest:
        limit = self.truncate_prompt_tokens or 0  # -1 asks for the model's own limit
        truncation: Json = {"truncate": True if limit else self.truncate, "max_tokens": limit if limit > 0 else None}
        fields: Json = truncation | {"truncation_side": self.truncation_side} | more
        return PoolingRequest(
            kind, inputs, self.model, prompt_name=self.prompt_name, cache_salt=self.cache_salt, **fields
        )


# A base class's fields come first, and clients take the first fields as their positional arguments.
class _ToEmbed(BaseModel):
    input: _Texts | _Ids = Field(description="A text or its token ids, or a list of either.")


class _Document(BaseModel):
    text: str


class _ToRerank(BaseModel):
    query: str
    documents: ListOf[str | _Document]


class _ToClassify(BaseModel):
    input: _Texts | _Ids | ListOf[tuple[str, str]] = Field(description="As for an embedding, or a list of pairs.")


class EmbedInput(PoolingBody, _ToEmbed):
    model_config = example(input=["A bento is a lunch in a box."])

    dimensions: int | None = optional("Keep only the first values. A vector of unit length is scaled to that again.")

    def request(self) -> PoolingRequest:
        return self._request("embedding", _listed(self.input), dimensions=self.dimensions)

    def whole(self, answers: list[Delta], model: str, usage: Usage) -> Json:
        data = [
            {"object": "embedding", "index": answer.choice, "embedding": self._encoded(answer)} for answer in answers
        ]
        return {"object": "list", "data": data, "model": model, "usage": _counts(usage)}

    def _encoded(self, answer: Delta) -> list[float] | str:
        return values_of(answer)


class EmbeddingsBody(EmbedInput):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None

    def _encoded(self, answer: Delta) -> list[float] | str:
        assert answer.vector is not None
        if self.encoding_format == "base64":
            return base64.b64encode(answer.vector.astype("<f4").tobytes()).decode()
        return values_of(answer)


class RerankBody(PoolingBody, _ToRerank):
    model_config = example(query="What is a bento?", documents=["A lunch in a box.", "A small boat."])

    top_n: int | None = optional("Return only the best. 0 returns all.", ge=0)
    max_tokens_per_doc: int | None = optional("Cut each document to this many tokens, and truncate.", ge=1)
    return_documents: bool = True
    rank_fields: ListOf[Literal["text"]] | None = None
    max_chunks_per_doc: Literal[1] | None = None

    def request(self) -> PoolingRequest:
        limit = self.max_tokens_per_doc
        truncation = {"max_second_tokens": limit, "truncate": True} if limit else {}
        return self._request(
            "reranking", [(self.query, text) for text in self._texts()], field="documents", **truncation
        )

    def ranked(self, answers: list[Delta]) -> list[RankedDocument]:
        """Returns the `top_n` documents, the best first. Those with equal scores keep their given order."""
        pairs = enumerate(zip(answers, self._texts(), strict=True))
        scored = [RankedDocument(index=i, score=values_of(answer)[0], text=text) for i, (answer, text) in pairs]
        return sorted(scored, key=lambda document: -document.score)[: self.top_n or None]

    def whole(self, answers: list[Delta], model: str, usage: Usage) -> Json:
        results = []
        for document in self.ranked(answers):
            result: Json = {"index": document.index, "relevance_score": document.score}
            if self.return_documents:
                result["document"] = {"text": document.text}
            results.append(result)
        return {"id": new_id("rerank"), "model": model, "results": results, "usage": _counts(usage)}

    def _texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


class ClassifyBody(PoolingBody, _ToClassify):
    model_config = example(input=["What a fine lunch!"])

    def request(self) -> PoolingRequest:
        return self._request("classification", _listed(self.input))

    def whole(self, answers: list[Delta], model: str, usage: Usage) -> Json:
        data = [
            {"index": index, **result.model_dump(), "num_classes": len(result.labels)}
            for index, result in enumerate(map(classification_of, answers))
        ]
        head = {"id": new_id("classify"), "object": "list", "created": int(time.time()), "model": model}
        return head | {"data": data, "usage": _counts(usage)}


def values_of(answer: Delta) -> list[float]:
    assert answer.vector is not None
    return answer.vector.tolist()


def classification_of(answer: Delta) -> Classification:
    probs = values_of(answer)
    labels = list(answer.labels[: len(probs)])
    return Classification(label=labels[probs.index(max(probs))], labels=labels, probs=probs)


def _listed(given: Any) -> list[TextInput]:
    """Returns the input as a list of inputs. A single input is a string or a list of token ids."""
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


def _counts(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
