"""This module has the engine that serves a model compute its loss on training examples."""

from collections.abc import Iterator
from dataclasses import replace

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
    """Returns the model's loss on the examples, which get the tokenizer and the template of `inputs`."""
    context = model.inputs.context
    total = 0.0
    count = 0
    answers_total = 0.0
    answers_count = 0
    examples_cut = 0

    def requests() -> Iterator[tuple[tuple[int, set[int]], Request]]:
        nonlocal examples_cut
        for example in examples:
            ids, answers = tokenised(example, inputs)
            if len(ids) > context:
                examples_cut += 1
            request = Request(prompts=[ids[:context]], echo=True, logprobs=0, options={"max_tokens": 0})
            yield (example.line, answers), request

    with Progress(len(examples)) as progress:
        for (line, answers), result in OfflineEngine(model).run(requests()):
            if isinstance(result, RequestError):
                raise KobentoError(f"Line {line} of the data can't be used. {result}")
            if isinstance(result, Answer):
                tokens = result.choices[0].logprobs
                losses = {i: -token.logprob for i, token in enumerate(tokens) if token.logprob is not None}
                total += sum(losses.values())
                count += len(losses)
                scored_answers = answers & losses.keys()
                answers_total += sum(losses[i] for i in scored_answers)
                answers_count += len(scored_answers)
                progress.update()
    return Loss(
        all_tokens=_mean(total, count),
        answers_only=_mean(answers_total, answers_count),
        tokens=count,
        answer_tokens=answers_count,
        examples_cut=examples_cut,
    )


def _mean(total: float, count: int) -> float | None:
    return round(total / count, 4) if count else None


def tokenised(example: Example, inputs: InputProcessor) -> tuple[list[int], set[int]]:
    """Returns an example's ids, and the positions of the answers among them."""
    try:
        return _tokenised(example, inputs)
    except InvalidRequest as error:
        raise KobentoError(f"Line {example.line} of the data can't be used. {error}") from error


def _tokenised(example: Example, inputs: InputProcessor) -> tuple[list[int], set[int]]:
    prompter = inputs.prompter
    chat = example.chat
    if not chat:
        ids = prompter.encode_text(example.text)
        end = inputs.tokenizer.eos_token_id
        if end in inputs.end_ids and ids[-1:] != [end]:
            ids.append(end)  # as TRL does
        prompt = prompter.encode_text(example.text[: example.prompt_length])
        return ids, set(range(_shared_length(prompt, ids), len(ids)))
    if not isinstance(prompter, ChatPrompter):
        raise InvalidRequest("It is a chat, and a JuliaGPT has no chat format. Give it `text`.")

    def first_turns(count: int, add_generation_prompt: bool = False) -> list[int]:
        return prompter.encode_as_trained(replace(chat, messages=chat.messages[:count]), add_generation_prompt)

    ids = first_turns(len(chat.messages))
    answers: set[int] = set()
    for turn in range(example.first_answer, len(chat.messages)):
        if chat.messages[turn]["role"] == "assistant":
            start = _shared_length(first_turns(turn, add_generation_prompt=True), ids)
            answered = first_turns(turn + 1)
            stop = len(answered)
            if ids[:stop] != answered:  # a template may write the last turn in another way than an earlier one
                stop = next((i + 1 for i in range(start, len(ids)) if ids[i] in inputs.end_ids), len(ids))
            answers.update(range(start, stop))
    return ids, answers


def _shared_length(first: list[int], second: list[int]) -> int:
    """Returns the length of the prefix that two lists of ids share."""
    shortest = min(len(first), len(second))
    return next((i for i in range(shortest) if first[i] != second[i]), shortest)
