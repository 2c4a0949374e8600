"""This module writes the answers of a chat's last turn."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest, RequestError
from kobento.engine.requests import Message, Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation
from kobento.protocol.conversation import ChatMessage
from kobento.server.access_log import log_request
from kobento.server.ui.preferences import Preferences
from kobento.server.ui.transcript import Answer, Settings, Turn

AsCode = Callable[[Request], dict[str, str]]  # gives a request as pieces of code, by title

_FEWEST_TIMED_TOKENS = 9  # for a rate to be shown, since one step that checks guesses may give eight at once


class Reply:
    """A reply is a turn whose answers `write` fills in.

    The chat has not changed until the reply is `accepted`, so a refusal loses nothing.
    """

    def __init__(self, earlier: list[Turn], turn: Turn, answers: list[Answer], urls: dict[str, str]) -> None:
        """The `answers` are some of the turn's, and each goes on from the tokens that it has.

        `urls` has the chat's pictures, by their names.
        """
        self._urls = urls
        self.earlier = earlier
        self.turn = turn
        self.answers = answers
        self.accepted = False
        self._generations: list[Generation] = []

    @property
    def is_waiting(self) -> bool:
        """Whether there is nothing to show yet. One model may have begun while the other is still loading."""
        return not (self.accepted and any(generation.has_token for generation in self._generations))

    async def write(self, engine: AsyncEngine, chosen: Preferences, as_code: AsCode) -> None:
        """Generates the answers, and raises RequestError if one is refused or fails. Cancelling it stops the work."""
        start = time.perf_counter()
        seed = secrets.randbits(31)
        # These come first, since reading the sliders may load a model that has no room beside a running one.
        settings = [await chosen.settings(engine, answer.model, seed) for answer in self.answers]
        with ExitStack() as running:
            running.callback(log_request, "page", start, self._generations)
            for answer, current in zip(self.answers, settings, strict=True):
                if not answer.tokens:
                    answer.settings = answer.settings or current
                written = self._request(answer, current)
                request = replace(written, messages=list(map(self._for_engine, written.messages)))
                generation = running.enter_context(await self._submit(engine, request))
                self._generations.append(generation)
                answer.details = await _details(engine, request, written, as_code if answer.settings else None)
            self.accepted = True
            errors = await asyncio.gather(*map(_follow, self._generations, self.answers))
        for error in errors:
            if error:
                raise error

    def _request(self, answer: Answer, current: Settings) -> Request:
        """Returns the request for an answer, with its messages as a client writes them.

        An answer that is continued keeps the settings that it began with, except for Max tokens.
        """
        settings = answer.settings or current
        system = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
        history = [message for turn in self.earlier for message in turn.messages(answer.model)]
        return Request(
            messages=[*system, *history, self.turn.asked()],
            model=answer.model,
            options=settings.options | {"max_tokens": current.options["max_tokens"]},
            logprobs=0,
            answer_so_far=[token for token, _, _ in answer.tokens],
        )

    def _for_engine(self, message: Message) -> Message:
        """Returns the message with each picture in the place of its name."""
        if isinstance(message["content"], str):
            return message
        *named, words = message["content"]
        if any(part["path"] not in self._urls for part in named):
            raise InvalidRequest("A picture of this chat is no longer in the browser. Press Clear to start a new chat.")
        parts = [{"type": "image", "image": self._urls[part["path"]]} for part in named]
        return ChatMessage.model_validate(message | {"content": [*parts, words]}).for_engine()

    async def _submit(self, engine: AsyncEngine, request: Request) -> Generation:
        """Starts the request. If it is the chat that is too long, and not its last message, the error says so."""
        # Loading comes first, so that it is no part of the time to the first token.
        async with engine.admitted(engine.find(request.model, exactly=True)) as model:
            inputs = model.inputs
        try:
            return await engine.submit(request)
        except ContextExceeded:
            if not (self.earlier or request.answer_so_far):
                raise
            alone = replace(request, messages=request.messages[-1:])
            tokens = await engine.preparer.run(alone.size, partial(inputs.tokenize_chat, alone))
            if len(tokens) >= inputs.context:
                raise
            raise ContextExceeded(
                f"This chat is full: {request.model} can read {inputs.context:,} tokens. "
                "Press Clear to start a new one, or edit an earlier message to go on from there."
            ) from None


async def _details(engine: AsyncEngine, request: Request, written: Request, as_code: AsCode | None) -> dict[str, str]:
    """Returns the prompt as the model saw it and, if one request can give the whole answer, that request as code."""
    model = engine.find(request.model).model
    assert model  # the request has just been submitted, so it holds its model in memory
    inputs = model.inputs

    def prompt() -> str:
        return inputs.detokenize(inputs.tokenize_chat(request)[-inputs.context :])  # a JuliaGPT takes a longer one

    details = {"Prompt": await engine.preparer.run(request.size, prompt)}
    length = len(request.answer_so_far) + request.options["max_tokens"]
    _, longest = inputs.clamped_ranges.get("max_tokens", (1, limits.MAX_TOKENS))
    if as_code and length <= longest:
        details |= as_code(replace(written, options=request.options | {"max_tokens": length}))
    return details


async def _follow(generation: Generation, answer: Answer) -> RequestError | None:
    """Fills the answer in as its tokens arrive, and returns the error that ended it, if any."""
    answer.end = "interrupted"
    # These start empty even for a resumed answer, because its generation repeats what it had.
    text = ""
    thinking = ""
    try:
        async with aclosing(generation.deltas()) as stream:
            async for deltas in stream:
                text += "".join(delta.text for delta in deltas)
                thinking += "".join(delta.reasoning for delta in deltas)
                answer.text = text
                answer.thinking = thinking
                for delta in deltas:
                    for drawn in delta.logprobs:
                        probability = float(f"{math.exp(drawn.logprob or 0):.3g}")
                        answer.tokens.append((drawn.id, drawn.token.decode("latin-1"), probability))
                answer.speed = _speed(generation, len(answer.tokens))
                if deltas[-1].filled_context:
                    answer.end = "full"
                elif reason := deltas[-1].finish_reason:
                    answer.end = "length" if reason == "length" else "whole"
    except asyncio.CancelledError:
        if answer.end == "interrupted":
            answer.end = "stopped"
        raise
    except RequestError as error:
        answer.end = "failed"
        return error
    return None


def _speed(generation: Generation, tokens: int) -> str:
    """Returns the line under an answer, with its length, its rate and the wait for its first token."""
    parts = ["1 token" if tokens == 1 else f"{tokens:,} tokens"]
    if generation.usage.completion_tokens >= _FEWEST_TIMED_TOKENS and (seconds := generation.seconds_per_token):
        decimals = 0 if seconds < 0.1 else 1
        parts.append(f"{1 / seconds:,.{decimals}f} tokens/s")
    milliseconds = (generation.seconds_to_first_token or 0) * 1e3
    parts.append(f"first token in {milliseconds:,.0f} ms")
    return " · ".join(parts)
