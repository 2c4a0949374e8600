"""POST /v1/chat/completions."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HTTPRequest
from pydantic import ConfigDict
from starlette.responses import JSONResponse, Response

from api.errors import openai_error
from api.exchange import submit
from api.fields import Body, Messages, SamplingFields
from api.sse import event, event_stream
from engine.errors import InvalidRequest, RequestError
from engine.generation import Generation
from engine.requests import Request, Usage
from kobento import __version__

router = APIRouter()

PATH = "/v1/chat/completions"
DEFAULTS = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.95}

# Known fields that Kobento doesn't honour, each with the values that ask for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "stop_token_ids": ([],),
    "min_tokens": (0,),
}


class StreamOptions(Body):
    include_usage: bool = False


class ChatCompletionBody(SamplingFields):
    model_config = ConfigDict(extra="allow")

    messages: Messages = []  # noqa: RUF012  (pydantic copies it)
    max_completion_tokens: int | None = None
    n: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def request(self) -> Request:
        for name, value in (self.model_extra or {}).items():
            if name in REFUSED and value not in REFUSED[name]:
                raise InvalidRequest(f"{name} is not supported.", name)
        options = self.options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return Request([message.for_engine() for message in self.messages], self.model, options, PATH, DEFAULTS)


@router.post(PATH)
async def chat_completions(body: ChatCompletionBody, http: HTTPRequest) -> Response:
    generation = await submit(http.app.state.engine, body.request())
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": body.model or generation.model,
        "system_fingerprint": f"kobento-{__version__}",
    }
    if body.stream:
        return event_stream(_events(generation, head, body.stream_options.include_usage))
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": answer.text},
            "finish_reason": answer.finish_reason,
        }
        for index, answer in enumerate(await generation.answers())
    ]
    return JSONResponse(head | {"choices": choices, "usage": _usage(generation.usage)})


async def _events(generation: Generation, head: dict[str, Any], include_usage: bool) -> AsyncIterator[str]:
    def chunk(index: int, delta: dict[str, str], finish_reason: str | None = None) -> str:
        return event(head | {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]})

    yield "".join(chunk(index, {"role": "assistant", "content": ""}) for index in range(generation.choices))
    try:
        async for deltas in generation.deltas():
            chunks = [chunk(delta.choice, {"content": delta.text}) for delta in deltas if delta.text]
            chunks += [chunk(delta.choice, {}, delta.finish_reason) for delta in deltas if delta.finish_reason]
            yield "".join(chunks)
    except RequestError as error:
        yield event(openai_error(error))
        return
    if include_usage:
        yield event(head | {"choices": [], "usage": _usage(generation.usage)})
    yield "data: [DONE]\n\n"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
