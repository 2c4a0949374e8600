"""This module takes a batch's missing lines through the engine."""

from collections.abc import Iterator
from contextlib import closing

from pydantic import ValidationError

from kobento.batch.ledger import Ledger, Line
from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import AnyRequest
from kobento.progress import Progress
from kobento.protocol import pooling
from kobento.protocol.errors import invalid_body
from kobento.protocol.fields import Json
from kobento.protocol.openai import chat, completions
from kobento.protocol.openai.body import OpenAIBody

Body = OpenAIBody | pooling.PoolingBody

_BODIES: dict[str, type[Body]] = {
    chat.PATH: chat.ChatCompletionBody,
    completions.PATH: completions.CompletionBody,
    pooling.EMBEDDINGS_PATH: pooling.EmbeddingsBody,
    **dict.fromkeys(pooling.RERANK_PATHS, pooling.RerankBody),
    pooling.CLASSIFY_PATH: pooling.ClassifyBody,
}


def answer_missing(ledger: Ledger, engine: OfflineEngine, model: str) -> None:
    """Records an answer or an error for every line that has no row yet."""
    with Progress(total=ledger.count(), done=ledger.count() - ledger.missing) as bar:

        def record(line: Line, result: Json | RequestError) -> None:
            ledger.record(line, result)
            bar.update()

        def requests() -> Iterator[tuple[tuple[Line, Body], AnyRequest]]:
            for line in ledger.missing_lines():
                try:
                    body = _body_of(line.request)
                    yield (line, body), body.request()
                except RequestError as error:
                    record(line, error)

        with closing(engine.run(requests())) as events:
            for (line, body), event in events:
                if isinstance(event, Answer):
                    record(line, body.whole(event.choices, body.model or model, event.usage))
                elif isinstance(event, RequestError):
                    record(line, body.in_its_own_words(event) if isinstance(body, OpenAIBody) else event)
                else:
                    bar.update(0)  # keeps the bar's clock going


def _body_of(request: Json) -> Body:
    """Returns the validated body of a line's request, or raises RequestError."""
    if str(request.get("method") or "POST").upper() != "POST":
        raise InvalidRequest("method must be POST.", "method")
    body_type = _BODIES.get(str(request.get("url")))
    if body_type is None:
        raise InvalidRequest(f"url must be one of {', '.join(_BODIES)}.", "url")
    try:
        body = body_type.model_validate(request.get("body"))
    except ValidationError as error:
        raise invalid_body(error.errors()) from None
    if isinstance(body, OpenAIBody) and body.stream:
        raise InvalidRequest("stream is not supported in a batch.", "stream")
    return body
