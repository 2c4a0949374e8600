"""This module writes the answers of a chat's last turn."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing

from kobento.engine.errors import RequestError
from kobento.engine.requests import Request
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation
from kobento.protocol.conversation import user_turn
from kobento.server.access_log import log_request
from kobento.server.ui.preferences import Preferences
from kobento.server.ui.transcript import Answer, Turn

_FEWEST_TIMED_TOKENS = 9  # a step that checks guesses draws up to eight at once


class Reply:
    """A reply is a turn whose answers `write` fills in.

    The chat has not changed until the reply is `accepted`, so a refusal loses nothing.
    """

    def __init__(self, earlier: list[Turn], turn: Turn, answers: list[Answer]) -> None:
        """The `answers` are some of the turn's, and each goes on from the tokens that it has."""
        self.earlier = earlier
        self.turn = turn
        self.answers = answers
        self.accepted = False
        self._generations: list[Generation] = []

    @property
    def is_waiting(self) -> bool:
        return not any(generation.has_token for generation in self._generations)

    async def write(
        self, engine: AsyncEngine, chosen: Preferences, as_code: Callable[[Request], dict[str, str]]
    ) -> None:
        """Generates the answers, and raises RequestError if one is refused or fails. Cancelling it stops the work."""
        start = time.perf_counter()
        options = await chosen.options(engine) | {"seed": secrets.randbits(31)}
        with ExitStack() as running:
            running.callback(log_request, "page", start, self._generations)
            for answer in self.answers:
                engine.find(answer.model, exactly=True)  # no other model can go on from its tokens
                *system, question = user_turn(self.turn.question, chosen.system_prompt.strip())
                history = [message for turn in self.earlier for message in turn.messages(answer.model)]
                so_far = [token for token, _, _ in answer.tokens]
                request = Request(
                    messages=[*system, *history, question],
                    model=answer.model,
                    options=options,
                    logprobs=0,
                    answer_so_far=so_far,
                )
                generation = running.enter_context(await engine.submit(request))
                self._generations.append(generation)
                details = {"Prompt": await _prompt(engine, request)}
                if not so_far:
                    details |= as_code(request)
                answer.details |= details
            self.accepted = True
            errors = await asyncio.gather(*map(_follow, self._generations, self.answers))
        for error in errors:
            if error:
                raise error


async def _prompt(engine: AsyncEngine, request: Request) -> str:
    """Returns the prompt as the model sees it. The request has just been submitted, so it holds its model in memory."""
    model = engine.find(request.model).model
    assert model
    inputs = model.inputs
    return await engine.preparer.run(request.size, lambda: inputs.detokenize(inputs.tokenize_chat(request)))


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
                if reason := deltas[-1].finish_reason:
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
