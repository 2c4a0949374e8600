"""This module gets greedy answers from a model, for a person to read."""

import time
from dataclasses import replace
from typing import NamedTuple

from kobento.check.training_data import Example
from kobento.engine.errors import RequestError
from kobento.engine.inputs.chat.templates import QUESTION
from kobento.engine.models.model import Model
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import Request

SAMPLE_TOKENS = 32
PROMPTS = 3
_QUESTIONS = (QUESTION[0]["content"], "Who are you, and what can you help me with?", "Write two lines about the sea.")


class Sample(NamedTuple):
    text: str
    tokens_per_second: float | None


def sample(model: Model, request: Request) -> Sample:
    """Returns the start of the model's greedy answer, and its speed.

    Raises the RequestError that a client would get.
    """
    greedy = replace(request, options={"temperature": 0, "max_tokens": SAMPLE_TOKENS})
    times = []
    for _, event in OfflineEngine(model).run([(0, greedy)]):
        if isinstance(event, RequestError):
            raise event
        if isinstance(event, Answer):
            answer = event.choices[0]
        else:
            times.append(time.perf_counter())
    calls = "".join(f"{call.name}({call.arguments})" for call in answer.tool_calls)
    speed = round((len(times) - 1) / (times[-1] - times[0]), 1) if len(times) > 1 else None
    return Sample(answer.reasoning + answer.text + calls, speed)


def side_by_side(models: dict[str, Model], examples: list[Example]) -> list[dict[str, str]]:
    """Returns a row for each of a few prompts, with every model's answer.

    The prompts are those of the first examples, if there are any.
    """
    if examples:
        requests = [_prompt_of(example) for example in examples[:PROMPTS]]
    else:
        requests = [Request([{"role": "user", "content": question}]) for question in _QUESTIONS]
    rows = []
    for request in requests:
        prompt = str(request.prompts[0]) if request.prompts else request.messages[-1]["content"]
        rows.append({"prompt": prompt} | {name: _answer(model, request) for name, model in models.items()})
    return rows


def _prompt_of(example: Example) -> Request:
    """Returns a request for all that comes before an example's answer. Of a plain text, that is its first half."""
    chat = example.chat
    if not chat:
        length = example.prompt_length or len(example.text) // 2
        return Request(prompts=[example.text[:length].rstrip(" ")])
    answers = (i for i, turn in enumerate(chat.messages) if turn["role"] == "assistant" and i >= example.first_answer)
    first_answer = next(answers, None)
    return replace(chat, messages=chat.messages[:first_answer])


def _answer(model: Model, request: Request) -> str:
    try:
        return sample(model, request).text
    except RequestError as error:
        return f"(refused: {error})"
