"""Messages to prompt ids, through the model's own chat template."""

import inspect
import threading
from typing import Any, Protocol

from jinja2 import TemplateSyntaxError

from kobento.engine.errors import InvalidRequest
from kobento.engine.outputs.response_formats import response_template
from kobento.engine.requests import Message, Request
from kobento.engine.specs import HUMAN_FORMAT
from kobento.engine.structured.tool_calls import as_plain_turn, with_descriptions
from kobento.errors import ModelError
from kobento.runners import juliagpt

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Prompter(Protocol):
    template: str | None
    stop: tuple[str, ...]  # strings that end the model's turn
    response_template: dict[str, Any] | None  # how its answers set off thinking and tool calls
    has_own_tools: bool

    def encode(self, request: Request) -> list[int]:
        """Its messages."""

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]: ...


class JuliaGPTPrompter:
    """The model continues the last message."""

    template: str | None = None
    stop: tuple[str, ...] = ()
    response_template: dict[str, Any] | None = None
    has_own_tools = False

    def __init__(self, tokenizer: Any, lowercase: bool) -> None:
        self._tokenizer = tokenizer
        self._lowercase = lowercase

    def encode(self, request: Request) -> list[int]:
        if not request.messages or not (text := request.messages[-1]["content"].strip()):
            raise InvalidRequest("No content in messages", "messages")
        return self.encode_text(text)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return juliagpt.encode(text, self._tokenizer, self._lowercase) or [juliagpt.EMPTY_PROMPT] * add_special_tokens


class ChatPrompter:
    """Control-token text in a message stays text, and a prompt starts with one BOS if the model uses one."""

    def __init__(self, tokenizer: Any, template: str | None = None, system_prompt: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._lock = threading.Lock()  # each call sets a flag on the shared tokenizer
        own = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self.template: str | None = None if template == HUMAN_FORMAT else template or own
        self.stop: tuple[str, ...] = () if self.template else ("\nHuman:",)
        self.bos = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []

        answer_start = self._text(QUESTION).removeprefix(self._text(QUESTION, add_generation_prompt=False))
        self.response_template = response_template(tokenizer, self.template, answer_start) if self.template else None
        probe: dict[str, Any] = {
            "name": "probe_function",
            "description": "A probe.",
            "parameters": {"type": "object", "properties": {}},
        }
        shows_tools = probe["name"] in self._text(QUESTION, tools=[{"type": "function", "function": probe}])
        self.has_own_tools = shows_tools and "tool_calls" in (self.response_template or {}).get("fields", ())

    def encode(self, request: Request) -> list[int]:
        messages = request.messages
        options = self._template_options(request)
        if not messages:
            raise InvalidRequest("messages must hold at least one message.", "messages")
        if self._system_prompt and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if request.tools and uses_own_tools(self, request):
            options["tools"] = [{"type": "function", "function": function} for function in request.tools.functions]
        elif request.tools:
            messages = with_descriptions(messages, request.tools.functions)
        if not self.has_own_tools:
            messages = [as_plain_turn(message) for message in messages]
        if self.template:
            return self._with_one_bos(self._through_template(messages, options))
        text = _human_format(messages)
        text = text.removesuffix("\nAssistant:") if request.continue_final_message else text
        return self._with_one_bos(self._ids(text, split_special_tokens=True))

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._with_one_bos(self._ids(text)) if add_special_tokens else self._ids(text)

    def _ids(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def _template_options(self, request: Request) -> dict[str, Any]:
        reserved = request.template_options.keys() & inspect.signature(self._tokenizer.apply_chat_template).parameters
        if reserved:
            raise InvalidRequest(f"chat_template_kwargs can't set {min(reserved)}.", "chat_template_kwargs")
        options = dict(request.template_options)
        if request.constraint or (request.tools and request.tools.required):
            options.setdefault("enable_thinking", False)  # the grammar holds from the first token
        if request.continue_final_message:
            if not request.messages or request.messages[-1]["role"] != "assistant":
                raise InvalidRequest(
                    "To continue it, the last message must be the assistant's.", "continue_final_message"
                )
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        return options

    def _through_template(self, messages: list[Message], options: dict[str, Any]) -> list[int]:
        """The messages are changed no more than the template needs."""
        if not self.accepts(messages, **options):
            kept = _alternating(messages, keep_system=True)
            messages = kept if self.accepts(kept, **options) else _alternating(messages, keep_system=False)
        try:
            with self._lock:
                options |= {"sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
                return self.render(messages, return_dict=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            reason = str(error).partition("\n")[0][:200]
            raise InvalidRequest(f"The model's chat template refuses these messages: {reason}", "messages") from error

    def render(self, messages: list[Message], /, **options: Any) -> Any:
        options = {"add_generation_prompt": True} | options
        return self._tokenizer.apply_chat_template(messages, chat_template=self.template, **options)

    def _text(self, messages: list[Message], /, **options: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tokenize=False, **options)
        except Exception:
            return ""

    def accepts(self, messages: list[Message], /, **options: Any) -> bool:
        """Some templates raise on a role, and some leave it out. Many rewrite answers and tool results."""
        text = self._text(messages, **options)
        said = (message["content"].strip() for message in messages if message["role"] in ("system", "user"))
        return bool(text) and all(content in text for content in said)

    def check_syntax(self) -> None:
        try:
            self.render(QUESTION, tokenize=False)
        except TemplateSyntaxError as error:
            raise ModelError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error}") from error
        except Exception:  # there is none, or it wants other messages
            return

    def turn_end_id(self) -> int | None:
        """The special token that the template writes after an answer, whether or not a config lists it."""
        text = self._text([*QUESTION, {"role": "assistant", "content": "It is Paris"}], add_generation_prompt=False)
        _, found, tail = text.rpartition("It is Paris")
        special = {
            token.content: token_id for token_id, token in self._tokenizer.added_tokens_decoder.items() if token.special
        }
        return next((special[name] for name in special if found and tail.lstrip().startswith(name)), None)


def uses_own_tools(prompter: Prompter, request: Request) -> bool:
    """With a constraint beside them, one grammar must cover both, and it knows only Kobento's format."""
    return prompter.has_own_tools and not request.constraint


def _alternating(messages: list[Message], *, keep_system: bool) -> list[Message]:
    """At most one system turn, then user and assistant in turn, user first. No text is lost."""
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    turns = [("user", [] if keep_system else [system])]
    for message in map(as_plain_turn, messages):
        if message["role"] not in ("system", turns[-1][0]):
            turns.append((message["role"], []))
        if message["role"] != "system":
            turns[-1][1].append(message["content"])
    merged = [{"role": role, "content": "\n\n".join(filter(None, texts))} for role, texts in turns]
    return [{"role": "system", "content": system}, *merged] if keep_system and system else merged


def _human_format(messages: list[Message]) -> str:
    labels = {"system": "{}\n\n", "user": "Human: {}\n", "assistant": "Assistant: {}\n"}
    turns = _alternating(messages, keep_system=True)
    return "".join(labels[turn["role"]].format(turn["content"]) for turn in turns) + "Assistant:"
