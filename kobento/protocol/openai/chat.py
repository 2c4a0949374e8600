"""These are the body and the reply of POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from pydantic import Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Delta, Logprob, Request, Tools, Usage
from kobento.protocol.api import Reply, new_id
from kobento.protocol.conversation import Messages, user_turn
from kobento.protocol.fields import Body, Json, ListOf, example
from kobento.protocol.openai.body import OpenAIBody
from kobento.protocol.openai.reply import ChoicesReply, token_text
from kobento.protocol.tools import Function, FunctionName, offered_tools, refuse_other_tools

PATH = "/v1/chat/completions"
DEFAULTS = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.95}


class Tool(Body):
    """This is a tool, or the choice of one, which has only its name."""

    type: str = "function"
    function: Function | None = None

    def checked(self) -> Function:
        """Returns the tool's function, and raises InvalidRequest if it is another kind of tool or has none."""
        refuse_other_tools(self.type)
        if not self.function:
            raise InvalidRequest("A tool needs a `function` object, with its name inside.", "tools")
        return self.function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[Tool]


class ToolChoice(Tool):
    allowed_tools: AllowedTools | None = None


class ChatFields(Body):
    """These are the fields of a chat that make its prompt."""

    messages: Messages = Field([])
    tools: ListOf[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: ListOf[Function] = Field([], description="The older form of `tools`.")
    function_call: Literal["none", "auto"] | FunctionName = "auto"
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None

    def chat_request(self, **others: Any) -> Request:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise InvalidRequest(
                "add_generation_prompt can be false only with continue_final_message.", "add_generation_prompt"
            )
        return Request(
            [message.for_engine() for message in self.messages],
            tools=self._tools(),
            template_options=effort_options(self.reasoning_effort) | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            **others,
        )

    def _tools(self) -> Tools | None:
        if self.tools and self.functions:
            raise InvalidRequest("Give tools or functions, not both.", "functions")
        if self.functions:
            if isinstance(self.function_call, str):
                return offered_tools(self.functions, self.function_call, parallel=False)
            return offered_tools(self.functions, only=self.function_call.name)
        offered = partial(offered_tools, [tool.checked() for tool in self.tools], parallel=self.parallel_tool_calls)
        choice = self.tool_choice
        if isinstance(choice, str):
            return offered("required" if choice == "any" else choice)
        if allowed := choice.allowed_tools:
            return offered(allowed.mode, allowed={tool.checked().name for tool in allowed.tools})
        return offered(only=choice.checked().name)


class ChatCompletionBody(ChatFields, OpenAIBody):
    model_config = example(messages=user_turn("What is a bento?"), max_tokens=64)

    logprobs: bool = False
    top_logprobs: int = 0

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs `logprobs: true`.", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return self.chat_request(route=PATH, route_defaults=DEFAULTS, logprobs=logprobs, **self.shared_fields())

    def reply(self, model: str, usage: Usage) -> Reply:
        return _ChatReply(self, model, usage)


def effort_options(effort: str | None) -> Json:
    """Returns the chat template's options for a reasoning effort."""
    if not effort:
        return {}
    if effort == "none":
        return {"reasoning_effort": effort, "enable_thinking": False}
    return {"reasoning_effort": effort}


class _ChatReply(ChoicesReply):
    def __init__(self, body: ChatCompletionBody, model: str, usage: Usage) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model, usage, body.stream_options.include_usage)
        self._with_logprobs = body.logprobs
        self._older_calls = bool(body.functions)  # the client has used `functions`, so it expects `function_call`
        self._calls: Counter[int] = Counter()  # how many calls each choice has begun

    def _whole_choice(self, answer: Delta) -> Json:
        message = {"role": "assistant", "content": None if answer.tool_calls else ""} | self._parts(
            answer, numbered=False
        )
        logprobs = _logprobs(answer.logprobs) if self._with_logprobs else None
        return {"index": answer.choice, "message": message, "logprobs": logprobs, "finish_reason": self._reason(answer)}

    def opening(self, choices: int) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        return [self._chunk({"index": index, "delta": role, "finish_reason": None}) for index in range(choices)]

    def _streamed_choices(self, delta: Delta) -> Iterator[Json]:
        parts = self._parts(delta, numbered=True)
        if parts or delta.logprobs:
            logprobs = {"logprobs": _logprobs(delta.logprobs)} if delta.logprobs else {}
            yield {"index": delta.choice, "delta": parts, **logprobs, "finish_reason": None}
        if delta.finish_reason:
            yield {"index": delta.choice, "delta": {}, "finish_reason": self._reason(delta)}

    def _reason(self, delta: Delta) -> str | None:
        return "function_call" if self._older_calls and delta.finish_reason == "tool_calls" else delta.finish_reason

    def _parts(self, delta: Delta, numbered: bool) -> Json:
        """Returns the delta's text, thinking and calls as a message's fields. A stream's calls are `numbered`."""
        parts: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            parts["reasoning"] = parts["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            if call.name:  # only the first piece of a call has its name
                self._calls[delta.choice] += 1
                function = {"name": call.name, "arguments": call.arguments}
            else:
                function = {"arguments": call.arguments}
            if self._older_calls:
                parts["function_call"] = function
            else:
                index: Json = {"index": self._calls[delta.choice] - 1} if numbered else {}
                head = {"id": new_id("call"), "type": "function"} if call.name else {}
                parts.setdefault("tool_calls", []).append(index | head | {"function": function})
        return parts


def _logprobs(logprobs: list[Logprob]) -> Json:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

    content = []
    for drawn in logprobs:
        alternatives = [entry(token, logprob) for token, logprob in drawn.top]
        content.append(entry(drawn.token, drawn.logprob) | {"top_logprobs": alternatives})
    return {"content": content}
