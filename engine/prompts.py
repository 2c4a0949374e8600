"""Messages to prompt ids, through the model's own chat template."""

import threading
from typing import Any, Protocol

from jinja2 import TemplateError

from engine.errors import InvalidRequest
from engine.requests import Message
from engine.specs import HUMAN_FORMAT
from runners import juliagpt


class Prompter(Protocol):
    stop: tuple[str, ...]  # strings that end the model's turn

    def encode(self, messages: list[Message]) -> list[int]: ...


class JuliaGPTPrompter:
    """The model continues the last message."""

    stop: tuple[str, ...] = ()

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._config = tokenizer, config

    def encode(self, messages: list[Message]) -> list[int]:
        if not messages or not messages[-1]["content"].strip():
            raise InvalidRequest("No content in messages", "messages")
        return juliagpt.encode_prompt(messages[-1]["content"], self._tokenizer, self._config)


class ChatPrompter:
    """Control-token text in a message stays text, and a prompt starts with one BOS if the model uses one."""

    def __init__(self, tokenizer: Any, template: str | None = None, system_prompt: str | None = None) -> None:
        self._tokenizer, self._system_prompt = tokenizer, system_prompt
        self.template = None if template == HUMAN_FORMAT else template or _own_template(tokenizer)
        self.stop: tuple[str, ...] = () if self.template else ("\nHuman:",)
        self.bos = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        self._lock = threading.Lock()  # each call sets a flag on the shared tokenizer

    def encode(self, messages: list[Message]) -> list[int]:
        if not messages:
            raise InvalidRequest("messages must hold at least one message.", "messages")
        if self._system_prompt and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        with self._lock:
            ids = self._through_template(messages) if self.template else self._as_text(_human_format(messages))
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        if not ids:
            raise InvalidRequest("The messages make an empty prompt.", "messages")
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def _as_text(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def _through_template(self, messages: list[Message]) -> list[int]:
        """The messages are changed no more than the template needs."""
        forms = (messages, _alternating(messages, keep_system=True))
        fitting = next(filter(self.accepts, forms), None) or _alternating(messages, keep_system=False)
        try:
            ids: list[int] = self.render(
                fitting, return_dict=False, sanitize_control_tokens=True, tokenizer_kwargs={"verbose": False}
            )
        except TemplateError as error:
            raise InvalidRequest(f"The model's chat template refuses these messages: {error}", "messages") from error
        return ids

    def render(self, messages: list[Message], add_generation_prompt: bool = True, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self.template, add_generation_prompt=add_generation_prompt, **options
        )

    def accepts(self, messages: list[Message]) -> bool:
        """Some templates raise on a role, and some leave it out. Many cut the thinking from earlier answers."""
        try:
            text = self.render(messages, tokenize=False)
        except TemplateError:
            return False
        return all(message["content"].strip() in text for message in messages if message["role"] != "assistant")

    def turn_end_id(self) -> int | None:
        """The special token that the template writes after an answer, whether or not a config lists it."""
        turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "The answer"}]
        if not self.template or not self.accepts(turns):
            return None
        tail = self.render(turns, add_generation_prompt=False, tokenize=False).rpartition("The answer")[2].lstrip()
        added = self._tokenizer.added_tokens_decoder.items()
        return next((token_id for token_id, token in added if token.special and tail.startswith(token.content)), None)


def _own_template(tokenizer: Any) -> str | None:
    return tokenizer.get_chat_template() if tokenizer.chat_template else None


def _alternating(messages: list[Message], *, keep_system: bool) -> list[Message]:
    """At most one system turn, then user and assistant in turn, user first. No text is lost."""
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    turns = [{"role": "user", "content": "" if keep_system else system}]
    for message in messages:
        if message["role"] != "system":
            role = "assistant" if message["role"] == "assistant" else "user"
            if role != turns[-1]["role"]:
                turns.append({"role": role, "content": ""})
            turns[-1]["content"] = "\n\n".join(filter(None, (turns[-1]["content"], message["content"])))
    return [{"role": "system", "content": system}, *turns] if keep_system and system else turns


def _human_format(messages: list[Message]) -> str:
    labels = {"system": "{}\n\n", "user": "Human: {}\n", "assistant": "Assistant: {}\n"}
    turns = _alternating(messages, keep_system=True)
    return "".join(labels[turn["role"]].format(turn["content"]) for turn in turns) + "Assistant:"
