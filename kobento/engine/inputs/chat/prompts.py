"""Turns messages into prompt ids, through the model's own chat template."""

import inspect
import re
import threading
from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import mark_control_tokens

from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.templates import ANSWER, QUESTION, ChatTemplate
from kobento.engine.inputs.chat.tool_prompts import with_answer_form, with_descriptions
from kobento.engine.inputs.chat.turns import human_format
from kobento.engine.outputs.response_formats import ResponseFormat, response_format
from kobento.engine.requests import Request
from kobento.engine.specs import HUMAN_FORMAT
from kobento.errors import ModelError

# Each encoding sets a flag on its tokenizer, which several prompters may share.
_TOKENIZER_LOCKS: WeakKeyDictionary[Any, threading.Lock] = WeakKeyDictionary()


class Prompter(Protocol):
    template: str | None
    stop: tuple[str, ...]  # strings that end the model's turn
    response_format: ResponseFormat
    has_own_tools: bool

    def encode(self, request: Request, placeholder: int | None = None) -> list[int]:
        """Returns the prompt ids for the request's messages. If `placeholder` is given, it stands for each picture."""

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def encode_plain(self, text: str, control_tokens: re.Pattern[str]) -> list[int]:
        """Returns the ids of the text alone. The control tokens that the pattern finds in it stay text."""


