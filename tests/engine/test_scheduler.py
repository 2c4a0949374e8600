"""The scheduler and the block pool against a fake runner, under arrivals, cancellations and too few blocks."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kobento.engine.generation.choices import Choice, GenerationJob
from kobento.engine.generation.core import CHOICES_AT_ONCE, GeneratingCore
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.jobs import Ended
from kobento.engine.requests import Delta, SamplingParams, Usage
from kobento.runners.base import BLOCK_SIZE, StepLimits, blocks_for

VOCAB, POISON, CONTEXT = 6, 5, 96
LIMITS = StepLimits(tokens=24, sequences=4, outputs=12, deep=40)


def next_token(tokens):
    """Depends on every token and its place, yet repeats often enough for guesses to be made."""
    return tokens[-4] % POISON if len(tokens) > 4 and hash(tuple(tokens)) % 4 else hash(tuple(tokens)) % 3


def expected(prompt, count, context):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens[-context:]))
    return tokens[len(prompt) :]


class FakeRunner:
    """Its KV is the tokens themselves, and so is each block of its state. So a wrong block gives a wrong answer."""

    paged = exact = True
    runs_ahead = False
    limits = LIMITS
    device = "cpu"
    rope_boundary = None

    def __init__(self, block_count, state_blocks=0):
        self.block_count, self.state_blocks, self.slots, self.steps = block_count, state_blocks, {}, []

    def forward(self, chunks):
        assert sum(len(chunk.tokens) for chunk in chunks) <= LIMITS.tokens
        assert sum(chunk.outputs for chunk in chunks) <= LIMITS.outputs
        assert 0 < len(chunks) <= LIMITS.sequences
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        if any(POISON in chunk.tokens for chunk in chunks) and self.state_blocks:
            raise RuntimeError("injected before any state has changed")
        rows, self.guessed = [], {}
        for chunk in chunks:
            stop = chunk.start + len(chunk.tokens)
            places = [(chunk.blocks[p // BLOCK_SIZE], p % BLOCK_SIZE) for p in range(stop)]
            self.slots.update(zip(places[chunk.start :], chunk.tokens, strict=True))
            if POISON in chunk.tokens:
                raise RuntimeError("injected")
            seen = [self.slots[place] for place in places]
            for index, block in enumerate(chunk.state):
                assert not chunk.start or self.slots[block, 0] == (index, *seen[: chunk.start])
                if not chunk.guesses:
                    self.slots[block, 0] = (index, *seen)
            if chunk.guesses:
                self.guessed[chunk.sequence_id] = chunk
            assert len(chunk.state) == self.state_blocks
            rows += [np.eye(VOCAB)[next_token(seen[: end + 1])] for end in range(stop - chunk.outputs, stop)]
        return np.array(rows, np.float32).reshape(-1, VOCAB)

    def advance_state(self, chunk, count):
        assert self.guessed.pop(chunk.sequence_id) is chunk
        for block in chunk.state:
            self.slots[block, 0] += tuple(chunk.tokens[:count])

    def copy_block(self, source, target):
        self.slots |= {(target, slot): token for (block, slot), token in self.slots.items() if block == source}

    def release(self, sequence_id):
        pass


class Digits:
    guide = None
    in_text = True

    def add(self, token, delta):
        delta.text += str(token)

    def finish(self, delta):
        pass


def job_for(prompt, count, n=1, context=CONTEXT):
    token_bytes = SimpleNamespace(vocab_size=VOCAB)
    job = GenerationJob(Usage(len(prompt)), SamplingParams(temperature=0, n=n), frozenset(), context, None, token_bytes)
    job.unfinished = [Choice(job, index, prompt, count, Digits()) for index in range(n)]
    return job


def core_with(blocks, state_blocks=0):
    return GeneratingCore(FakeRunner(blocks, state_blocks), HostSampler(VOCAB))


def finish(core):
    while core.busy:
        core.step()
    return core.take_events()


@pytest.mark.parametrize("state_blocks", [0, 1, 3])
@given(seed=st.integers(0, 2**32), spare_blocks=st.sampled_from([0, 1, 3, 9, 40]), jobs=st.integers(1, 12))
def test_every_job_ends_once_with_its_own_text_and_gives_back_its_blocks(state_blocks, seed, spare_blocks, jobs):
    rng, core = random.Random(seed), core_with(blocks_for(CONTEXT) + state_blocks + spare_blocks, state_blocks)
    stem, wanted, cancelled = rng.choices(range(POISON), k=50), {}, set()
    for _ in range(jobs):
        prompt = stem[: rng.randint(0, 50)] + rng.choices(range(POISON), k=rng.randint(1, 8))
        prompt += [POISON] * (rng.random() < 0.1)
        count, context = rng.randint(1, CONTEXT - len(prompt)), rng.choice([CONTEXT, CONTEXT, 20])
        job = job_for(prompt, count, rng.choice([1, 1, 3, 20]), context)
        wanted[job] = None if POISON in prompt else "".join(map(str, expected(prompt, count, context)))
        core.add(job)
        for _ in range(rng.randint(0, 8)):
            if core.busy:
                core.step()
        if rng.random() < 0.3:
            cancelled.add(victim := rng.choice(list(wanted)))
            core.end(victim, Ended(cancelled=True))

    events = finish(core)
    for job, text in wanted.items():
        *deltas, end = [event for owner, event in events if owner is job]
        assert isinstance(end, Ended)
        assert all(isinstance(delta, Delta) for delta in deltas)
        assert end.cancelled <= (job in cancelled)
        assert end.cancelled or bool(end.error) == (text is None)
        for choice in range(job.sampling.n if text else 0):
            got = "".join(delta.text for delta in deltas if delta.choice == choice)
            assert text.startswith(got) if end.cancelled else got == text
    assert core.scheduler.pool.available == core.scheduler.pool.count
    assert not core.scheduler.running
    assert not core.scheduler.groups


def test_a_shared_prefix_is_computed_once():
    core, prompt = core_with(20), [1, 2, 3, 4] * 12 + [0]
    for job in (job_for(prompt, 1), second := job_for([*prompt, 1], 1)):
        core.add(job)
        finish(core)
    assert second.usage.cached_tokens == 48  # the 49 that were reused, in whole blocks
    assert core.runner.steps == [[24], [24], [1], [1]]


@given(seed=st.integers(0, 2**32))
def test_a_prompt_reuses_the_longest_start_that_it_shares_with_any_earlier_one(seed):
    rng, core, earlier = random.Random(seed), core_with(60), [[]]
    for _ in range(8):
        prompt = rng.choice(earlier)[: rng.randint(0, 60)] + rng.choices(range(3), k=rng.randint(1, 20))
        core.add(job := job_for(prompt, 1))
        core.runner.steps.clear()
        assert finish(core)[0][1].text == str(next_token(prompt))
        shared = max(n for n in range(len(prompt)) for p in earlier if p[:n] == prompt[:n])
        assert sum(map(sum, core.runner.steps)) == len(prompt) - shared
        assert job.usage.cached_tokens == shared - shared % BLOCK_SIZE
        earlier.append(prompt)


def test_part_of_a_running_sequences_block_is_reused_without_disturbing_it():
    core, first = core_with(20), [1, 2, 3, 4] * 5
    prompts = first, [*first[:9], 0, 0], [*first[:9], 3, 3]
    jobs = [job_for(prompt, 10) for prompt in prompts]
    for job in jobs:
        core.add(job)
        core.step()
    assert [job.unfinished[0].sequence.reused for job in jobs] == [0, 9, 9]
    events = finish(core)
    for job, prompt in zip(jobs, prompts, strict=True):
        text = "".join(event.text for owner, event in events if owner is job and isinstance(event, Delta))
        assert text == "".join(map(str, expected(prompt, 10, CONTEXT)))


class SpoilingRunner(FakeRunner):
    """As in real attention, where 0 * NaN is NaN, a bad token spoils the KV of those before it in its chunk."""

    def forward(self, chunks):
        (chunk,) = chunks
        for block in chunk.blocks[blocks_for(chunk.start) :]:  # whatever was there is about to be overwritten
            self.slots.pop((block, 0), None)
        tokens = [POISON + 1] * len(chunk.tokens) if POISON in chunk.tokens else chunk.tokens
        logits = super().forward([replace(chunk, tokens=tokens)])
        spoiled = {block for (block, slot), token in self.slots.items() if slot == 0 and token > POISON}
        return logits * np.nan if spoiled & set(chunk.blocks) else logits


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("shared", [3, 20], ids=["in a tail", "in a full block"])
def test_a_request_that_fails_leaves_no_prefix_behind(shared, max_tokens):
    core, ends = GeneratingCore(SpoilingRunner(20), HostSampler(VOCAB), speculate=False), []
    for last, count in ((POISON, max_tokens), (1, 2)):
        core.add(job_for([2] * shared + [last], count))
        ends.append(finish(core)[-1][1])
    assert [bool(end.error) for end in ends] == [True, False]


@pytest.mark.parametrize("shared", [3, 20], ids=["in a tail", "in a full block"])
def test_a_prefix_that_a_cancelled_request_spoiled_fails_nobody_and_is_replaced(shared):
    core = GeneratingCore(SpoilingRunner(20), HostSampler(VOCAB), speculate=False)
    core.add(bad := job_for([2] * shared + [POISON] + [0] * 40, 1))
    core.step()
    core.end(bad, Ended(cancelled=True))
    core.take_events()
    for _ in range(3):
        core.runner.steps.clear()
        core.add(job := job_for(prompt := [2] * shared + [1], 1))
        (_, delta), end = finish(core)
        assert (delta.text, end) == (str(next_token(prompt)), (job, Ended()))
    assert core.runner.steps == [[1]]
    assert core.scheduler.pool.available == core.scheduler.pool.count


def test_a_long_prompt_is_chunked_and_never_stops_a_running_stream():
    core = GeneratingCore(FakeRunner(20), HostSampler(VOCAB), speculate=False)
    core.add(job_for([1], 30))
    core.step()
    core.add(job_for([2] * 60, 1))
    finish(core)
    streamed, prompted = zip(*(step for step in core.runner.steps if len(step) == 2), strict=True)
    assert (set(streamed), sum(prompted), len(core.runner.steps)) == ({1}, 60, 30)


@pytest.mark.parametrize(("streams", "guesses"), [(1, True), (LIMITS.sequences, False)])
def test_speculation_steps_aside_in_a_full_batch(streams, guesses):
    core = core_with(40)
    for _ in range(streams):
        core.add(job_for([1, 2, 3], 60))
    finish(core)
    assert any(tokens > 1 for step in core.runner.steps[1:] for tokens in step) == guesses


def test_a_long_prompt_that_is_alone_gets_whole_steps_until_attention_doubles_their_cost():
    core = core_with(20)
    core.add(job_for([2] * 90, 1))
    finish(core)
    assert core.runner.steps == [[24], [24], [12], [12], [12], [6]]


def test_the_newest_sequence_is_the_one_preempted():
    core, older, newer = core_with(2), job_for([1] * 15, 10), job_for([2] * 8, 20)
    core.add(older), core.add(newer)
    sequences = [job.unfinished[0].sequence for job in (older, newer)]
    for _ in range(3):
        core.step()
    assert (core.scheduler.running, list(newer.group.waiting)) == (sequences[:1], sequences[1:])


def test_a_job_with_many_choices_lets_a_later_one_in():
    core, crowd, single = core_with(40), job_for([1], 3, n=128), job_for([2], 3)
    core.add(crowd), core.add(single)
    events = finish(core)
    before = events[: events.index((single, Ended()))]
    assert (
        sum(job is crowd and bool(event.finish_reason) for job, event in before) <= CHOICES_AT_ONCE + LIMITS.sequences
    )
