"""Holds a JuliaGPT's rules, which are those of the server that it was first published with.

It has no chat format and no end token, its options are clamped and not refused, and its context slides.
"""

import re
from typing import Any

from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.base import ProcessorSetup
from kobento.engine.inputs.chat.prompts import Prompter
from kobento.engine.inputs.processor import InputProcessor, Ranges
from kobento.engine.outputs.response_formats import ResponseFormat
from kobento.engine.requests import Options, Request

EMPTY_PROMPT = 0  # the id that stands for a prompt with no known character
DEFAULTS = {"max_tokens": 200, "temperature": 0.8, "top_k": 20, "top_p": 1.0, "repetition_penalty": 1.3, "n": 1}
TEMPERATURES = 0.01, 2


class JuliaGPTPrompter:
    """Makes a prompt of the last message alone, which the model continues."""

    template: str | None = None
    stop: tuple[str, ...] = ()
    response_format = ResponseFormat()
    has_own_tools = False

    def __init__(self, tokenizer: Any, lowercase: bool) -> None:
        self._tokenizer = tokenizer
        self._lowercase = lowercase

    def encode(self, request: Request, placeholder: int | None = None) -> list[int]:
        text = request.messages[-1]["content"].strip() if request.messages else ""
        if not text:
            raise InvalidRequest("No content in messages", "messages")
        return self.encode_text(text)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the text's ids. Characters outside the vocabulary are dropped."""
        text = text.lower() if self._lowercase else text
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        if not ids and add_special_tokens:
            return [EMPTY_PROMPT]
        return ids

    def encode_plain(self, text: str, control_tokens: re.Pattern[str]) -> list[int]:
        return self.encode_text(text, add_special_tokens=False)


class JuliaGPTProcessor(InputProcessor):
    always_continues = True

    @property
    def clamped_ranges(self) -> Ranges:
        return {
            "max_tokens": (1, self.context),
            "top_k": (1, self.vocab_size),
            "repetition_penalty": (1, 3),
            "n": (1, 4),
        }

    def _prompter_and_end_ids(self, setup: ProcessorSetup) -> tuple[Prompter, frozenset[int]]:
        settings = setup.plan.checkpoint.juliagpt
        assert settings is not None
        return JuliaGPTPrompter(self.tokenizer, settings["lowercase"]), frozenset()

    def _options(self, request: Request) -> Options:
        """Returns the options, clamped to their ranges. A 0 takes the default, except that temperature 0 is greedy."""
        options = DEFAULTS | self._defaults | request.options
        for name, (lowest, highest) in self.clamped_ranges.items():
            value = options[name] or self._defaults.get(name) or DEFAULTS[name]
            options[name] = min(max(value, lowest), highest)
        if options["temperature"] != 0:
            lowest, highest = TEMPERATURES
            options["temperature"] = min(max(options["temperature"], lowest), highest)
        if (request.prompts is not None or request.warms_cache) and request.options.get("max_tokens") == 0:
            options["max_tokens"] = 0  # a prompt that is only scored or cached
        return options

    def _answer_length(self, request: Request, prompt: list[int], max_tokens: int) -> int:
        """Returns `max_tokens`, since the context slides. But a prompt that is scored must fit in the context."""
        is_scored = request.echo and request.logprobs is not None
        if is_scored and len(prompt) > self.context:
            raise self._too_long(request, prompt)
        return max_tokens
