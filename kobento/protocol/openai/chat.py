"""POST /v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Delta, Logprob, Request, Tools, Usage
from kobento.protocol.fields import Body, ListOf, Messages, example, user_turn
from kobento.protocol.openai.body import OpenAIBody
from kobento.protocol.openai.reply import Json, Reply, token_text

PATH = "/v1/chat/completions"
DEFAULTS = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.95}


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=128)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatCompletionBody(OpenAIBody):
    model_config = example(messages=user_turn("What is a bento?"), max_tokens=64)

    messages: Messages = Field([])
    logprobs: bool = False
    top_logprobs: int = 0
    tools: ListOf[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    functions: ListOf[Function] = Field([], description="The older form of `tools`.")
    function_call: Literal["none", "auto"] | FunctionName = "auto"
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs `logprobs: true`.", "top_logprobs")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise InvalidRequest(
                "add_generation_prompt can be false only with continue_final_message.", "add_generation_prompt"
            )
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return Request(
            [message.for_engine() for message in self.messages],
            route=PATH,
            route_defaults=DEFAULTS,
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=self._tools(),
            template_options=effort | thinking | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            **self.shared_fields(),
        )

    def reply(self, model: str, usage: Usage) -> Reply:
        return _ChatReply(self, self.model or model, usage)

    def _tools(self) -> Tools | None:
        if self.tools and self.functions:
            raise InvalidRequest("Give tools or functions, not both.", "functions")
        functions = self.functions or [tool.function for tool in self.tools]
        choice = self.function_call if self.functions else self.tool_choice
        named = choice.function if isinstance(choice, NamedTool) else choice
        only = named.name if isinstance(named, FunctionName) else None
        names = [f.name for f in functions]
        if len(set(names)) < len(names):
            raise InvalidRequest("Two tools have the same name.", "tools")
        if (only and only not in names) or (choice == "required" and not names):
            raise InvalidRequest("tool_choice asks for a function that is not in tools.", "tool_choice")
        if choice == "none" or not functions:
            return None
        described = [function.model_dump(exclude_none=True) for function in functions]
        return Tools(described, choice != "auto", only, self.parallel_tool_calls and not self.functions)


class _ChatReply(Reply):
    def __init__(self, body: ChatCompletionBody, model: str, usage: Usage) -> None:
        super().__init__("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model, usage)
        self._with_logprobs = body.logprobs
        self._older_calls = bool(body.functions)
        self._calls: Counter[int] = Counter()  # so far, by choice

    def _whole_choice(self, answer: Delta) -> Json:
        message = {"role": "assistant", "content": None if answer.tool_calls else ""} | self._parts(answer, False)
        logprobs = _logprobs(answer.logprobs) if self._with_logprobs else None
        return {"index": answer.choice, "message": message, "logprobs": logprobs, "finish_reason": self._reason(answer)}

    def first_chunks(self, choices: int) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        return [self._chunk({"index": index, "delta": role, "finish_reason": None}) for index in range(choices)]

    def _streamed_choices(self, delta: Delta) -> Iterator[Json]:
        if (parts := self._parts(delta, True)) or delta.logprobs:
            logprobs = {"logprobs": _logprobs(delta.logprobs)} if delta.logprobs else {}
            yield {"index": delta.choice, "delta": parts, **logprobs, "finish_reason": None}
        if delta.finish_reason:
            yield {"index": delta.choice, "delta": {}, "finish_reason": self._reason(delta)}

    def _reason(self, delta: Delta) -> str | None:
        return "function_call" if self._older_calls and delta.finish_reason == "tool_calls" else delta.finish_reason

    def _parts(self, delta: Delta, numbered: bool) -> Json:
        parts: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            parts["reasoning"] = parts["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            index = {"index": self._calls[delta.choice]} if numbered else {}
            self._calls[delta.choice] += 1
            if self._older_calls:
                parts["function_call"] = function
            else:
                entry = {**index, "id": call_id(), "type": "function", "function": function}
                parts.setdefault("tool_calls", []).append(entry)
        return parts


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _logprobs(logprobs: list[Logprob]) -> Json:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

    return {
        "content": [entry(e.token, e.logprob) | {"top_logprobs": [entry(*other) for other in e.top]} for e in logprobs]
    }
