"""This module shapes an answer as one of Anthropic's messages, whole or as events."""

from collections.abc import Iterator

from pydantic_core import from_json

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Usage
from kobento.protocol.api import new_id
from kobento.protocol.blocks import Block, BlockReply
from kobento.protocol.errors import anthropic_error
from kobento.protocol.fields import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and the key that holds their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, model: str, usage: Usage, may_be_empty: bool = False) -> None:
        super().__init__(may_be_empty)
        self._usage = usage
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}

    def opening(self, choices: int) -> Iterator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head | unfinished | _usage(Usage(self._usage.prompt_tokens))}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, last: Delta) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(last)} | _usage(self._usage)
        yield {"type": "message_stop"}

    def _result(self, last: Delta) -> Json:
        """Returns the whole message.

        A call that was cut off is left out, as its arguments would have to be an object.
        """
        content = [_content(block) for block in self._blocks if not (block.kind == "call" and block.cut_off)]
        return self._head | {"content": content} | _stop(last) | _usage(self._usage)

    def failure(self, error: RequestError) -> Iterator[Json]:
        yield anthropic_error(error)


def _content(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu{block.key}", "name": block.name, "input": from_json(block.text or "{}")}


def _stop(last: Delta) -> Json:
    reason = _STOP_REASONS[last.finish_reason or "stop"]
    if reason == "max_tokens" and last.filled_context:
        reason = "model_context_window_exceeded"
    if reason == "end_turn" and last.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Returns the token counts. In this API, the input's tokens don't include the cached ones."""
    counts = {"input_tokens": usage.prompt_tokens - usage.cached_tokens, "output_tokens": usage.completion_tokens}
    return {"usage": counts | {"cache_read_input_tokens": usage.cached_tokens, "cache_creation_input_tokens": 0}}
