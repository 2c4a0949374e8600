"""These classes describe the replies that the routes build as plain dictionaries, for the OpenAPI document alone.

The tests check real replies against them, with tests/server/documented.py.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field

Json = dict[str, Any]


class OpenAIProblem(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None = Field(description="The field that is at fault.")
    code: str


class OpenAIError(BaseModel):
    error: OpenAIProblem


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem


class MethodError(BaseModel):
    error: str
    detail: list[Json] | None = Field(None, description="If some fields are invalid, BentoML lists them here.")


class DetailError(BaseModel):
    detail: str


class FieldProblem(BaseModel):
    type: str
    loc: list[str | int]
    msg: str


class FieldErrors(BaseModel):
    detail: list[FieldProblem]


class CachedTokens(BaseModel):
    cached_tokens: int


class ChoicesUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: ChoicesUsage


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = Field("", description="What a thinking model wrote before its answer.")
    reasoning_content: str = Field("", description="The same as `reasoning`.")
    tool_calls: list[Json] = Field([], description="Each has an `id`, a `type`, and its `function` or `custom`.")
    function_call: Json = Field({}, description="The call, for a request that gave `functions`.")


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: Json | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: Json | None
    finish_reason: Literal["stop", "length"]


class TextCompletion(_Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class OutputPart(BaseModel, extra="allow"):
    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(BaseModel, extra="allow"):
    """A call has a `call_id`, a `name`, and its `arguments` or `input`, in place of `content`."""

    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    status: Literal["completed", "incomplete"]
    content: list[OutputPart] = []


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(BaseModel, extra="allow"):
    """A response also repeats its request's settings, such as `instructions` and `tools`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: ResponseUsage
    incomplete_details: dict[str, str] | None


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class MessageUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class AnthropicMessage(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class Infilled(BaseModel):
    index: int
    content: str
    stop: bool
    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    truncated: bool
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="A string is float32 in base64.")


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: PoolingUsage


class Relevance(BaseModel):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] = {}


class Ranking(BaseModel):
    id: str
    model: str
    results: list[Relevance]
    usage: PoolingUsage


class Labelled(BaseModel):
    index: int
    label: str
    labels: list[str]
    probs: list[float]
    num_classes: int


class Classified(BaseModel):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Labelled]
    usage: PoolingUsage


class Tokenized(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(BaseModel):
    prompt: str


class CountedTokens(BaseModel):
    input_tokens: int


class TokenizerInfo(BaseModel):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    vocab_size: int


class ChatAnswer(BaseModel):
    response: str


class GeneratedText(BaseModel):
    generated_text: str
    completion_tokens: int
    latency_ms: float
    model: str


class Health(BaseModel):
    status: Literal["ok", "stopping", "failed"]
    model: str
    device: str
    dtype: str


class Summary(BaseModel, extra="allow"):
    """A JuliaGPT's summary also describes the model."""

    name: str
    version: str
    status: Literal["online"]
    endpoints: dict[str, str] | list[str]
