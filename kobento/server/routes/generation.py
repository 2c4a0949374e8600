"""These are the routes that generate, in OpenAI's APIs, Anthropic's and llama-server's."""

from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from fastapi import APIRouter
from fastapi import Request as HTTPRequest
from starlette.responses import JSONResponse, Response

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Request, Usage
from kobento.engine.serving.generation import Generation
from kobento.protocol import infill
from kobento.protocol.anthropic import body as anthropic
from kobento.protocol.api import APIBody, Reply
from kobento.protocol.fields import Json
from kobento.protocol.openai import chat
from kobento.protocol.openai import completions as text_completions
from kobento.protocol.responses import body as responses
from kobento.protocol.responses.reply import ResponseReply
from kobento.protocol.responses.store import ResponseStore
from kobento.server.middleware.exchange import submit
from kobento.server.parsed_body import ParsedBodyRoute
from kobento.server.routes.sse import COMMENT, event, event_stream, kept_alive

router = APIRouter(route_class=ParsedBodyRoute)
_store = ResponseStore()


@router.post(chat.PATH)
async def chat_completions(body: chat.ChatCompletionBody, http: HTTPRequest) -> Response:
    return await _answer(http, body, body.request, body.reply)


@router.post(text_completions.PATH)
async def completions(body: text_completions.CompletionBody, http: HTTPRequest) -> Response:
    return await _answer(http, body, body.request, body.reply)


@router.post(responses.PATH)
async def create_response(body: responses.ResponsesBody, http: HTTPRequest) -> Response:
    items = body.conversation(_store)
    return await _answer(http, body, partial(body.request, items), partial(ResponseReply, body, items, _store))


@router.post(anthropic.PATH)
async def create_message(body: anthropic.MessagesBody, http: HTTPRequest) -> Response:
    return await _answer(http, body, body.request, body.reply)


@router.post(infill.PATH)
async def fill_in(body: infill.InfillBody, http: HTTPRequest) -> Response:
    return await _answer(http, body, body.request, infill.InfillReply)


async def _answer(
    http: HTTPRequest, body: APIBody, new_request: Callable[[], Request], new_reply: Callable[[str, Usage], Reply]
) -> Response:
    """Submits the body's request, and returns its reply, whole or as a stream.

    The request is made here, so that an error in making it also names its field as the API does.
    """
    try:
        generation = await submit(http.app.state.engine, new_request())
    except RequestError as error:
        raise body.in_its_own_words(error) from None
    reply = new_reply(body.model or generation.model, generation.usage)
    if body.stream:
        return event_stream(_events(generation, reply))
    return JSONResponse(reply.whole(await generation.answers()))


async def _events(generation: Generation, reply: Reply) -> AsyncIterator[str]:
    def lines_of(deltas: list[Delta]) -> str:
        return _lines(content for delta in deltas for content in reply.events(delta))

    def keep_alive() -> str:
        content = reply.keep_alive()
        return _lines([content]) if content else COMMENT

    if lines := _lines(reply.opening(generation.choices)):
        yield lines
    try:
        async for lines in kept_alive(generation, lines_of, keep_alive):
            yield lines
    except RequestError as error:
        yield _lines(reply.failure(error))
    else:
        yield _lines(reply.ending()) + reply.last_line


def _lines(contents: Iterable[Json]) -> str:
    """Returns the contents as server-sent events, each named after its `type` if it has one."""
    return "".join(event(content, content.get("type")) for content in contents)
