"""Decides what the answers to a request may hold, and so which grammars and which of the two parsers they get.

`TemplateParser` wraps transformers' response parser. It reads a chat's answers if the model's format is described only
by its tokenizer's `response_template`, and no grammar is needed. `KnownFormatParser` reads all the others.

transformers' parser can't serve for the formats that Kobento knows:

- It gives a call's name and arguments only once the call has closed. They could not be streamed, and a call that
  `max_tokens` cuts off would be lost.
- It knows no grammar, so it ends a call at the first closing tag, even one within a string argument.
- It needs a `response_template`, which a tokenizer need not have and which a raw completion doesn't follow.

Nor can `KnownFormatParser` serve for a `response_template`. It knows only literal tags, in the order of thinking, text
and calls, and it reads a call by relying on a `CallFormat`'s grammar. A template may have regexes for tags, any fields
in any order, and its own content parsers and transforms, for which there is no grammar.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kobento.engine import limits
from kobento.engine.outputs.detokenizer import Detokenizer
from kobento.engine.outputs.parsers import AnswerPlan, Calls, KnownFormatParser, OutputParser
from kobento.engine.outputs.response_formats import ResponseFormat
from kobento.engine.outputs.template_parser import TemplateParser
from kobento.engine.requests import Request
from kobento.engine.structured.call_formats import JSON_CALLS
from kobento.engine.structured.grammar import Thinking
from kobento.engine.structured.guide import answer_guide, call_guide
from kobento.engine.structured.token_bytes import TokenBytes

_TAIL_TOKENS = 32  # enough for any tag that a prompt ends with


@dataclass(frozen=True)
class AnswerPlanner:
    """Chooses the parser and compiles the grammars for each request to one model."""

    tokenizer: Any
    tokens: TokenBytes
    format: ResponseFormat
    has_own_tools: bool
    any_word: list[int]  # the tokens of some word, after which a tokenizer keeps a text's first space
    always_continues: bool  # whether every answer goes on from the last message's text

    def parser_factory(self, request: Request, prompt: list[int]) -> Callable[[], OutputParser]:
        """Returns a function that makes a parser for each of the request's choices.

        Raises InvalidRequest for a constraint that can't be enforced.
        """
        is_chat = request.prompts is None
        continues = not is_chat or request.continue_final_message or self.always_continues
        constrained = bool(request.constraint or (request.tools and request.tools.required))

        def detokenizer() -> Detokenizer:
            return Detokenizer(self.tokenizer.backend_tokenizer, self.any_word if continues or constrained else [])

        template = self.format.template
        if template and is_chat and not constrained and (self.has_own_tools or not request.tools):
            if not request.tools:
                fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
                template = template | {"fields": fields}
            options = {"prefix": prompt, "tools": request.tools and request.tools.functions, "token_ids": True}
            new_response_parser = self.tokenizer.get_response_parser
            return lambda: TemplateParser(new_response_parser(template, **options), detokenizer(), request.tools)

        thinking, after_thinking = self._thinking(request, prompt, constrained) if is_chat else (None, False)
        calls = self._calls(request)
        opening = partial(calls.format.opening_rule, calls.schemas) if calls else None
        constraint = None if request.tools and request.tools.required else request.constraint
        guide = answer_guide(self.tokens, constraint, opening, thinking) if constrained else None
        plan = AnswerPlan(
            self.tokens.markers, guide=guide, thinking=thinking, calls=calls, after_thinking=after_thinking
        )
        return lambda: KnownFormatParser(plan, detokenizer())

    def _calls(self, request: Request) -> Calls | None:
        tools = request.tools
        if not tools:
            return None
        call_format = self.format.calls or JSON_CALLS
        max_calls = limits.CALLS if tools.parallel and not tools.only else 1
        guide, schemas = call_guide(self.tokens, tools, call_format)
        openings = {self.tokens.markers.flagged(text): head for text, head in call_format.openings(schemas).items()}
        return Calls(call_format, openings, guide, schemas, max_calls)

    def _thinking(self, request: Request, prompt: list[int], constrained: bool) -> tuple[Thinking | None, bool]:
        """Returns the thinking that may come, if any, and whether the prompt has just ended some."""
        if not self.format.thinking:
            return None, False
        opening, closing = self.format.thinking
        if request.continue_final_message:
            said = request.messages[-1]["content"]
            begun = said.rfind(opening.strip()) > said.rfind(closing)
            thinking = Thinking(opening, closing, begun) if begun or not (said or constrained) else None
            return thinking, False
        tail = self.tokenizer.backend_tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
        begun = tail.endswith(opening.strip())
        asked_for = request.template_options.get("enable_thinking") and not tail.endswith(closing)
        may_think = begun or asked_for or not constrained
        thinking = Thinking(opening, closing, begun) if may_think else None
        after_thinking = tail.endswith(closing) and not constrained
        return thinking, after_thinking
