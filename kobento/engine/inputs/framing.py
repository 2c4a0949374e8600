"""A text or a pair of texts becomes the ids that an embedding model or a scorer was trained on."""

import threading
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from tokenizers import normalizers

from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.errors import InvalidRequest
from kobento.errors import ModelError
from kobento.runners.pooling.pipeline import Pipeline

Texts = tuple[str, ...]  # one or two

_SLAB = 64  # inputs that are tokenised together


class Cuts(NamedTuple):
    whole: int  # tokens, with the special ones
    second: int | None = None  # of the second text


class Framed(NamedTuple):
    ids: list[int]  # cut if need be
    types: list[int]
    length: int  # without the cut to `whole`


class _Run(NamedTuple):
    text: int | None  # which of the texts stands here, or None for special tokens
    ids: list[int]
    type: int


class SpecialTokens:
    """As in `[CLS] query [SEP] document [SEP]`.

    The tokenizer's own truncation would also build every pair of the pieces that it cuts off.
    """

    def __init__(self, tokenizer: Any, pipeline: Pipeline) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        # Each is set only once: another model may share this tokenizer, and be using it.
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if pipeline.lowercase and (not backend.normalizer or "A" in backend.normalizer.normalize_str("A")):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._runs = {count: _runs(backend.encode(*["a"] * count)) for count in (1, 2)}
        runs = self._runs[1]
        self.opening = runs[0].ids if runs and runs[0].text is None else []  # the ids that every input begins with
        self.closing = runs[-1].ids if len(runs) > 1 and runs[-1].text is None else []

    def frame(self, inputs: Sequence[Texts], prompt: str, cuts: Cuts) -> Iterator[Framed]:
        for start in range(0, len(inputs), _SLAB):
            stop_if_abandoned()
            slab = [(prompt + first, *rest) for first, *rest in inputs[start : start + _SLAB]]
            distinct = list({text for texts in slab for text in texts})
            encodings = self._backend.encode_batch_fast(distinct, add_special_tokens=False)
            ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
            for first, *rest in slab:
                yield self._framed([ids[first], *(ids[text][: cuts.second] for text in rest)], cuts.whole)

    def _framed(self, texts: list[list[int]], limit: int) -> Framed:
        runs = self._runs[len(texts)]
        special = sum(len(run.ids) for run in runs if run.text is None)
        kept = _longest_first(list(map(len, texts)), max(0, limit - special))
        parts = [run.ids if run.text is None else texts[run.text][: kept[run.text]] for run in runs]
        types = [run.type for run, part in zip(runs, parts, strict=True) for _ in part] if self._has_types else []
        return Framed(
            [token for part in parts for token in part][:limit], types[:limit], special + sum(map(len, texts))
        )


def _runs(sample: Any) -> list[_Run]:
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    return [_Run(text, [token for *_, token in run], kind) for (text, kind), run in groupby(tokens, lambda t: t[:2])]


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """As tokenizers cuts a pair: the shorter text keeps up to half of the room, and the longer one gets the rest."""
    shorter = min(*lengths, room // 2) if lengths[1:] else 0
    return [room - shorter, shorter] if lengths[0] > lengths[-1] or not lengths[1:] else [shorter, room - shorter]


class ChatTurns:
    """For a model that was trained through its chat template. A cut keeps the template's ending, where it is pooled."""

    def __init__(self, tokenizer: Any, pipeline: Pipeline, texts: int) -> None:
        self._tokenizer = tokenizer
        self._pipeline = pipeline
        self._lock = threading.Lock()
        samples = [("0",) * texts, ("1 2 3 4",) * texts, ("0", "1 2 3 4")[:texts]]
        try:
            first, second, mixed = (self._ids(sample, "") for sample in samples)
        except InvalidRequest as error:
            raise ModelError(str(error)) from error
        if first == second or (texts == 2 and mixed in (first, second)):
            raise ModelError("The model's chat template leaves out a text, so the model would never see it.")
        self._ending = len(list(takewhile(bool, map(int.__eq__, reversed(first), reversed(second)))))
        self.opening: list[int] = []  # it depends on the prompt
        self.closing = first[len(first) - self._ending :]  # the ids that every input ends with

    def frame(self, inputs: Sequence[Texts], prompt: str, cuts: Cuts) -> Iterator[Framed]:
        for first, *rest in inputs:
            stop_if_abandoned()
            ids = self._ids((first, *(self._start_of(text, cuts.second) for text in rest)), prompt)
            ending = min(self._ending, cuts.whole)
            cut = ids[: cuts.whole - ending] + ids[len(ids) - ending :]
            yield Framed(cut if len(ids) > cuts.whole else ids, [], len(ids))

    def _start_of(self, text: str, tokens: int | None) -> str:
        offsets = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets if tokens else ()
        return text[: offsets[tokens][0]] if tokens and tokens < len(offsets) else text

    def _ids(self, texts: Texts, prompt: str) -> list[int]:
        turns = [("system", prompt)] * bool(prompt)
        turns += zip(("query", "document") if texts[1:] else ("user",), texts, strict=True)
        is_flat = self._pipeline.chat == "flat"
        messages = [{"role": r, "content": text if is_flat else [{"type": "text", "text": text}]} for r, text in turns]
        try:
            with self._lock:
                return self._tokenizer.apply_chat_template(messages, return_dict=False, **self._pipeline.chat_options)
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"The model's chat template refuses this input: {error!s:.200}") from error
