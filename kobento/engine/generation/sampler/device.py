"""Makes the same choices as host.py, for all rows at once on a GPU, with one transfer back to the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kobento.engine.errors import NotFinite
from kobento.engine.generation.choices import Choice, Ranked
from kobento.engine.generation.penalties import Changes
from kobento.engine.generation.sampler.base import Work, barred_ids, uniform_for
from kobento.engine.generation.sampler.logits import LOWEST_LOGPROB
from kobento.runners.cuda.draw import Draw, draw
from kobento.runners.hf.device_batch import upload
from kobento.runners.native.draw import COLDEST, NOT_FINITE


@dataclass
class _Ranking:
    top: list[tuple[int, float]]
    own: float  # the log-probability of the token that the row scored or drew

    def logprob(self, token: int) -> float:
        """Returns the log-probability of the token that the row was for. No other token's is known."""
        return self.own


class DeviceSampler:
    """This sampler draws on the device. `begin` only queues its work there, and `wait` fetches the results."""

    tokens: torch.Tensor  # of the latest step, on the device

    @torch.inference_mode()
    def begin(self, logits: Any, work: Work) -> None:
        self._failures: dict[int, Exception] = {}
        self._results: list[list[float]] = []  # [row]: token, and if they are wanted its logprob, top ids, top logprobs
        self._arriving: tuple[torch.Tensor, Any] | None = None
        purposes = list(_purposes(work))
        if not purposes:
            return
        logits = logits.contiguous()
        settings = upload(np.array([_settings(choice) for choice, _ in purposes], np.float32), logits.device)
        top_counts = [choice.job.logprobs for choice, _ in purposes if choice.job.logprobs is not None]
        if top_counts:
            vocab_sizes = settings[:, :1]
            is_padding = torch.arange(logits.shape[1], device=logits.device) >= vocab_sizes
            logprobs = logits.masked_fill(is_padding, -torch.inf).log_softmax(dim=1)
        self._adjust(logits, {row: choice for row, (choice, target) in enumerate(purposes) if target is None})
        self.tokens = draw(logits, settings)
        results = self.tokens[:, None]
        if top_counts:
            # -1 stands for the token that the row has just drawn.
            targets = upload(np.array([[-1 if target is None else target] for _, target in purposes]), logits.device)
            own = logprobs.gather(1, torch.where(targets < 0, results.clamp(min=0), targets))
            top = logprobs.topk(min(max(top_counts), logits.shape[1]))
            results = torch.cat([column.double() for column in (results, own, top.indices, top.values)], dim=1)
        on_host = results.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if results.is_cuda else None
        self._arriving = on_host, arrived

    def wait(self) -> None:
        """Waits for the results of the last `begin` alone, and not for a step that has been submitted since."""
        if self._arriving:
            results, event = self._arriving
            if event:
                event.synchronize()
            self._results = results.tolist()

    def _adjust(self, logits: torch.Tensor, choices: dict[int, Choice]) -> None:
        """Applies penalties, barred ids and grammars' masks to the logits, in place.

        Each kind of change is one operation over all the rows that have it.
        """
        width = logits.shape[1]
        changed: list[Changes] = []
        barred: list[int] = []
        masks: dict[int, bytes] = {}
        for row, choice in choices.items():
            if changes := choice.changes():
                changed.append(changes._replace(ids=changes.ids + row * width))
            barred += (token + row * width for token in barred_ids(choice, choice.guide))
            try:
                if choice.guide:
                    masks[row] = choice.guide.allowed(choice.job.token_bytes.vocab_size).ljust(width, b"\0")
            except Exception as error:
                self._failures[row] = error
        if changed:
            columns = (upload(np.concatenate(column), logits.device) for column in zip(*changed, strict=True))
            Changes(*columns).apply(logits.view(-1), torch.where)
        if barred:
            logits.view(-1).index_fill_(0, upload(np.array(barred), logits.device), -torch.inf)
        if masks:
            rows = upload(np.array(list(masks)), logits.device)
            allowed = upload(np.frombuffer(bytearray().join(masks.values()), np.uint8), logits.device)
            logits[rows] = logits[rows].masked_fill(allowed.view(-1, width) == 0, -torch.inf)

    def _result(self, row: int) -> list[float]:
        """Returns what the device sent back for the row, or raises the row's failure."""
        if row in self._failures:
            raise self._failures[row]
        if self._results[row][0] == NOT_FINITE:
            raise NotFinite
        return self._results[row]

    def ranking(self, row: int, choice: Choice) -> Ranked:
        _, own, *top = self._result(row)
        count = len(top) // 2  # the ids come first, and then their log-probabilities
        pairs = zip(top[:count], top[count:], strict=True)
        size = choice.job.token_bytes.vocab_size
        best = [(int(token), max(logprob, LOWEST_LOGPROB)) for token, logprob in pairs if token < size]
        return _Ranking(best[: choice.job.logprobs], max(own, LOWEST_LOGPROB))

    def token(self, row: int, choice: Choice) -> int:
        return int(self._result(row)[0])


def _purposes(work: Work) -> Iterator[tuple[Choice, int | None]]:
    """Yields each row's choice, with the prompt's token that the row scores, or None if it draws a new one."""
    for choice, chunk in work:
        tokens = choice.sequence.tokens
        for position in chunk.output_positions:
            yield choice, tokens[position + 1] if position + 1 < len(tokens) else None


def _settings(choice: Choice) -> Draw:
    sampling = choice.job.sampling
    size = choice.job.token_bytes.vocab_size
    if sampling.temperature == 0:
        return Draw(size, temperature=0, top_k=0, top_p=1, min_p=0, chance=0)
    top_k = sampling.top_k if 0 < sampling.top_k < size else 0
    temperature = max(sampling.temperature, COLDEST)
    return Draw(size, temperature, top_k, sampling.top_p, sampling.min_p, uniform_for(choice))
