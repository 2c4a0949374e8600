"""A chat template, which gets messages in the shape that it reads and may lose none of them."""

import json
from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.message_formats import MessageFormat, call_formats_of, message_formats
from kobento.engine.inputs.chat.template_source import TemplateSource
from kobento.engine.inputs.chat.tool_prompts import with_calls_as_text, with_result_as_text
from kobento.engine.inputs.chat.tracing import Trace
from kobento.engine.inputs.chat.turns import rewrites
from kobento.engine.outputs.response_formats import response_format
from kobento.engine.requests import Message
from kobento.engine.structured.call_formats import JSON_CALLS
from kobento.engine.structured.markers import any_of

# Samples, on which a template shows what it does.
QUESTION: list[Message] = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER: Message = {"role": "assistant", "content": "It is Paris"}
INSTRUCTED = [{"role": "system", "content": "Answer in one line."}, *QUESTION]
DIALOGUE = [*QUESTION, ANSWER, {"role": "user", "content": "And of Peru?"}]
_CALL_NAME = "probe_function"
_FUNCTION = {"name": _CALL_NAME, "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ARGUMENTS = {"probe_key": "probe_value"}
_CALL = {"id": "probecall", "type": "function", "function": {"name": _CALL_NAME, "arguments": _ARGUMENTS}}
_CALLED = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]

_CUT = "59264073180462"  # stands where a continued message ends, so that no template trims the space before it


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str, *, is_for_tools: bool = False) -> None:
        self.text = text
        self.is_for_tools = is_for_tools  # it may loop over `tools` without asking whether there are any
        self._tokenizer = tokenizer
        self._source = TemplateSource(text)
        self._control_tokens = any_of(_control_tokens(tokenizer, self._source))

        self.shape = self._best_format()
        call_shape = next(filter(self._writes_calls, call_formats_of(self.shape)), None)
        has_calls = response_format(tokenizer, text).has_calls
        self.has_own_tools = has_calls and _CALL_NAME in self.sample(QUESTION, tools=_TOOLS)
        self.writes_calls = call_shape is not None
        if self.has_own_tools and call_shape:
            self.shape = call_shape
        self._call_gap = "\n" if f"{JSON_CALLS.opening}\n" in self._source.literals else ""

    def prompt(self, messages: list[Message], /, **options: Any) -> str:
        """The messages are changed no more than the template needs. Their control tokens come marked as text."""
        if not self.has_own_tools:
            messages = [with_calls_as_text(with_result_as_text(message)) for message in messages]
        trace = Trace(self._source)
        marked_messages = trace.mark_messages(messages, "continue_final_message" in options)
        marked_options = options = self._as_text(options)
        if self.has_own_tools and "tools" in options:
            marked_options = options | {"tools": trace.mark_tools(options["tools"])}
        for plain, marked in zip(self._rewrites(messages), self._rewrites(marked_messages), strict=True):
            try:
                prompt = self.render(plain, **options)
            except Exception as error:  # a template is a program, and can raise anything
                cause = "refuses these messages: " + str(error).partition("\n")[0][:200]
                continue
            if not (lost := trace.lost(prompt, self.sample(marked, **marked_options))):
                return prompt
            cause = f"leaves out all or part of {lost}, so the model would never see it."
        raise InvalidRequest(f"The model's chat template {cause}", "messages")

    def takes(self, messages: list[Message], shape: MessageFormat | None = None) -> bool:
        """As they are, and with nothing lost."""
        trace = Trace(self._source)
        prompt = self.sample(messages, shape)
        marked_prompt = self.sample(trace.mark_messages(messages), shape)
        prints_parts = "'type': 'text'" in prompt
        return not prints_parts and not trace.lost(prompt, marked_prompt)

    def render(
        self,
        messages: list[Message],
        shape: MessageFormat | None = None,
        /,
        continue_final_message: bool = False,
        **options: Any,
    ) -> str:
        if continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT}]
        options.setdefault("add_generation_prompt", not continue_final_message)
        options.setdefault("tools", [] if self.is_for_tools else None)
        shaped = list(map((shape or self.shape).of, messages))
        text = self._tokenizer.apply_chat_template(shaped, chat_template=self.text, tokenize=False, **options)
        if continue_final_message and _CUT not in text:
            raise ValueError("it leaves out the message that is to be continued.")
        return text.rpartition(_CUT)[0] if continue_final_message else text

    def sample(self, messages: list[Message], shape: MessageFormat | None = None, /, **options: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, shape, **options)
        except Exception:
            return ""

    def _best_format(self) -> MessageFormat:
        """The first that takes every sample, or else the one that takes the most basic ones."""
        tried = []
        for shape in message_formats(self._source):
            taken = [self.takes(messages, shape) for messages in (QUESTION, DIALOGUE, INSTRUCTED)]
            if all(taken):
                return shape
            tried.append((taken, shape))
        return max(tried, key=lambda trial: trial[0])[1]

    def _writes_calls(self, shape: MessageFormat) -> bool:
        """With the name and the arguments, and those neither as Python prints them nor encoded twice."""
        text = self.sample(_CALLED, shape, tools=_TOOLS)
        named = text.count(_CALL_NAME) > self.sample(QUESTION, shape, tools=_TOOLS).count(_CALL_NAME)
        garbled = (str(_ARGUMENTS), json.dumps(json.dumps(_ARGUMENTS)))
        return named and _ARGUMENTS["probe_key"] in text and not any(form in text for form in garbled)

    def _rewrites(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Calls are written after the control tokens are marked, so their tags are the tokens that the model knows."""
        messages = self._as_text(messages)
        if not self.writes_calls:
            messages = [with_calls_as_text(message, self._call_gap) for message in messages]
        return rewrites(messages, self._call_gap)

    def _as_text(self, value: Any) -> Any:
        """transformers' own marking passes over keys, and a call's arguments may have any."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        return mark_control_tokens(value, self._control_tokens)


def _control_tokens(tokenizer: Any, source: TemplateSource) -> set[str]:
    """The special tokens, and the other added tokens that the tokenizer lists or else that the template writes."""
    listed = source.literals if tokenizer.chat_control_tokens is None else tokenizer.chat_control_tokens
    added = tokenizer.added_tokens_decoder.values()
    return {token.content for token in added if token.special or (token.content.strip() and token.content in listed)}
