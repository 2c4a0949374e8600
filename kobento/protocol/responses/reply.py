"""This module shapes an answer as a response, whole or as events, and stores it for later requests."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Usage
from kobento.protocol.api import new_id
from kobento.protocol.blocks import Block, BlockReply
from kobento.protocol.errors import openai_error
from kobento.protocol.fields import Json
from kobento.protocol.responses.body import ResponsesBody, stored
from kobento.protocol.responses.items import ITEMS, Item
from kobento.protocol.responses.store import ResponseStore
from kobento.protocol.tools import CustomInput

# The fields of a request that its response repeats.
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
}
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(
        self, body: ResponsesBody, conversation: list[Item], store: ResponseStore, model: str, usage: Usage
    ) -> None:
        super().__init__()
        self._conversation = conversation
        self._store = store
        self._usage = usage
        self._targets = body.toolbox(conversation).targets
        self._custom_inputs: dict[int, CustomInput] = {}  # by the index of a custom tool's call
        self._numbers = itertools.count()
        self._head: Json = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= body.model_dump(include=_ECHOED) | {"error": None, "incomplete_details": None}
        self._head |= body.model_dump(include={"text", "tool_choice", "tools"}, by_alias=True, exclude_none=True)

    def opening(self, choices: int) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | {"status": "in_progress", "output": [], "usage": None})

    def keep_alive(self) -> Json:
        """Returns the response so far. Codex's timeout counts only events, so a comment would not do."""
        output = list(map(self._item, self._blocks))
        if output:
            output[-1]["status"] = "in_progress"
        return self._event(
            "in_progress", response=self._head | {"status": "in_progress", "output": output, "usage": None}
        )

    def _opened(self, block: Block) -> Iterator[Json]:
        if block.kind == "call" and self._targets[block.name].is_custom:
            self._custom_inputs[block.index] = CustomInput()
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if custom := self._custom_inputs.get(block.index):
            text = custom.add(text)
        if text:
            yield self._text_event(block, "delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if block.index in self._custom_inputs:
            yield self._text_event(block, "done", input=item["input"])
        elif block.kind == "call":
            yield self._text_event(block, "done", name=item["name"], arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finished(self, last: Delta) -> Iterator[Json]:
        response = self._result(last)
        if response["store"]:
            output = ITEMS.validate_python(response["output"])
            for item in output:
                self._store.put("item", item.id, stored([item]))
            self._store.put("response", response["id"], stored(self._conversation + output))
        yield self._event(response["status"], response=response)

    def _result(self, last: Delta) -> Json:
        if last.finish_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed")

    def failure(self, error: RequestError) -> Iterator[Json]:
        """Yields an error event and then the failed response. The SDK raises on an event that has `error`."""
        detail = openai_error(error)["error"]
        yield detail | {"type": "error", "sequence_number": next(self._numbers), "error": detail}
        yield self._event("failed", response=self._response("failed", error=detail | {"code": "server_error"}))

    def _response(self, status: str, **details: Any) -> Json:
        usage = {
            "input_tokens": self._usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._usage.reasoning_tokens},
            "total_tokens": self._usage.total_tokens,
        }
        return self._head | {"status": status, "output": list(map(self._item, self._blocks)), "usage": usage, **details}

    def _text_event(self, block: Block, stage: str, **fields: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        name = "custom_tool_call_input" if block.index in self._custom_inputs else _EVENT_NAMES[block.kind]
        return self._event(f"{name}.{stage}", **_place(block), **fields, **logprobs)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> Json:
        head = {"id": _id(block), "status": "incomplete" if block.cut_off else "completed"}
        if block.kind == "thinking":
            return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return head | {"type": "message", "role": "assistant", "content": [_part(block)]}
        target = self._targets[block.name]
        head |= {"call_id": f"call{block.key}", "name": target.name}
        if target.namespace:
            head["namespace"] = target.namespace
        if custom := self._custom_inputs.get(block.index):
            return head | {"type": "custom_tool_call", "input": custom.text}
        return head | {"type": "function_call", "arguments": block.text}


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _place(block: Block) -> Json:
    """Returns the fields by which an event says which block it is about."""
    if block.kind == "call":
        return {"item_id": _id(block), "output_index": block.index}
    return {"item_id": _id(block), "output_index": block.index, "content_index": 0}


def _id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.key
