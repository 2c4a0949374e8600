"""The same choices as host.py makes, for all rows at once on a GPU, with one transfer back to the host."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kobento.engine.choices import Choice, Ranked
from kobento.engine.errors import NotFinite
from kobento.engine.sampler.base import Work, barred_ids, uniform_for
from kobento.engine.sampler.logits import LOWEST_LOGPROB
from kobento.runners.native.draw import COLDEST


@dataclass
class _Ranking:
    top: list[tuple[int, float]]
    own: float

    def logprob(self, token: int) -> float:
        """Known only for the token that the row was for."""
        return self.own


class DeviceSampler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._failures: dict[int, Exception] = {}
        self._results: list[list[float]] = []  # [row]: token, finite?, its logprob, top ids, top logprobs

    @torch.inference_mode()
    def begin(self, logits: torch.Tensor, work: Work) -> None:
        self._failures = {}
        purposes = list(_purposes(work))
        if not purposes:
            return
        raw = logits[:, : self._vocab_size]
        adjusted = self._adjusted(raw, [choice if target is None else None for choice, target in purposes])
        tokens = _draw(adjusted, [choice for choice, _ in purposes])
        if any(target is not None for _, target in purposes):
            targets = tokens.new_tensor([-1 if target is None else target for _, target in purposes])
            tokens = torch.where(targets < 0, tokens, targets)
        columns = [tokens, adjusted.amax(dim=1, keepdim=True).isfinite()]
        if wanted := [choice.job.logprobs for choice, _ in purposes if choice.job.logprobs is not None]:
            logprobs = raw.log_softmax(dim=1).clamp(min=LOWEST_LOGPROB)
            top = logprobs.topk(min(max(wanted), self._vocab_size))
            columns += [logprobs.gather(1, tokens.view(-1, 1)), top.indices, top.values]
        self._results = torch.column_stack([column.double() for column in columns]).tolist()

    def _adjusted(self, raw: torch.Tensor, choices: list[Choice | None]) -> torch.Tensor:
        """With penalties, biases and masks. Each kind is one indexed operation over all the rows that have it."""
        repeated: list[tuple[int, int, float]] = []
        added: list[tuple[int, int, float]] = []
        masks: dict[int, bytes] = {}
        for row, choice in enumerate(choices):
            if choice is None:
                continue
            sampling = choice.job.sampling
            if sampling.repetition_penalty != 1:
                repeated += [(row, token, sampling.repetition_penalty) for token in set(choice.sequence.tokens)]
            if sampling.frequency_penalty or sampling.presence_penalty:
                added += [(row, token, -sampling.frequency_penalty) for token in choice.generated]
                added += [(row, token, -sampling.presence_penalty) for token in set(choice.generated)]
            added += [(row, token, bias) for token, bias in sampling.logit_bias.items()]
            added += [(row, token, -torch.inf) for token in barred_ids(choice)]
            try:
                if choice.guide:
                    masks[row] = choice.guide.allowed(self._vocab_size)
            except Exception as error:
                self._failures[row] = error
        logits = raw.clone() if repeated or added or masks else raw
        if repeated:
            where, penalties = _sparse(repeated, logits)
            logits[where] = torch.where(logits[where] > 0, logits[where] / penalties, logits[where] * penalties)
        if added:
            logits.index_put_(*_sparse(added, logits), accumulate=True)
        if masks:
            allowed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(logits.device)
            logits[list(masks)] = logits[list(masks)].masked_fill(allowed.view(len(masks), -1) == 0, -torch.inf)
        return logits

    def _result(self, row: int) -> list[float]:
        if row in self._failures:
            raise self._failures[row]
        if not self._results[row][1]:
            raise NotFinite
        return self._results[row]

    def ranking(self, row: int, choice: Choice) -> Ranked:
        _, _, own, *top = self._result(row)
        pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
        return _Ranking(list(pairs)[: choice.job.logprobs], own)

    def token(self, row: int, choice: Choice) -> int:
        return int(self._result(row)[0])


def _purposes(work: Work) -> Iterator[tuple[Choice, int | None]]:
    """What each row is for: to score this token of the choice's prompt, or with None, to give it a new one."""
    for choice, chunk in work:
        tokens = choice.sequence.tokens
        for position in chunk.output_positions:
            yield choice, tokens[position + 1] if position + 1 < len(tokens) else None


def _sparse(entries: list[tuple[int, int, float]], like: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    rows, tokens, values = torch.tensor(entries, dtype=torch.float64, device=like.device).T
    return (rows.long(), tokens.long()), values.to(like.dtype)


def _draw(logits: torch.Tensor, choices: list[Choice]) -> torch.Tensor:
    """Each filter is a threshold on the weights. The token is then found by its place in id order, as on the host."""
    samplings = [choice.job.sampling for choice in choices]
    size = logits.shape[1]
    highest, best = logits.max(dim=1, keepdim=True)
    if not any(sampling.temperature for sampling in samplings):
        return best[:, 0]
    counts = [min(s.top_k, size) if s.top_k > 0 else size for s in samplings]
    settings = [
        (s.temperature, k, s.top_p, s.min_p, uniform_for(c)) for s, k, c in zip(samplings, counts, choices, strict=True)
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=logits.device).T[..., None]
    temperature, top_k, top_p, min_p, chance = columns

    weights = ((logits - highest) / temperature.clamp(min=COLDEST).float()).exp()
    ordered = weights.topk(max(counts)).values
    by_count = ordered.gather(1, top_k.long() - 1)
    needed = top_p * (weights * (weights >= by_count)).sum(dim=1, keepdim=True)
    by_mass = ordered.gather(1, (ordered.cumsum(dim=1) < needed).sum(dim=1, keepdim=True).clamp(max=max(counts) - 1))
    threshold = torch.maximum(torch.maximum(by_count, by_mass * (top_p < 1)), min_p.float())
    passed = (weights * (weights >= threshold)).double().cumsum(dim=1)
    drawn = (passed <= chance * passed[:, -1:]).sum(dim=1, keepdim=True).clamp(max=size - 1)
    return torch.where(temperature == 0, best, drawn)[:, 0]