class ChatPrompter:
    """Makes prompts with a model's chat templates, or in the "Human:" format if it has none.

    Control-token text in a message stays text, and a prompt starts with one BOS if the model uses one.
    """

    def __init__(self, tokenizer: Any, template: str | None = None, system_prompt: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._lock = _TOKENIZER_LOCKS.setdefault(tokenizer, threading.Lock())
        adds_bos = self._ids("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.bos = [tokenizer.bos_token_id] if adds_bos else []

        # The first is for chats, and the last for chats with tools.
        self.templates = _templates(tokenizer, template)
        self.template = self.templates[0].text if self.templates else None
        self.stop: tuple[str, ...] = () if self.templates else ("\nHuman:",)
        self.has_own_tools = bool(self.templates) and self.templates[-1].has_own_tools
        texts = "".join(template.text for template in self.templates)
        found = response_format(tokenizer, texts) if texts else ResponseFormat()
        self.response_format = found if self.has_own_tools else replace(found, calls=None)

    def encode(self, request: Request, placeholder: int | None = None) -> list[int]:
        messages = [{key: message[key] for key in message if key != "pictures"} for message in request.messages]
        options = self._template_options(request)
        if not messages:
            raise InvalidRequest("messages must hold at least one message.", "messages")
        if self._system_prompt and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if request.tools and not self.has_own_tools:
            messages = with_descriptions(messages, request.tools.functions)
        if request.tools and request.constraint and not request.tools.required:
            messages = with_answer_form(messages, request.constraint)
        if not self.templates:
            if placeholder is not None:
                raise InvalidRequest(
                    "The model has no chat template, which would say where a picture goes.", "messages"
                )
            text = human_format(messages)
            if request.continue_final_message:
                text = text.removesuffix("\nAssistant:")
            return self._with_one_bos(self._ids(text, split_special_tokens=True))

        template = self._template_for(request)
        if request.tools and (template.is_for_tools or self.has_own_tools):
            options["tools"] = request.tools.wrapped()

        def has_the_pictures(text: str) -> bool:
            if placeholder is None:
                return True
            return self._ids(text, sanitize_control_tokens=True).count(placeholder) == len(request.pictures)

        try:
            text = template.prompt(messages, has_the_pictures, **options)
            return self._with_one_bos(self._ids(text, sanitize_control_tokens=True))
        except (RecursionError, TypeError, ValueError) as error:  # nested too deeply, or no text to the tokenizer
            raise InvalidRequest(f"These messages can't be encoded: {str(error)[:200]}", "messages") from error

    def encode_as_trained(self, request: Request, add_generation_prompt: bool) -> list[int]:
        """Returns the ids of the messages as the bare template writes them.

        Nothing is mended, and a control token in a message is that token. So this is not for a client's text.
        """
        if not self.templates:
            text = human_format(request.messages)
            return self.encode_text(text if add_generation_prompt else text.removesuffix("Assistant:"))
        options = self._template_options(request) | {"add_generation_prompt": add_generation_prompt}
        if request.tools:
            options["tools"] = request.tools.wrapped()
        try:
            return self.encode_text(self._template_for(request).render(request.messages, **options))
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"The model's chat template refuses these messages: {error}", "messages") from error

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._with_one_bos(self._ids(text)) if add_special_tokens else self._ids(text)

    def encode_plain(self, text: str, control_tokens: re.Pattern[str]) -> list[int]:
        return self._ids(mark_control_tokens(text, control_tokens), sanitize_control_tokens=True)

    def _template_for(self, request: Request) -> ChatTemplate:
        return self.templates[-1] if request.tools else self.templates[0]

    def _ids(self, text: str, add_special_tokens: bool = False, **options: bool) -> list[int]:
        stop_if_abandoned()
        with self._lock:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False, **options)

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        """Returns the ids without a repeated BOS at their start, and with one if the model uses one."""
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def _template_options(self, request: Request) -> dict[str, Any]:
        """Returns the options for the template. Raises InvalidRequest if the request's own can't be honoured."""
        reserved = request.template_options.keys() & inspect.signature(self._tokenizer.apply_chat_template).parameters
        if reserved:
            raise InvalidRequest(f"chat_template_kwargs can't set {min(reserved)}.", "chat_template_kwargs")
        options = dict(request.template_options)
        if request.constraint or (request.tools and request.tools.required):
            options.setdefault("enable_thinking", False)
        if request.continue_final_message:
            if not request.messages or request.messages[-1]["role"] != "assistant":
                raise InvalidRequest(
                    "To continue it, the last message must be the assistant's.", "continue_final_message"
                )
            options["continue_final_message"] = True
        return options

    def check_syntax(self) -> None:
        """Raises ModelError if a template is not valid Jinja."""
        for template in self.templates:
            try:
                template.render(QUESTION)
            except TemplateSyntaxError as error:
                where = f"at its line {error.lineno}"
                raise ModelError(f"The chat template is not valid Jinja, {where}: {error}") from error
            except Exception:  # it wants other messages
                continue

    def turn_end_id(self) -> int | None:
        """Returns the special token that the template writes after an answer, whether or not a config lists it."""
        text = self.templates[0].sample([*QUESTION, ANSWER], add_generation_prompt=False) if self.templates else ""
        _, found, tail = text.rpartition(ANSWER["content"])
        special = {
            token.content: token_id for token_id, token in self._tokenizer.added_tokens_decoder.items() if token.special
        }
        if not found:
            return None
        return next((token_id for name, token_id in special.items() if tail.lstrip().startswith(name)), None)


def _templates(tokenizer: Any, setting: str | None) -> list[ChatTemplate]:
    """Returns the template for chats, and then `tool_use` if that is another. A setting replaces both."""
    own = tokenizer.chat_template
    if isinstance(own, dict):
        named = own
    elif own:
        named = {"default": own}
    else:
        named = {}
    if setting == HUMAN_FORMAT:
        named = {}
    elif setting:  # it is the name of one of the model's own templates, or else a template itself
        named = {"default": named.get(setting, setting)}
    for_tools = [ChatTemplate(tokenizer, named["tool_use"], is_for_tools=True)] if "tool_use" in named else []
    if "default" in named:
        return [ChatTemplate(tokenizer, named["default"]), *for_tools]
    others = [ChatTemplate(tokenizer, named[name]) for name in sorted(named.keys() - {"tool_use"})]
    usable = [template for template in others if template.takes(QUESTION)]
    if usable:
        return [usable[0], *for_tools]
    return for_tools or others[:1]
