"""A text or a pair of texts becomes the ids that an embedding model or a scorer was trained on."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import normalizers

from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.errors import InvalidRequest
from kobento.errors import ModelError
from kobento.runners.pooling.pipeline import Pipeline

Texts = tuple[str, ...]  # one or two

_BATCH_SIZE = 64  # inputs that are tokenised together


class Cuts(NamedTuple):
    """These are the most tokens that an input may keep."""

    total: int  # of the whole input, with the special ones
    second: int | None = None  # of the second text
    from_left: bool = False  # the cut to `total` takes tokens from the start


class Prompt(NamedTuple):
    """A prompt goes before a text."""

    text: str = ""
    task: str | None = None  # "query" or "document", for a chat template that treats them differently


class Framed(NamedTuple):
    """This is one input, as the model takes it."""

    ids: list[int]  # cut if need be
    types: list[int]
    length: int  # without the cut to `total`


class _Run(NamedTuple):
    """A run is a stretch of tokens that have one type, and that are all special or all of one text."""

    text_index: int | None  # which of the texts stands here, or None for special tokens
    ids: list[int]
    type: int


class SpecialTokens:
    """Frames texts with the tokenizer's special tokens, as in `[CLS] query [SEP] document [SEP]`.

    It cuts them itself, since the tokenizer's own truncation would also build every pair of the pieces that it cuts
    off.
    """

    def __init__(self, tokenizer: Any, pipeline: Pipeline) -> None:
        backend = tokenizer.backend_tokenizer
        self._backend = backend
        # Each is set only once: another model may share this tokenizer, and be using it.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if pipeline.lowercase and (not backend.normalizer or "A" in backend.normalizer.normalize_str("A")):
            steps = [normalizers.Lowercase()]
            if backend.normalizer:
                steps.append(backend.normalizer)
            backend.normalizer = normalizers.Sequence(steps)
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._runs = {1: _runs(backend.encode("a")), 2: _runs(backend.encode("a", "a"))}  # by the number of texts
        runs = self._runs[1]
        # The ids that every input begins and ends with.
        self.opening = runs[0].ids if runs and runs[0].text_index is None else []
        self.closing = runs[-1].ids if len(runs) > 1 and runs[-1].text_index is None else []

    def frame(self, inputs: Sequence[Texts], prompt: Prompt, cuts: Cuts) -> Iterator[Framed]:
        """Yields the ids of each input, with the prompt before its first text."""
        for start in range(0, len(inputs), _BATCH_SIZE):
            stop_if_abandoned()
            batch = [(prompt.text + first, *rest) for first, *rest in inputs[start : start + _BATCH_SIZE]]
            distinct = list({text for texts in batch for text in texts})
            encodings = self._backend.encode_batch_fast(distinct, add_special_tokens=False)
            ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
            for first, *rest in batch:
                yield self._framed([ids[first], *(ids[text][: cuts.second] for text in rest)], cuts)

    def _framed(self, texts: list[list[int]], cuts: Cuts) -> Framed:
        limit = cuts.total
        runs = self._runs[len(texts)]
        special = sum(len(run.ids) for run in runs if run.text_index is None)
        kept = _longest_first(list(map(len, texts)), max(0, limit - special))
        cut = [_kept(text, count, cuts.from_left) for text, count in zip(texts, kept, strict=True)]
        parts = [run.ids if run.text_index is None else cut[run.text_index] for run in runs]
        ids: list[int] = []
        types: list[int] = []
        for run, part in zip(runs, parts, strict=True):
            ids += part
            if self._has_types:
                types += [run.type] * len(part)
        return Framed(ids[:limit], types[:limit], length=special + sum(map(len, texts)))


def _kept(ids: list[int], count: int, from_left: bool) -> list[int]:
    return ids[max(0, len(ids) - count) :] if from_left else ids[:count]


def cut_within(ids: list[int], opening: int, closing: int, cuts: Cuts) -> list[int]:
    """Cuts an input's ids to the limit, but keeps the first `opening` and the last `closing` of them."""
    end = len(ids) - closing
    text = _kept(ids[opening:end], max(0, cuts.total - opening - closing), cuts.from_left)
    return _kept(ids[:opening] + text + ids[end:], cuts.total, from_left=True)


