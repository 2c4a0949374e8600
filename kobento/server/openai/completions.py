"""The routes that generate: chat and text completions."""

from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi import Request as HTTPRequest
from starlette.responses import JSONResponse, Response

from kobento.engine.errors import RequestError
from kobento.engine.serving.generation import Generation
from kobento.protocol.errors import openai_error
from kobento.protocol.openai import chat
from kobento.protocol.openai import completions as text
from kobento.protocol.openai.body import OpenAIBody
from kobento.protocol.openai.reply import Reply
from kobento.server.middleware.exchange import submit
from kobento.server.sse import event, event_stream

router = APIRouter()


@router.post(chat.PATH)
async def chat_completions(body: chat.ChatCompletionBody, http: HTTPRequest) -> Response:
    return await _answer(body, http)


@router.post(text.PATH)
async def completions(body: text.CompletionBody, http: HTTPRequest) -> Response:
    return await _answer(body, http)


async def _answer(body: OpenAIBody, http: HTTPRequest) -> Response:
    try:
        generation = await submit(http.app.state.engine, body.request())
    except RequestError as error:
        raise body.in_its_own_words(error) from None
    reply = body.reply(generation.model, generation.usage)
    if body.stream:
        return event_stream(_events(generation, reply, body.stream_options.include_usage))
    return JSONResponse(reply.whole(await generation.answers()))


async def _events(generation: Generation, reply: Reply, include_usage: bool) -> AsyncIterator[str]:
    if chunks := reply.first_chunks(generation.choices):
        yield "".join(map(event, chunks))
    try:
        async for deltas in generation.deltas():
            if chunks := reply.chunks(deltas):
                yield "".join(map(event, chunks))
    except RequestError as error:
        yield event(openai_error(error))
    else:
        yield f"{event(reply.usage_chunk()) if include_usage else ''}data: [DONE]\n\n"
