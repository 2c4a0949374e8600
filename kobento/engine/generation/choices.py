"""Holds a job that generates, and each of its answers as it grows."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from kobento.engine.generation.penalties import Changes, Penalties
from kobento.engine.jobs import Job
from kobento.engine.requests import Delta, Logprob, SamplingParams
from kobento.engine.scheduling.sequences import Pictures, Sequence
from kobento.engine.stop_filter import StopFilter
from kobento.runners.base import BLOCK_SIZE, AttachedAdapter

if TYPE_CHECKING:
    from kobento.engine.outputs.parsers import OutputParser
    from kobento.engine.structured.guide import Guide
    from kobento.engine.structured.token_bytes import TokenBytes

THINKING_CUT_OFF = "[The token limit cut the model off while it was still thinking. Raise the limit to get an answer.]"


class Ranked(Protocol):
    """A ranking gives the log-probabilities of one position. `top` has its likeliest tokens, with theirs."""

    top: list[tuple[int, float]]

    def logprob(self, token: int) -> float: ...


@dataclass(eq=False)
class GenerationJob(Job["Choice"]):
    sampling: SamplingParams
    end_ids: frozenset[int]
    context: int  # a sequence that outgrows this drops its first token for each new one
    logprobs: int | None
    token_bytes: "TokenBytes"
    adapter: AttachedAdapter | None = None
    text_only: bool = False
    cache_salt: str | None = None
    pictures: Pictures | None = None  # of its only prompt
    suppressed_ids: tuple[int, ...] = ()  # the model's generation config bars them
    special_stops: dict[int, str] = field(default_factory=dict)  # the special tokens in stop strings, and their texts
    text_guide: "Guide | None" = None  # the constraint on the text alone, if there are stop strings too


class Choice:
    """A choice is one answer to one prompt. It turns each token that is drawn for it into a Delta."""

    def __init__(
        self,
        job: GenerationJob,
        index: int,
        prompt: list[int],
        max_tokens: int,
        parser: "OutputParser",
        first_turn: int = 0,
    ) -> None:
        self.job = job
        self.index = index
        self.max_tokens = max_tokens
        tokens = prompt[-job.context :]
        if job.pictures:
            for placed in job.pictures.tiles:
                tokens[placed.start : placed.stop] = [job.pictures.filler] * placed.tile.tokens
        self.sequence = Sequence(
            tokens=tokens,
            group=job.group,
            first_logit=len(tokens) - 1,
            adapter=job.adapter,
            cache_salt=job.cache_salt,
            pictures=job.pictures,
            first_turn=first_turn,
        )
        self.generated: list[int] = []
        self._resumed: list[int] = []  # what an earlier request generated of the same answer
        self.may_guess = True
        self.penalties = Penalties(job.sampling)
        self._parser = parser
        self._stops = StopFilter(job.sampling.stop)
        self._sent_guide = job.text_guide and job.text_guide.copy()  # it follows the text that has been sent
        self._has_called = False
        self._held_thinking: str | None = "" if job.text_only else None  # kept until the answer begins
        self._echo: Delta | None = None  # what goes out before the first token: the prompt, or a resumed answer

    @property
    def guide(self) -> "Guide | None":
        """The grammar that the next token must fit, if there is one."""
        return self._parser.guide

    @property
    def answer(self) -> list[int]:
        """All the answer's tokens so far. Draws and penalties count these, so a resumed answer equals an uncut one."""
        return self._resumed + self.generated if self._resumed else self.generated

    def changes(self) -> Changes | None:
        """Returns what penalties and biases do to the logits of its next token."""
        return self.penalties.changes(self.sequence.tokens, self.answer)

    def echo(self, text: str) -> None:
        """Starts the answer with the prompt, and with its log-probabilities if those are wanted."""
        self._echo = Delta(self.index, text)
        if self.job.logprobs is not None:
            first = self.sequence.tokens[0]
            self._echo.logprobs.append(Logprob(first, self.job.token_bytes.bytes_of(first), logprob=None, top=[]))
            self.sequence.first_logit = 0

    def resume(self, tokens: list[int]) -> None:
        """Starts the answer with the text of these tokens, which end the prompt."""
        self._resumed = tokens
        self._echo = Delta(self.index)
        for token in tokens:
            self._parser.add(token, self._echo)
        self._echo.text = self._stops.add(self._echo.text)

    def score(self, token: int, ranking: Ranked) -> None:
        """Adds the log-probability of the prompt's next token to the echo."""
        assert self._echo is not None
        self._echo.logprobs.append(self._logprob(token, ranking))

    def accept(self, token: int | None, ranking: Ranked | None) -> Delta:
        """Takes the next token, and returns what it adds to the answer.

        The token is None if `max_tokens` is 0, and the answer then ends at once.
        """
        job = self.job
        job.mark_time()
        delta = Delta(self.index)
        is_first_of_its_prompt = self.index % job.sampling.n == 0
        if not self.generated and is_first_of_its_prompt:
            # Whole blocks only: an exact count would let a client guess another's prompt a token at a time.
            job.usage.cached_tokens += self.sequence.reused // BLOCK_SIZE * BLOCK_SIZE
        was_in_text = self._parser.in_text
        if token is not None:
            self._take(token, ranking, delta)
        hidden = self._hidden_text(token, delta) if was_in_text else ""
        if not delta.finish_reason and len(self.generated) == self.max_tokens:
            delta.finish_reason = "length"
            delta.filled_context = self.max_tokens < job.sampling.max_tokens
        if delta.finish_reason:
            self._parser.finish(delta)
        delta.text = self._stops.add(
            delta.text, hidden=hidden, last=bool(delta.finish_reason or delta.tool_calls), counts=self._may_end
        )
        if self._sent_guide:
            self._sent_guide.try_accept(delta.text)
        if self._held_thinking is not None:
            self._show_cut_thinking(self._held_thinking + delta.reasoning, delta)
        if delta.tool_calls:
            self._has_called = True
        delta.stop_string = self._stops.found
        if delta.stop_string or delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls" if self._has_called and not delta.in_call else "stop"
        if self._echo:
            self._echo.extend(delta)
            delta = self._echo
            self._echo = None
        return delta

    def _hidden_text(self, token: int | None, delta: Delta) -> str:
        """Returns the text of a special token that the answer leaves out, if a stop string names it."""
        text = "" if token is None else self.job.special_stops.get(token, "")
        is_left_out = self._parser.in_text and not delta.finish_reason and not delta.text.endswith(text)
        return text if is_left_out else ""

    def _may_end(self, unsent: str) -> bool:
        """Whether the answer may end at a stop string that comes after this unsent text."""
        too_soon = len(self.generated) < self.job.sampling.min_tokens
        return not too_soon and (not self._sent_guide or self._sent_guide.may_end_after(unsent))

    def _take(self, token: int, ranking: Ranked | None, delta: Delta) -> None:
        """Appends the token to the sequence. An end token finishes the answer, and any other goes to the parser."""
        self.job.usage.completion_tokens += 1
        self.generated.append(token)
        self.sequence.tokens.append(token)
        if ranking:
            delta.logprobs.append(self._logprob(token, ranking))
        if token in self.job.end_ids and (not self.guide or self.guide.may_end):
            delta.finish_reason = "stop"
            return
        self._parser.add(token, delta)
        if delta.reasoning:
            self.job.usage.reasoning_tokens += 1

    def _show_cut_thinking(self, thinking: str, delta: Delta) -> None:
        """Keeps the thinking until text begins, and shows it if the token limit would leave the answer empty."""
        self._held_thinking = None if delta.text else thinking
        if delta.finish_reason == "length" and self._held_thinking:
            delta.text = f"{thinking.rstrip()}\n\n{THINKING_CUT_OFF}"

    def _logprob(self, token: int, ranking: Ranked) -> Logprob:
        bytes_of = self.job.token_bytes.bytes_of
        top = [(bytes_of(other), value) for other, value in ranking.top]
        return Logprob(token, bytes_of(token), ranking.logprob(token), top)
