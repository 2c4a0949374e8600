"""An accepted request, as the compute thread sees it."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.requests import Delta, FinishReason, Sampling, Usage
from engine.scheduler import Sequence
from engine.text import Detokenizer, StopFilter


@dataclass
class Ended:
    """Every job's last event, exactly once."""

    error: RequestError | None = None
    cancelled: bool = False


Event = Delta | Ended


class Job:
    def __init__(
        self, prompt: list[int], sampling: Sampling, end_ids: frozenset[int], context: int, tokenizer: Tokenizer
    ) -> None:
        """A model whose context slides sees only the last `context` tokens. Any other job stays within it."""
        self.sampling, self.end_ids, self.context = sampling, end_ids, context
        self.usage = Usage(len(prompt))
        self.unfinished = [Choice(self, index, prompt[-context:], tokenizer) for index in range(sampling.n)]


class Choice:
    def __init__(self, job: Job, index: int, prompt: list[int], tokenizer: Tokenizer) -> None:
        self.job, self.index = job, index
        self.sequence = Sequence(prompt)
        self.generated: list[int] = []
        self._detokenizer, self._stops = Detokenizer(tokenizer), StopFilter(job.sampling.stop)

    def accept(self, token: int) -> Delta:
        if self.index == 0 and not self.generated:
            self.job.usage.cached_tokens = self.sequence.reused
        self.job.usage.completion_tokens += 1
        self.generated.append(token)
        self.sequence.tokens.append(token)

        reason: FinishReason | None = "stop" if token in self.job.end_ids else None
        text = "" if reason else self._detokenizer.add(token)
        if not reason and len(self.generated) == self.job.sampling.max_tokens:
            reason = "length"
        text = self._stops.add(text + self._detokenizer.flush(), last=True) if reason else self._stops.add(text)
        return Delta(self.index, text, "stop" if self._stops.stopped else reason)
