"""These routes offer a model's tokenizer to clients that count or score tokens themselves."""

from functools import partial
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HTTPRequest

from kobento.engine.errors import InvalidRequest
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.protocol.anthropic import body as anthropic
from kobento.protocol.fields import Body, ListOf, example, one_constraint
from kobento.protocol.openai.body import ConstraintFields
from kobento.protocol.openai.chat import ChatFields
from kobento.server.parsed_body import ParsedBodyRoute

router = APIRouter(route_class=ParsedBodyRoute)


class TokenizeBody(ChatFields, ConstraintFields):
    model_config = example(prompt="A bento is")

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model_config = example(tokens=[20, 21, 22])

    model: str | None = None
    tokens: ListOf[int]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, http: HTTPRequest) -> dict[str, Any]:
    has_prompt = body.prompt is not None
    has_messages = "messages" in body.model_fields_set
    if has_prompt == has_messages:
        raise InvalidRequest("Give either prompt or messages.", "prompt")
    engine: AsyncEngine = http.app.state.engine
    async with engine.admitted(await engine.choose("generation", body.model)) as model:
        if body.prompt is not None:
            model.processor.check_characters("prompt", len(body.prompt))
            encode = partial(model.processor.tokenize, body.prompt, body.add_special_tokens)
            tokens = await engine.preparer.run(len(body.prompt), encode)
        else:
            request = body.chat_request(constraint=one_constraint(*body.constraints()))
            tokens = await engine.preparer.run(request.size, partial(model.inputs.tokenize_chat, request))
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.processor.context}


@router.post(f"{anthropic.PATH}/count_tokens")
async def count_tokens(body: anthropic.MessagesBody, http: HTTPRequest) -> dict[str, int]:
    engine: AsyncEngine = http.app.state.engine
    request = body.request()
    async with engine.admitted(await engine.choose(request.kind, request.model, request.route)) as model:
        tokens = await engine.preparer.run(request.size, partial(model.inputs.tokenize_chat, request))
        return {"input_tokens": len(tokens)}


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, http: HTTPRequest) -> dict[str, str]:
    engine: AsyncEngine = http.app.state.engine
    async with engine.admitted(await engine.choose("generation", body.model)) as model:
        decode = partial(model.processor.detokenize, body.tokens)
        return {"prompt": await engine.preparer.run(len(body.tokens), decode)}


@router.get("/tokenizer_info")
async def tokenizer_info(http: HTTPRequest, model: str | None = None) -> dict[str, Any]:
    engine: AsyncEngine = http.app.state.engine
    async with engine.admitted(await engine.choose("generation", model)) as loaded:
        tokens = {name: getattr(loaded.inputs.tokenizer, name) for name in ("bos_token", "eos_token", "pad_token")}
        return tokens | {"chat_template": loaded.inputs.prompter.template, "vocab_size": loaded.inputs.vocab_size}
