"""These are the body and the reply of POST /v1/completions."""

from collections import Counter
from typing import cast

from pydantic import Field, StrictInt

from kobento.engine.errors import InvalidRequest
from kobento.engine.requests import Delta, Infill, Logprob, Request, Usage
from kobento.protocol.api import Reply
from kobento.protocol.fields import Json, ListOf, example
from kobento.protocol.openai.body import OpenAIBody
from kobento.protocol.openai.reply import ChoicesReply, token_text

PATH = "/v1/completions"
DEFAULTS = {"max_tokens": 16}


class CompletionBody(OpenAIBody):
    model_config = example(prompt="A bento is", max_tokens=16)

    prompt: str | ListOf[StrictInt] | ListOf[str] | ListOf[ListOf[StrictInt]]
    suffix: str = Field("", description="The text after the gap that the answer is to fill.")
    echo: bool = False
    logprobs: int | None = None

    def request(self) -> Request:
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int]], [self.prompt] if is_single else self.prompt)
        if self.suffix and self.echo:
            raise InvalidRequest("Give echo or suffix, not both.", "suffix")
        shared = self.shared_fields()
        return Request(
            prompts=prompts,
            infill=Infill(self.suffix) if self.suffix else None,
            route=PATH,
            route_defaults=DEFAULTS,
            echo=self.echo,
            logprobs=self.logprobs,
            **shared,
        )

    def reply(self, model: str, usage: Usage) -> Reply:
        return _CompletionReply(model, usage, self.stream_options.include_usage)


class _CompletionReply(ChoicesReply):
    def __init__(self, model: str, usage: Usage, streams_usage: bool) -> None:
        super().__init__("cmpl", "text_completion", model, usage, streams_usage)
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def _whole_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        return {"index": delta.choice, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _streamed_choices(self, delta: Delta) -> list[Json]:
        return [self._whole_choice(delta)] if delta.text or delta.logprobs or delta.finish_reason else []

    def _logprobs(self, delta: Delta) -> Json:
        offsets = []
        for entry in delta.logprobs:
            offsets.append(self._offsets[delta.choice])
            # A token counts the characters that it begins. In UTF-8, every byte begins one except 10xxxxxx.
            self._offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in entry.token)
        return {
            "tokens": [token_text(entry.token) for entry in delta.logprobs],
            "token_logprobs": [entry.logprob for entry in delta.logprobs],
            "top_logprobs": [_alternatives(entry) for entry in delta.logprobs],
            "text_offset": offsets,
        }


def _alternatives(entry: Logprob) -> dict[str, float] | None:
    """Returns the log-probabilities of the likeliest tokens at a position, by their text.

    The token itself is always among them. Where two are spelled alike, the likelier one stands.
    """
    if entry.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for token, logprob in (*entry.top, (entry.token, entry.logprob)):
        alternatives.setdefault(token_text(token), logprob)
    return alternatives
