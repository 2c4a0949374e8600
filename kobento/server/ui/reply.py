"""Writes the answers of a chat's last turn."""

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
    """`write` fills the answers in. The chat has not changed until it is `accepted`, so a refusal loses nothing."""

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
        """Raises RequestError. Cancelling it stops the work."""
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
                    [*system, *history, question], answer.model, options, logprobs=0, answer_so_far=so_far
                )
                self._generations.append(running.enter_context(await engine.submit(request)))
                answer.details |= {"Prompt": await _prompt(engine, request)} | ({} if so_far else as_code(request))
            self.accepted = True
            ends = await asyncio.gather(*map(_follow, self._generations, self.answers))
        if error := next(filter(None, ends), None):
            raise error


async def _prompt(engine: AsyncEngine, request: Request) -> str:
    """The request has just been submitted, so it holds its model in memory."""
    model = engine.find(request.model).model
    assert model
    inputs = model.inputs
    return await engine.preparer.run(request.size, lambda: inputs.detokenize(inputs.tokenize_chat(request)))


async def _follow(generation: Generation, answer: Answer) -> RequestError | None:
    answer.end = "interrupted"
    text = thinking = ""  # a resumed answer repeats what it had
    try:
        async with aclosing(generation.deltas()) as stream:
            async for deltas in stream:
                answer.text = text = text + "".join(delta.text for delta in deltas)
                answer.thinking = thinking = thinking + "".join(delta.reasoning for delta in deltas)
                for drawn in (drawn for delta in deltas for drawn in delta.logprobs):
                    probability = float(f"{math.exp(drawn.logprob or 0):.3g}")
                    answer.tokens.append((drawn.id, drawn.token.decode("latin-1"), probability))
                answer.speed = _speed(generation, len(answer.tokens))
                if reason := deltas[-1].finish_reason:
                    answer.end = "length" if reason == "length" else "whole"
    except asyncio.CancelledError:
        answer.end = "stopped" if answer.end == "interrupted" else answer.end
        raise
    except RequestError as error:
        answer.end = "failed"
        return error
    return None


def _speed(generation: Generation, tokens: int) -> str:
    each = generation.usage.completion_tokens >= _FEWEST_TIMED_TOKENS and generation.seconds_per_token
    rate = f" · {1 / each:,.{0 if each < 0.1 else 1}f} tokens/s" if each else ""
    first = (generation.seconds_to_first_token or 0) * 1e3
    return f"{tokens:,} token{'s' * (tokens != 1)}{rate} · first token in {first:,.0f} ms"
