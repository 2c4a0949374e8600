"""These are the routes of the one-file servers that Kobento replaces. docs/migrating.md says whose each is."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Depends
from fastapi import Request as HTTPRequest
from pydantic import Field
from starlette.responses import Response

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Options, Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation
from kobento.protocol.conversation import user_turn
from kobento.protocol.fields import Body, example
from kobento.server.middleware.exchange import submit
from kobento.server.parsed_body import ParsedBodyRoute
from kobento.server.routes.sse import event, event_stream, kept_alive
from kobento.server.unknown_routes import refuse_ollama
from kobento.version import __version__

router = APIRouter(route_class=ParsedBodyRoute)


class _LegacyBody(Body):
    def options(self, *names: str) -> Options:
        """Returns those of the named fields that the client sent, so a model's defaults come before the route's."""
        return {_engine_name(name): getattr(self, name) for name in names if name in self.model_fields_set}

    def defaults(self, *names: str) -> Options:
        """Returns the route's defaults for the named fields."""
        return {_engine_name(name): type(self).model_fields[name].default for name in names}


def _engine_name(name: str) -> str:
    return "max_tokens" if name == "max_new_tokens" else name


class ChatBody(_LegacyBody):
    model_config = example(message="What is a bento?")

    message: str
    max_new_tokens: int = Field(128, ge=1)
    temperature: float = 0.7
    top_p: float = 0.9

    def request(self) -> Request:
        names = "max_new_tokens", "temperature", "top_p"
        return Request(
            messages=user_turn(self.message),
            options=self.options(*names),
            route="/v1/chat",
            route_defaults=self.defaults(*names),
            text_only=True,
        )


class PlaygroundBody(_LegacyBody):
    model_config = example(prompt="What is a bento?")

    prompt: str = Field(min_length=1, max_length=4096)
    model: str | None = None
    system_prompt: str | None = Field(None, max_length=1024)
    max_new_tokens: int = Field(128, ge=1, le=512)
    temperature: float = Field(0.7, ge=0.01, le=2)
    top_p: float = Field(0.9, ge=0, le=1)
    top_k: int = Field(50, ge=0, le=200)
    do_sample: bool = True

    def request(self) -> Request:
        names = "max_new_tokens", "temperature", "top_p", "top_k"
        options = self.options(*names)
        if not self.do_sample:
            options["temperature"] = 0
        defaults = self.defaults(*names) | {"repetition_penalty": 1.1}
        return Request(
            messages=user_turn(self.prompt, self.system_prompt),
            model=self.model,
            options=options,
            route="/api/generate",
            route_defaults=defaults,
            text_only=True,
        )


@router.post("/v1/chat")
async def chat(body: ChatBody, http: HTTPRequest) -> dict[str, str]:
    generation = await submit(http.app.state.engine, body.request())
    return {"response": (await generation.answers())[0].text}


@router.post("/api/generate", dependencies=[Depends(refuse_ollama)])
async def generate(body: PlaygroundBody, http: HTTPRequest) -> dict[str, Any]:
    start = time.perf_counter()
    generation = await submit(http.app.state.engine, body.request())
    text = (await generation.answers())[0].text
    tokens = generation.usage.completion_tokens
    return {
        "generated_text": text,
        "completion_tokens": tokens,
        "latency_ms": _milliseconds_since(start),
        "model": generation.model,
    }


@router.post("/api/generate/stream")
async def generate_stream(body: PlaygroundBody, http: HTTPRequest) -> Response:
    start = time.perf_counter()
    generation = await submit(http.app.state.engine, body.request())
    return event_stream(_token_events(generation, start))


async def _token_events(generation: Generation, start: float) -> AsyncIterator[str]:
    count = 0

    def lines_of(deltas: list[Delta]) -> str:
        nonlocal count
        numbered = enumerate(deltas, start=count + 1)
        count += len(deltas)
        return "".join(event({"token": delta.text, "token_index": index}) for index, delta in numbered)

    try:
        async for lines in kept_alive(generation, lines_of):
            yield lines
    except RequestError as error:
        yield event({"error": str(error)})
    else:
        yield event({"done": True, "total_tokens": count, "latency_ms": _milliseconds_since(start)})


def _milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1000, 2)


@router.get("/health")
@router.get("/api/health")
async def health(http: HTTPRequest, response: Response) -> dict[str, Any]:
    engine: AsyncEngine = http.app.state.engine
    if not engine.healthy:
        status = "failed"
    elif engine.draining:
        status = "stopping"
    else:
        status = "ok"
    response.status_code = 200 if status == "ok" else 503
    served = engine.find(route=http.scope["path"])
    weights = served.spec.weights or "auto"
    # Asking doesn't load the model. Until it has loaded, this is what the settings and the default model tell.
    device = served.facts.get("device") or engine.models[0].facts.get("device", "unknown")
    dtype = served.facts.get("dtype") or (weights if weights == "auto" else f"torch.{weights}")
    return {"status": status, "model": served.spec.name, "device": device, "dtype": dtype}


async def describe_server(engine: AsyncEngine) -> dict[str, Any]:
    """Returns what `GET /` gives any client but a browser.

    Two replaced servers gave `endpoints` different shapes, so the model decides which it has.
    """
    served = engine.find(route="/")
    summary = {"name": served.spec.name, "version": __version__, "status": "online"}
    async with engine.using(served) as model:
        config = model.plan.checkpoint.settings
        if not model.plan.checkpoint.juliagpt:
            return summary | {"endpoints": {"chat": "POST /v1/chat", "health": "GET /health", "docs": "GET /docs"}}
        return summary | {
            "description": "A JuliaGPT trained with Flux.jl, served by Kobento",
            "architecture": "GPT-2 style" if model.plan.checkpoint.model_type == "gpt2" else "Llama style",
            "endpoints": ["/v1/models", "/v1/chat/completions"],
            "features": ["streaming", "OpenAI-compatible"],
            "model": {
                "vocab_size": model.plan.vocab_size,
                "n_embd": config.get("n_embd") or config["hidden_size"],
                "n_layer": config.get("n_layer") or config["num_hidden_layers"],
                "n_head": config.get("n_head") or config["num_attention_heads"],
                "block_size": model.inputs.context,
                "params": config["juliagpt"]["parameters"],
            },
        }
