"""A model's loss on training examples, computed by the engine that serves it."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from kobento.check.findings import Loss
from kobento.check.training_data import Example
from kobento.engine.errors import InvalidRequest, RequestError
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.models.model import Model
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import Request
from kobento.errors import KobentoError
from kobento.progress import Progress


def loss_of(model: Model, examples: list[Example], inputs: InputProcessor) -> Loss:
    """The examples get the tokens and the template of `inputs`."""
    context = model.inputs.context
    total = answers_total = 0.0
    count = answers_count = cut = 0

    def requests() -> Iterator[tuple[tuple[int, set[int]], Request]]:
        nonlocal cut
        for example in examples:
            ids, answers = tokenized(example, inputs)
            cut += len(ids) > context
            request = Request(prompts=[ids[:context]], echo=True, logprobs=0, options={"max_tokens": 0})
            yield (example.line, answers), request

    with Progress(len(examples)) as progress:
        for (line, answers), result in OfflineEngine(model).run(requests()):
            if isinstance(result, RequestError):
                raise KobentoError(f"Line {line} of the data can't be used. {result}")
            if isinstance(result, Answer):
                losses = {i: -t.logprob for i, t in enumerate(result.choices[0].logprobs) if t.logprob is not None}
                total += sum(losses.values())
                count += len(losses)
                answers_total += sum(losses[i] for i in answers & losses.keys())
                answers_count += len(answers & losses.keys())
                progress.update()
    return Loss(_mean(total, count), _mean(answers_total, answers_count), count, answers_count, cut)


def _mean(total: float, count: int) -> float | None:
    return round(total / count, 4) if count else None


def tokenized(example: Example, inputs: InputProcessor) -> tuple[list[int], set[int]]:
    """Its ids, and the positions of the answers among them."""
    try:
        return _tokenized(example, inputs)
    except InvalidRequest as error:
        raise KobentoError(f"Line {example.line} of the data can't be used. {error}") from error


def _tokenized(example: Example, inputs: InputProcessor) -> tuple[list[int], set[int]]:
    prompter = inputs.prompter
    if not (chat := example.chat):
        ids = prompter.encode_text(example.text)
        end = inputs.tokenizer.eos_token_id
        ids += [end] * (end in inputs.end_ids and ids[-1:] != [end])  # as TRL does
        prompt = prompter.encode_text(example.text[: example.prompt_length])
        return ids, set(range(_shared(prompt, ids), len(ids)))
    if not isinstance(prompter, ChatPrompter):
        raise InvalidRequest("It is a chat, and a JuliaGPT has no chat format. Give it `text`.")

    def first(count: int, add_generation_prompt: bool = False) -> list[int]:
        return prompter.encode_as_trained(replace(chat, messages=chat.messages[:count]), add_generation_prompt)

    ids = first(len(chat.messages))
    answers: set[int] = set()
    for turn in range(example.first_answer, len(chat.messages)):
        if chat.messages[turn]["role"] == "assistant":
            start = _shared(first(turn, add_generation_prompt=True), ids)
            stop = len(answered := first(turn + 1))
            if ids[:stop] != answered:  # a template may write the last turn in another way than an earlier one
                stop = next((i + 1 for i in range(start, len(ids)) if ids[i] in inputs.end_ids), len(ids))
            answers.update(range(start, stop))
    return ids, answers


def _shared(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
