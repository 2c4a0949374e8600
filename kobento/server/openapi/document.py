"""This module gives BentoML's OpenAPI document the key, and the replies and errors that the routes really send.

BentoML and FastAPI describe their own errors, which no client gets, and know nothing of a reply that is a Response.
"""

import copy

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kobento.server.errors import API_METHOD_PATHS, FASTAPI_PATHS
from kobento.server.middleware.guard import OPEN_PATHS
from kobento.server.openapi import shapes
from kobento.server.openapi.shapes import Json

_REFERENCE = "#/components/schemas/{model}"
_UNUSED = ("HTTPValidationError", "ValidationError", "InvalidArgument", "NotFound", "InternalServerError")

# These routes answer with server-sent events if the request has `stream`.
_STREAMABLE: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": shapes.ChatCompletion,
    "/v1/completions": shapes.TextCompletion,
    "/v1/responses": shapes.ModelResponse,
    "/v1/messages": shapes.AnthropicMessage,
    "/infill": shapes.Infilled,
}
_REPLIES: dict[str, type[BaseModel]] = _STREAMABLE | {
    "/v1/embeddings": shapes.Embeddings,
    "/embed": shapes.Embeddings,
    "/v1/rerank": shapes.Ranking,
    "/v2/rerank": shapes.Ranking,
    "/rerank": shapes.Ranking,
    "/classify": shapes.Classified,
    "/tokenize": shapes.Tokenized,
    "/detokenize": shapes.Detokenized,
    "/v1/messages/count_tokens": shapes.CountedTokens,
    "/tokenizer_info": shapes.TokenizerInfo,
    "/v1/chat": shapes.ChatAnswer,
    "/api/generate": shapes.GeneratedText,
    "/health": shapes.Health,
    "/api/health": shapes.Health,
    "/": shapes.Summary,
}
_ERRORS: tuple[type[BaseModel], ...] = (
    shapes.OpenAIError,
    shapes.AnthropicError,
    shapes.MethodError,
    shapes.DetailError,
    shapes.FieldErrors,
)
# These routes never answer with JSON.
_MEDIA_TYPES = {
    "/generate": "text/plain",
    "/chat": "text/plain",
    "/metrics": "text/plain",
    "/api/generate/stream": "text/event-stream",
}
_REFUSED = "The request is invalid (400), lacks the key (401), names no model here (404), or must wait (429)."
_FAILED = "The request failed (500), its model is unavailable (503), or it ran out of time (504)."


def corrected(from_bentoml: Json) -> Json:
    document = copy.deepcopy(from_bentoml)
    document["openapi"] = "3.1.0"  # which is the version of pydantic's schemas
    _, described = models_json_schema(
        [(shape, "validation") for shape in (*_REPLIES.values(), *_ERRORS)], ref_template=_REFERENCE
    )
    components = document["components"]
    components["schemas"] = {name: schema for name, schema in components["schemas"].items() if name not in _UNUSED}
    components["schemas"] |= described["$defs"]
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer", "description": "The server's KOBENTO_API_KEY, if it has one."}
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            stated = {str(status): reply for status, reply in operation["responses"].items()}  # BentoML's are numbers
            operation["responses"] = {"200": _success(path, stated["200"])} | _failures(path)
            if path not in OPEN_PATHS:
                operation["security"] = [{"key": []}]
    return document


def _success(path: str, described: Json) -> Json:
    """Returns the description of a route's reply. One that the route declares by its type is right already."""
    if path in _MEDIA_TYPES:
        return described | {"content": _text(_MEDIA_TYPES[path])}
    if path not in _REPLIES:
        return described
    response = _json(described["description"], _REPLIES[path])
    if path in _STREAMABLE:
        response["content"] |= _text("text/event-stream")
    return response


def _failures(path: str) -> Json:
    """Returns the descriptions of a route's errors by status, in the shapes that errors.py gives them."""
    if path in OPEN_PATHS:
        unwell = "The server is not ready, has failed or is stopping."
        return {"503": _json(unwell, _REPLIES[path]) if path in _REPLIES else {"description": unwell}}
    failures = {}
    shape: type[BaseModel] = shapes.OpenAIError
    if path in API_METHOD_PATHS:
        shape = shapes.MethodError
    elif path in FASTAPI_PATHS:
        shape = shapes.DetailError
        failures["422"] = _json("A field is invalid.", shapes.FieldErrors)
    elif path.startswith("/v1/messages"):
        shape = shapes.AnthropicError
    return failures | {"4XX": _json(_REFUSED, shape), "5XX": _json(_FAILED, shape)}


def _json(description: str, shape: type[BaseModel]) -> Json:
    schema = {"$ref": _REFERENCE.format(model=shape.__name__)}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _text(media_type: str) -> Json:
    return {media_type: {"schema": {"type": "string"}}}
