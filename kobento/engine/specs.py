"""A ModelSpec holds what the settings can say about one model."""

from dataclasses import dataclass, field
from typing import Literal

from kobento.engine.requests import Options

Weights = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]

HUMAN_FORMAT = "human"  # as a chat template: "Human: ...", then "Assistant:"
DEFAULT_PROMPT = "default"  # among `prompts`, the one for requests that name none
ROUTES = (
    "/generate",
    "/v1/chat",
    "/v1/chat/completions",
    "/v1/completions",
    "/api/generate",
    "/health",
    "/api/health",
    "/",
)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str
    aliases: tuple[str, ...] = ()
    routes: tuple[str, ...] = ()  # it answers these when a request names no model
    defaults: Options = field(default_factory=dict)
    system_prompt: str | None = None  # for conversations that bring none
    chat_template: str | None = None  # Jinja, or HUMAN_FORMAT
    weights: Weights | None = None
    context: int | None = None
    trust_remote_code: bool = False
    base: str | None = None  # for an adapter, a source in place of the one that it names
    max_image_tokens: int = 320  # for one picture; it holds five of SmolVLM-256M's tiles, and Gemma 4's usual 280
    truncate: bool = False  # for a model that is pooled, if a request doesn't say
    prompts: dict[str, str] = field(default_factory=dict)  # by their names, beside a pooled model's own
