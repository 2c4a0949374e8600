"""A Request becomes a Job. Everything that can be wrong with it is found here, before its answer starts."""

import json
from dataclasses import replace
from functools import partial

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest, WrongKind
from kobento.engine.generation.choices import Choice, GenerationJob
from kobento.engine.inputs.base import BaseProcessor, ProcessorSetup
from kobento.engine.inputs.chat.prompts import ChatPrompter, Prompter
from kobento.engine.inputs.generation_config import generation_defaults, listed_end_ids, read_json_files, suppressed_ids
from kobento.engine.inputs.infill import infill_format
from kobento.engine.inputs.pictures.sight import Sight
from kobento.engine.outputs.plans import AnswerPlanner
from kobento.engine.requests import (
    PICTURE_MARK,
    UNTIL_CONTEXT_ENDS,
    AnyRequest,
    Infill,
    Message,
    Options,
    Request,
    SamplingParams,
    Usage,
)
from kobento.engine.scheduling.sequences import Pictures
from kobento.engine.structured.guide import answer_guide

Ranges = dict[str, tuple[float, float]]  # the lowest and highest values of some sampling options


class InputProcessor(BaseProcessor):
    """Prepares the requests of a model that generates, with its rules for prompts and its defaults."""

    always_continues = False  # whether an answer goes on from the last message's text, and is no turn of its own

    def __init__(self, setup: ProcessorSetup) -> None:
        super().__init__(setup)
        files = read_json_files(setup.plan.checkpoint, setup.adapter_folder)
        self._defaults = setup.spec.defaults
        self._generation_defaults = generation_defaults(files)
        self._suppressed_ids = suppressed_ids(files, self.vocab_size)
        self.listed_end_ids = listed_end_ids(files, self.tokenizer)
        self.prompter, self.end_ids = self._prompter_and_end_ids(setup)
        response_format = self.prompter.response_format
        self._token_bytes = self._vocabulary.token_bytes(self.vocab_size, self.end_ids, response_format.tags)
        self._infill_format = infill_format(self.tokenizer, self.vocab_size, self.prompter.encode_plain)
        self._blindness = setup.blindness
        # A method of this processor would make a cycle, which keeps the tower after its model is unloaded.
        encode_bare = partial(self.prompter.encode_text, add_special_tokens=False)
        self._sight = Sight(setup, encode_bare) if setup.tower else None
        any_word = encode_bare("a")
        self._planner = AnswerPlanner(
            self.tokenizer,
            self._token_bytes,
            response_format,
            self.prompter.has_own_tools,
            any_word,
            self.always_continues,
        )

    @property
    def clamped_ranges(self) -> Ranges:
        """The ranges of the options whose values are clamped. Any other option is refused if it is out of range."""
        return {}

    def _prompter_and_end_ids(self, setup: ProcessorSetup) -> tuple[Prompter, frozenset[int]]:
        prompter = ChatPrompter(self.tokenizer, setup.spec.chat_template, setup.spec.system_prompt)
        ends = self.listed_end_ids | {prompter.turn_end_id()}
        return prompter, frozenset(token for token in ends if token is not None and 0 <= token < self.vocab_size)

    def _options(self, request: Request) -> Options:
        """Returns the request's options over the model's settings, the route's defaults and the generation config."""
        return self._generation_defaults | request.route_defaults | self._defaults | request.options

    def prepare(self, request: AnyRequest) -> GenerationJob:
        if not isinstance(request, Request):
            raise WrongKind(self._name, self._kind, request.kind)
        sampling = self.sampling(request)
        self._check_sizes(request, sampling)
        asked, pictures = self._prompts(request)
        prompts = [prompt + request.answer_so_far for prompt in asked]
        lengths = [self._answer_length(request, prompt, sampling.max_tokens) for prompt in prompts]
        prompt_tokens = sum(map(len, prompts))
        output_tokens = sum(lengths)
        if request.echo:
            output_tokens += prompt_tokens
        entries = sampling.n * output_tokens * (1 + (request.logprobs or 0))
        limits.check("max_tokens", entries, limits.OUTPUT_ENTRIES, "output tokens over all choices and alternatives")

        sampling = replace(sampling, min_tokens=min(sampling.min_tokens, sampling.max_tokens))
        end_ids = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            end_ids |= self.end_ids
            if request.infill and self._infill_format:
                end_ids |= self._infill_format.end_ids
        job = GenerationJob(
            usage=Usage(prompt_tokens),
            sampling=sampling,
            end_ids=end_ids,
            context=self.context,
            logprobs=request.logprobs,
            token_bytes=self._token_bytes,
            adapter=self.adapter,
            text_only=request.text_only,
            cache_salt=request.cache_salt,
            pictures=pictures,
            suppressed_ids=self._suppressed_ids,
        )
        job.special_stops = self._vocabulary.special_tokens_in(sampling.stop)
        if request.constraint and sampling.stop:
            job.text_guide = answer_guide(self._token_bytes, request.constraint, None, None)
        new_parser = self._planner.parser_factory(request, asked[0])
        for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            # The prompt's first turn ends with its first end token.
            first_turn = next((count for count, token in enumerate(prompt, 1) if token in self.end_ids), 0)
            for _ in range(sampling.n):
                index = len(job.unfinished)
                choice = Choice(job, index, prompt, max_tokens=length, parser=new_parser(), first_turn=first_turn)
                job.unfinished.append(choice)
                if request.echo and request.prompts:
                    given = request.prompts[number]
                    choice.echo(given if isinstance(given, str) else self.detokenize(prompt))
                elif request.answer_so_far:
                    choice.resume(request.answer_so_far)
        return job

    def sampling(self, request: Request) -> SamplingParams:
        """Returns the request's checked sampling options, with the defaults filled in."""
        options = self._options(request)
        if options.get("max_tokens") == UNTIL_CONTEXT_ENDS:
            options["max_tokens"] = min(self.context, limits.MAX_TOKENS)
        if request.prompts is None:
            options["stop"] = (*options.get("stop", ()), *self.prompter.stop)
            if options.get("max_tokens", 1) < 1 and not request.warms_cache:
                raise InvalidRequest("max_tokens must be at least 1, or -1 for no limit.", "max_tokens")
        sampling = SamplingParams(**options)
        if request.constraint and request.constraint.kind == "json":  # a stop string would cut the JSON short
            sampling = replace(sampling, stop=())
        self._check_ids("logit_bias", list(sampling.logit_bias))
        self._check_ids("stop_token_ids", list(sampling.stop_token_ids))
        return sampling

    def _check_sizes(self, request: Request, sampling: SamplingParams) -> None:
        self._check_chat(request)
        limits.check("prompt", len(request.prompts or ()), limits.PROMPTS)
        limits.check("n", sampling.n * len(request.prompts or ()), limits.ALL_CHOICES, "choices over all prompts")
        if not 0 <= (request.logprobs or 0) <= limits.TOP_LOGPROBS:
            field = "top_logprobs" if request.prompts is None else "logprobs"
            raise InvalidRequest(f"{field} must be from 0 to the limit of {limits.TOP_LOGPROBS}.", field)
        for prompt in request.prompts or ():
            if isinstance(prompt, str):
                self.check_characters("prompt", len(prompt))
            elif len(prompt) > limits.prompt_characters(self.context):
                raise self._too_long(request, prompt)

    def _prompts(self, request: Request) -> tuple[list[list[int]], Pictures | None]:
        """Returns the checked ids of each prompt, and any pictures. A conversation makes one prompt."""
        pictures = None
        if request.prompts is None:
            chat_prompt, pictures = self._chat_prompt(request)
            prompts = [chat_prompt]
        elif request.infill:
            prompts = self._infill_prompts(request, request.prompts, request.infill)
        else:
            prompts = [
                self.prompter.encode_text(given) if isinstance(given, str) else given for given in request.prompts
            ]
        if not prompts or not all(prompts):
            raise InvalidRequest(f"{_prompt_field(request)} must make at least one token.", _prompt_field(request))
        for prompt in (*prompts, request.answer_so_far):
            self._check_ids(_prompt_field(request), prompt)
        return prompts, pictures

    def _chat_prompt(self, request: Request) -> tuple[list[int], Pictures | None]:
        if not request.pictures:
            return self.prompter.encode(request), None
        if not self._sight:
            messages = [self._without_pictures(message) for message in request.messages]
            return self.prompter.encode(replace(request, messages=messages)), None
        prompt = self.prompter.encode(request, self._sight.placeholder)
        return self._sight.show(prompt, request.pictures, request.cache_salt)

    def _without_pictures(self, message: Message) -> Message:
        """Returns a message for a model that can't see, or raises InvalidRequest if a user has shown it a picture.

        A tool's picture is only mentioned, since to refuse it would end the agent's loop.
        """
        text = message["content"]
        for picture in message.get("pictures", ()):
            if message["role"] != "tool":
                raise InvalidRequest(
                    f"A content part of type {picture.part_type!r} is not supported: the model {self._name!r} can't "
                    f"see pictures, as {self._blindness}.",
                    "messages",
                )
            text = text.replace(PICTURE_MARK, f"[A part of type {picture.part_type} was left out.]", 1)
        return message | {"content": text}

    def _infill_prompts(self, request: Request, prefixes: list[str | list[int]], infill: Infill) -> list[list[int]]:
        """Returns a prompt for each prefix, which asks for the text between that and the suffix."""
        infilling = self._infill_format
        if not infilling:
            raise InvalidRequest(
                f"The model {self._name!r} has no fill-in-the-middle tokens, so it can't write towards a text that "
                "follows. Use a model that has them, such as Granite 4 or Qwen, or a plain completion.",
                "suffix",
            )
        limits.check("input_extra", len(infill.other_files), limits.PROMPTS)
        self.check_characters("prompt", infill.characters)
        before, after = infilling.frame(infill)
        before = self.prompter.encode_text("") + before  # which is the BOS, if the model uses one
        if len(before) + len(after) > self.context:  # found now, since every prompt gets a copy of them
            raise self._too_long(request, before + after)
        return [before + (infilling.encode(given) if isinstance(given, str) else given) + after for given in prefixes]

    def _answer_length(self, request: Request, prompt: list[int], max_tokens: int) -> int:
        """Returns the most tokens that an answer to this prompt may have."""
        if len(prompt) + min(1, max_tokens) > self.context:
            raise self._too_long(request, prompt)
        return min(max_tokens, self.context - len(prompt))

    def _too_long(self, request: Request, prompt: list[int]) -> ContextExceeded:
        return ContextExceeded(
            f"This model's maximum context length is {self.context} tokens, but the prompt has {len(prompt)} "
            "tokens, which leaves no room for an answer. Shorten it.",
            _prompt_field(request),
        )

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.prompter.encode_text(text, add_special_tokens)

    def tokenize_chat(self, request: Request) -> list[int]:
        """Returns the ids of a conversation's prompt, which may be longer than the context."""
        self._check_chat(request)
        prompt, _ = self._chat_prompt(request)
        return prompt

    def _check_chat(self, request: Request) -> None:
        """Raises if the messages, the tools or the constraint are past their limits."""
        messages = request.messages
        if request.tools:
            limits.check("tools", len(request.tools.functions), limits.TOOLS)
            limits.check("tools", len(json.dumps(request.tools.functions)), limits.SCHEMA_CHARACTERS, "characters")
        if constraint := request.constraint:
            limits.check(constraint.field, len(json.dumps(constraint.value)), limits.SCHEMA_CHARACTERS, "characters")
        limits.check("messages", len(messages), limits.MESSAGES)
        characters = sum(len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in messages)
        self.check_characters("messages", characters)


def _prompt_field(request: Request) -> str:
    return "messages" if request.prompts is None else "prompt"