def _runs(sample: Any) -> list[_Run]:
    """Splits the encoding of a sample into runs."""
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    runs = []
    for (text_index, type_id), run in groupby(tokens, key=lambda token: token[:2]):
        runs.append(_Run(text_index, [token_id for _, _, token_id in run], type_id))
    return runs


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Returns how many tokens the first and the second text may keep.

    As when tokenizers cuts a pair, the shorter text keeps up to half of the room, and the longer one gets the rest.
    """
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def _common_ending(first: list[int], second: list[int]) -> int:
    """Returns the number of ids that both lists end with."""
    count = 0
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if one != other:
            break
        count += 1
    return count


class ChatTurns:
    """Frames texts with the chat template, for a model that was trained through it.

    A cut keeps the template's ending, since that is where the input is pooled.
    """

    def __init__(self, tokenizer: Any, pipeline: Pipeline, texts: int, structured: bool) -> None:
        """Raises InvalidRequest unless the template takes inputs of so many texts.

        If `structured`, a message's content is a list of typed parts.
        """
        self._tokenizer = tokenizer
        self._pipeline = pipeline
        self._structured = structured
        self._lock = threading.Lock()
        self._endings: dict[tuple[int, Prompt], list[int]] = {}
        self.opening: list[int] = []  # it depends on the prompt
        self.closing = self._ending(texts, Prompt())  # the ids that every input without a prompt ends with

    def frame(self, inputs: Sequence[Texts], prompt: Prompt, cuts: Cuts) -> Iterator[Framed]:
        """Yields the ids of each input, with the prompt as a system message."""
        for first, *rest in inputs:
            stop_if_abandoned()
            ending = self._ending(1 + len(rest), prompt)
            ids = self._ids((first, *(self._start_of(text, cuts.second) for text in rest)), prompt)
            closing = min(len(ending), len(ids)) if self._pipeline.keeps_chat_ending else 0
            yield Framed(cut_within(ids, 0, closing, cuts), [], len(ids))

    def _ending(self, texts: int, prompt: Prompt) -> list[int]:
        """Returns the ids that the template writes after so many texts. Raises InvalidRequest if it leaves one out."""
        if (texts, prompt) not in self._endings:
            samples = [("0",) * texts, ("1 2 3 4",) * texts, ("0", "1 2 3 4")[:texts]]
            first, second, mixed = (self._ids(sample, prompt) for sample in samples)
            if first == second or (texts == 2 and mixed in (first, second)):
                given = "a pair" if texts == 2 else "a single text"
                raise InvalidRequest(
                    f"Given {given}, the model's chat template leaves out a text, which it never sees."
                )
            self._endings[texts, prompt] = first[len(first) - _common_ending(first, second) :]
        return self._endings[texts, prompt]

    def _start_of(self, text: str, tokens: int | None) -> str:
        """Returns the text, cut to so many tokens if a number is given."""
        if not tokens:
            return text
        offsets = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[tokens][0]] if tokens < len(offsets) else text

    def _ids(self, texts: Texts, prompt: Prompt) -> list[int]:
        turns = [("system", prompt.text)] if prompt.text else []
        roles = ("query", "document") if len(texts) > 1 else ("user",)
        turns += zip(roles, texts, strict=True)
        messages = []
        for role, text in turns:
            content = [{"type": "text", "text": text}] if self._structured else text
            messages.append({"role": role, "content": content})
        task = {"task": prompt.task} if prompt.task else {}
        try:
            with self._lock:
                return self._tokenizer.apply_chat_template(
                    messages, return_dict=False, **task | self._pipeline.chat_options
                )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"The model's chat template refuses this input: {error!s:.200}") from error


def chat_turns(tokenizer: Any, pipeline: Pipeline, texts: int) -> ChatTurns:
    """Returns the chat template's framing for inputs of so many texts, or raises ModelError if it can't take them.

    If the model doesn't state the format of a message, the first that the template takes is used.
    """
    if pipeline.chat not in ("flat", "structured"):
        with contextlib.suppress(InvalidRequest):
            return ChatTurns(tokenizer, pipeline, texts, structured=False)
    try:
        return ChatTurns(tokenizer, pipeline, texts, structured=pipeline.chat != "flat")
    except InvalidRequest as error:
        raise ModelError(str(error)) from error
