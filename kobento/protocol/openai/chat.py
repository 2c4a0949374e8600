"""These are the body and the reply of POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from pydantic import Field

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Delta, Logprob, Request, ToolCall, Tools, Usage
from kobento.protocol.api import Reply, new_id
from kobento.protocol.conversation import Messages, user_turn
from kobento.protocol.fields import Body, Json, ListOf, example
from kobento.protocol.openai.body import OpenAIBody
from kobento.protocol.openai.reply import ChoicesReply, token_text
from kobento.protocol.tools import (
    CustomInput,
    Function,
    FunctionName,
    Grammar,
    custom_function,
    hosted_tool_error,
    offered_tools,
)

PATH = "/v1/chat/completions"
DEFAULTS = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.95}


class CustomFormat(Body):
    grammar: Grammar = Grammar()


class CustomTool(FunctionName):
    description: str | None = None
    format: CustomFormat = CustomFormat()


class Tool(Body):
    """This is a tool, or the choice of one, which has only its name."""

    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether it is a tool that the API's own host would run. One that is only mistyped still has a definition."""
        return self.type not in ("function", "custom") and not (self.function or self.custom)

    def checked(self) -> Function:
        """Returns the function that the tool is or stands for, and raises InvalidRequest if there is none."""
        if self.type == "function" and self.function:
            return self.function
        if self.type == "custom" and self.custom:
            return custom_function(self.custom.name, self.custom.description, self.custom.format.grammar)
        if self.is_hosted:
            raise hosted_tool_error(self.type)
        raise InvalidRequest(
            "A tool of type `function` needs a `function` object, with its name inside, and likewise for `custom`.",
            "tools",
        )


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
        functions = [tool.checked() for tool in self.tools if not tool.is_hosted]
        hosted = [tool.type for tool in self.tools if tool.is_hosted]
        offered = partial(offered_tools, functions, parallel=self.parallel_tool_calls, hosted=hosted)
        choice = self.tool_choice
        if isinstance(choice, str):
            return offered("required" if choice == "any" else choice)
        if allowed := choice.allowed_tools:
            return offered(allowed.mode, allowed={tool.checked().name for tool in allowed.tools if not tool.is_hosted})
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
        self._custom_names = {tool.checked().name for tool in body.tools if tool.type == "custom"}
        self._custom_inputs: dict[int, CustomInput] = {}  # of each choice whose last call is a custom tool's

    def _whole_choice(self, answer: Delta) -> Json:
        without_text = {"role": "assistant", "content": None if answer.tool_calls else ""}
        message = without_text | self._parts(answer, numbered=False)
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
            kind, piece = self._call_piece(delta.choice, call)
            if self._older_calls:
                parts["function_call"] = piece
            else:
                index: Json = {"index": self._calls[delta.choice] - 1} if numbered else {}
                head = {"id": new_id("call"), "type": kind} if call.name else {}
                parts.setdefault("tool_calls", []).append(index | head | {kind: piece})
        return parts

    def _call_piece(self, choice: int, call: ToolCall) -> tuple[str, Json]:
        """Returns the type of a call, and the fields for this piece of it. Only the first piece has the name."""
        name = {}
        if call.name:
            name = {"name": call.name}
            self._calls[choice] += 1
            self._custom_inputs.pop(choice, None)
            if call.name in self._custom_names:
                self._custom_inputs[choice] = CustomInput()
        if custom := self._custom_inputs.get(choice):
            return "custom", name | {"input": custom.add(call.arguments)}
        return "function", name | {"arguments": call.arguments}


def _logprobs(logprobs: list[Logprob]) -> Json:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

    content = []
    for drawn in logprobs:
        alternatives = [entry(token, logprob) for token, logprob in drawn.top]
        content.append(entry(drawn.token, drawn.logprob) | {"top_logprobs": alternatives})
    return {"content": content}
