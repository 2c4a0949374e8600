"""A chat template gets messages in the format that it reads, and may lose none of them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.message_formats import MessageFormat, message_formats, variants_for_calls
from kobento.engine.inputs.chat.template_source import TemplateSource
from kobento.engine.inputs.chat.tool_prompts import with_calls_as_text, with_result_as_text
from kobento.engine.inputs.chat.tracing import Trace
from kobento.engine.inputs.chat.turns import rewrites
from kobento.engine.outputs.response_formats import response_format
from kobento.engine.requests import Message
from kobento.engine.structured.call_formats import JSON_CALLS, CallFormat, JsonCalls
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
_CALL = {"id": "call_probe", "type": "function", "function": {"name": _CALL_NAME, "arguments": _ARGUMENTS}}
_CALLED = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_ANSWERED = [*_CALLED, {"role": "tool", "content": "probe_result", "tool_call_id": _CALL["id"]}]

_CUT = "59264073180462"  # stands where a continued message ends, so that no template trims the space before it


class ChatTemplate:
    """Wraps a Jinja template, and finds out by trials which message format it reads and what it does with tools."""

    def __init__(self, tokenizer: Any, text: str, *, is_for_tools: bool = False) -> None:
        self.text = text
        self.is_for_tools = is_for_tools  # it may loop over `tools` without asking whether there are any
        self._tokenizer = tokenizer
        self._source = TemplateSource(text)
        found = response_format(tokenizer, text)
        self._control_tokens = any_of(_control_tokens(tokenizer, self._source, found.calls))

        self.message_format = self._best_format()
        format_with_tools = self._format_with_tools() if found.has_calls else None
        self.has_own_tools = format_with_tools is not None
        self.message_format = format_with_tools or self.message_format
        self.writes_calls = any(map(self._writes_calls, variants_for_calls(self.message_format)))
        # Kobento writes a conversation's earlier calls in this format, if the template can't write them itself.
        self._call_format: CallFormat = (self.has_own_tools and found.calls) or JSON_CALLS
        breaks_line_after_tag = f"{JSON_CALLS.opening}\n" in self._source.literals
        if self.has_own_tools and self._call_format is JSON_CALLS and breaks_line_after_tag:
            self._call_format = JsonCalls(gap="\n")

    def prompt(
        self, messages: list[Message], has_the_pictures: Callable[[str], bool] = lambda _: True, /, **options: Any
    ) -> str:
        """Returns the prompt for the messages, or raises InvalidRequest if the template refuses or loses any.

        The messages are changed no more than the template needs. Their control tokens come marked as text.
        """
        if not self.has_own_tools:
            messages = [with_calls_as_text(with_result_as_text(message)) for message in messages]
        trace = Trace(self._source)
        marked_messages = trace.mark_messages(messages, continued="continue_final_message" in options)
        options = self._as_text(options)
        marked_options = options
        if self.has_own_tools and "tools" in options:
            marked_options = options | {"tools": trace.mark_tools(options["tools"])}
        for plain, marked in zip(self._rewrites(messages), self._rewrites(marked_messages), strict=True):
            try:
                prompt = self.render(plain, **options)
            except Exception as error:  # a template is a program, and can raise anything
                cause = "refuses these messages: " + str(error).partition("\n")[0][:200]
                continue
            lost = trace.lost(prompt, self.sample(marked, **marked_options))
            if lost:
                cause = f"leaves out all or part of {lost}, so the model would never see it."
            elif has_the_pictures(prompt):
                return prompt
            else:
                cause = "leaves out a picture, so the model would never see it."
        raise InvalidRequest(f"The model's chat template {cause}", "messages")

    def takes(self, messages: list[Message], message_format: MessageFormat | None = None) -> bool:
        """Whether the template renders the messages as they are, and with nothing lost."""
        trace = Trace(self._source)
        prompt = self.sample(messages, message_format)
        marked_prompt = self.sample(trace.mark_messages(messages), message_format)
        prints_parts = "'type': 'text'" in prompt
        return not prints_parts and not trace.lost(prompt, marked_prompt)

    def render(
        self,
        messages: list[Message],
        message_format: MessageFormat | None = None,
        /,
        continue_final_message: bool = False,
        **options: Any,
    ) -> str:
        """Returns the template's text for the messages, without checking that they are all in it."""
        if continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT}]
        options.setdefault("add_generation_prompt", not continue_final_message)
        options.setdefault("tools", [] if self.is_for_tools else None)
        message_format = message_format or self.message_format
        formatted = message_format.of(messages, options["tools"])
        text = self._tokenizer.apply_chat_template(formatted, chat_template=self.text, tokenize=False, **options)
        if continue_final_message and _CUT not in text:
            raise ValueError("it leaves out the message that is to be continued.")
        return text.rpartition(_CUT)[0] if continue_final_message else text

    def sample(self, messages: list[Message], message_format: MessageFormat | None = None, /, **options: Any) -> str:
        """Returns what `render` does, or an empty string if the template refuses."""
        try:
            return self.render(messages, message_format, **options)
        except Exception:
            return ""

    def _best_format(self) -> MessageFormat:
        """Returns the first format in which every sample is taken, or else the one that takes the most basic ones."""
        tried = []
        for message_format in message_formats(self._source):
            taken = [self.takes(messages, message_format) for messages in (QUESTION, DIALOGUE, INSTRUCTED)]
            if all(taken):
                return message_format
            tried.append((taken, message_format))
        _, best = max(tried, key=lambda trial: trial[0])
        return best

    def _format_with_tools(self) -> MessageFormat | None:
        """Returns the format in which the template lists tools and takes their results, or None if it lists none."""
        for message_format in (self.message_format, replace(self.message_format, tools_in_system=True)):
            if _CALL_NAME in self.sample(QUESTION, message_format, tools=_TOOLS):
                with_calls = next(filter(self._writes_calls, variants_for_calls(message_format)), message_format)
                named = replace(with_calls, named_results=True)
                needs_names = not self.takes(_ANSWERED, with_calls) and self.takes(_ANSWERED, named)
                return named if needs_names else with_calls
        return None

    def _writes_calls(self, message_format: MessageFormat) -> bool:
        """Whether the template writes a call's name and arguments, when it gets them in this format.

        The arguments must be neither as Python prints them nor encoded twice.
        """
        text = self.sample(_CALLED, message_format, tools=_TOOLS)
        without_call = self.sample(QUESTION, message_format, tools=_TOOLS)
        named = text.count(_CALL_NAME) > without_call.count(_CALL_NAME)
        garbled = (str(_ARGUMENTS), json.dumps(json.dumps(_ARGUMENTS)))
        return named and _ARGUMENTS["probe_key"] in text and not any(form in text for form in garbled)

    def _rewrites(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Returns the versions of the conversation to try, the least changed first.

        Calls are written after the control tokens are marked, so their tags are the tokens that the model knows.
        """
        messages = self._as_text(messages)
        if not self.writes_calls:
            messages = [with_calls_as_text(message, self._call_format) for message in messages]
        return rewrites(messages, self._call_format)

    def _as_text(self, value: Any) -> Any:
        """Returns the value with the control tokens in all its strings marked as text, also in keys.

        transformers' own marking passes over keys, and a call's arguments may have any.
        """
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        return mark_control_tokens(value, self._control_tokens)


def _control_tokens(tokenizer: Any, source: TemplateSource, calls: CallFormat | None) -> set[str]:
    """Returns the special tokens, and the other added tokens that count as control tokens.

    Those are the ones that the tokenizer lists, or without such a list, the ones that the template or a call writes.
    """
    written = "\0".join([source.literals, calls.opening, calls.closing]) if calls else source.literals
    listed = written if tokenizer.chat_control_tokens is None else tokenizer.chat_control_tokens
    added = tokenizer.added_tokens_decoder.values()
    return {token.content for token in added if token.special or (token.content.strip() and token.content in listed)}
