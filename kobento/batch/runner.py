"""Takes a batch's missing lines through the engine."""

from collections.abc import Iterator
from contextlib import closing

from pydantic import ValidationError

from kobento.batch.ledger import Ledger, Line
from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import Request
from kobento.progress import Progress
from kobento.protocol.errors import invalid_body
from kobento.protocol.fields import Json
from kobento.protocol.openai import chat, completions
from kobento.protocol.openai.body import OpenAIBody

_BODIES: dict[str, type[OpenAIBody]] = {
    chat.PATH: chat.ChatCompletionBody,
    completions.PATH: completions.CompletionBody,
}


def answer_missing(ledger: Ledger, engine: OfflineEngine, model: str) -> None:
    with Progress(ledger.count(), ledger.count() - ledger.missing) as bar:

        def record(line: Line, result: Json | RequestError) -> None:
            ledger.record(line, result)
            bar.update()

        def requests() -> Iterator[tuple[tuple[Line, OpenAIBody], Request]]:
            for line in ledger.missing_lines():
                try:
                    body = _body_of(line.request)
                    yield (line, body), body.request()
                except RequestError as error:
                    record(line, error)

        with closing(engine.run(requests())) as events:
            for (line, body), event in events:
                if isinstance(event, Answer):
                    record(line, body.reply(body.model or model, event.usage).whole(event.choices))
                elif isinstance(event, RequestError):
                    record(line, body.in_its_own_words(event))
                else:
                    bar.update(0)


def _body_of(request: Json) -> OpenAIBody:
    if str(request.get("method") or "POST").upper() != "POST":
        raise InvalidRequest("method must be POST.", "method")
    if (shape := _BODIES.get(str(request.get("url")))) is None:
        raise InvalidRequest(f"url must be {' or '.join(_BODIES)}.", "url")
    try:
        body = shape.model_validate(request.get("body"))
    except ValidationError as error:
        raise invalid_body(error.errors()) from None
    if body.stream:
        raise InvalidRequest("stream is not supported in a batch.", "stream")
    return body
