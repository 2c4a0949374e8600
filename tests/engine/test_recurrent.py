"""Models with a recurrent state, through the engine: what is reused, and that reusing it changes nothing."""

import random
from dataclasses import replace

import pytest

from kobento.engine.jobs import Ended
from kobento.engine.requests import Request
from kobento.engine.scheduling.prefix_cache import BEFORE_THE_END
from kobento.runners.base import BLOCK_SIZE
from tests import tiny
from tests.engine.test_scheduler import CONTEXT, core_with, expected, finish, job_for, next_token
from tests.support import ask, drain, load, run, user

OPTIONS = {"temperature": 1, "seed": 3, "max_tokens": 20, "ignore_eos": True}
# As Qwen's does, it opens the thinking for the model, and leaves that out of earlier turns.
THINKING = tiny.TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


def words(count, seed):
    return "".join(random.Random(seed).choices("abcdefgh ", k=count))


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5"])
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp(request.param), request.param, words=tiny.tokenizer(THINKING))


class Watched:
    """A model whose answers are each compared, bit for bit, with those of one that caches and guesses nothing."""

    def __init__(self, folder, monkeypatch, **options):
        self.model, self.cold = load(folder, **options), load(folder)
        monkeypatch.setattr(self.cold.core, "_speculate", False)
        forward = self.model.core.runner.forward
        monkeypatch.setattr(
            self.model.core.runner, "forward", lambda chunks: forward(self.steps.append(chunks) or chunks)
        )

    def send(self, *requests):
        """Returns the first one's job, and how many tokens were computed for all the prompts."""
        requests = [replace(request, options=OPTIONS | request.options, logprobs=2) for request in requests]
        jobs, self.steps = [self.model.inputs.prepare(request) for request in requests], []
        self.sequence = jobs[0].unfinished[0].sequence
        for job in jobs:
            self.model.core.add(job)
        events = drain(self.model)
        for job, request in zip(jobs, requests, strict=True):
            self.cold.core.forget_prefixes()
            by_choice = [
                sorted(e[:-1], key=lambda delta: delta.choice) for e in (events[job], *run(self.cold, request))
            ]
            assert by_choice[0] == by_choice[1]
            assert events[job][-1] == Ended()
        pool = self.model.core.scheduler.pool
        assert pool.available == pool.count
        decoded = sum(job.usage.completion_tokens - job.sampling.n for job in jobs)
        decoded += sum(job.guesses_made - job.guesses_kept for job in jobs)
        return jobs[0], sum(len(chunk.tokens) for step in self.steps for chunk in step) - decoded


@pytest.fixture
def watched(folder, monkeypatch):
    return Watched(folder, monkeypatch)


def chat(system, question):
    return Request([{"role": "system", "content": system}, user(question)])


def test_a_prompt_that_goes_on_from_an_answer_computes_only_what_is_new(watched):
    watched.send(Request(prompts=[words(300, 0)]))
    so_far = watched.sequence.tokens
    job, computed = watched.send(Request(prompts=[[*so_far, 9, 10, 11]]))
    assert computed == 4  # the answer's last token was drawn, but never read
    assert job.usage.cached_tokens == (len(so_far) - 1) // BLOCK_SIZE * BLOCK_SIZE


def test_so_does_the_next_turn_when_the_template_drops_the_thinking(watched):
    turns, before = [user(words(200, 0))], 0
    for turn in range(4):
        job, computed = watched.send(Request(list(turns)))
        assert computed == job.usage.prompt_tokens - before
        assert job.usage.cached_tokens == before // BLOCK_SIZE * BLOCK_SIZE
        before = job.usage.prompt_tokens - BEFORE_THE_END
        turns += [{"role": "assistant", "content": words(15, turn)}, user(words(25, turn))]


def test_a_system_prompt_is_reused_by_the_second_chat(watched):
    system = words(300, 0)
    watched.send(chat(system, words(80, 1)))
    job, computed = watched.send(chat(system, words(80, 2)))
    assert job.usage.prompt_tokens - computed == len(f"_system\n{system}_")


@pytest.mark.parametrize("shared", [64, 65, 79, 333])
def test_any_shared_start_is_reused_to_within_64_tokens_by_the_third_prompt(shared, watched):
    """The first two go on alike for a while, by chance."""
    endings = [f"What is a {words(90, 1)}", f"What is the {words(90, 2)}", f"Tell me {words(90, 3)}", "x"]
    jobs = [watched.send(Request(prompts=[words(shared, 0) + ending]))[0] for ending in endings]
    assert [job.usage.cached_tokens for job in jobs[:2]] == [0, 0]
    assert all(shared - 64 < job.usage.cached_tokens <= shared for job in jobs[2:])


def test_choices_and_chats_that_arrive_together_share_the_work(watched):
    """The others may work in vain during the step in which the first reaches a checkpoint."""
    job, computed = watched.send(ask(words(550, 0), n=8))
    assert computed < job.usage.prompt_tokens + 2 * 256 + 8 * BEFORE_THE_END
    _, computed = watched.send(*(chat(words(500, 1), words(10, number)) for number in range(8)))
    assert computed < 500 + 256 + 8 * 50
    assert max(map(len, watched.steps)) == 8


@pytest.mark.parametrize("spare", [0, 1, 2.5])
def test_preemptions_and_evictions_change_nothing(spare, folder, monkeypatch):
    runner = load(folder).core.runner
    blocks = 12 + runner.state_blocks + int(spare * (runner.state_blocks + 4))
    watched = Watched(folder, monkeypatch, kv_bytes=blocks * BLOCK_SIZE * runner.kv_bytes_per_token)
    assert watched.model.core.runner.block_count == blocks
    assert watched.model.inputs.context == min(640, (blocks - runner.state_blocks) * BLOCK_SIZE)
    for _ in range(2):
        watched.send(*(ask(words(30, 0) + words(9 * i, i), max_tokens=90, n=1 + i % 2) for i in range(5)))


def test_a_state_takes_back_wrong_guesses():
    core = core_with(40, state_blocks=2)
    core.add(job := job_for([1, 2, 3], 60))
    text = "".join(delta.text for _, delta in finish(core)[:-1])
    assert text == "".join(map(str, expected([1, 2, 3], 60, CONTEXT)))
    assert 0 < job.guesses_kept < job.guesses_made
    assert len(core.runner.steps) == 60 - job.guesses_kept


def test_a_spoiled_snapshot_fails_nobody_and_is_replaced():
    core, prompt = core_with(40, state_blocks=2), [2] * 60
    core.add(job_for(prompt, 1))
    finish(core)
    forward = core.runner.forward
    spoiled = {block for (block, slot), held in core.runner.slots.items() if slot == 0 and isinstance(held, tuple)}
    copy = core.runner.copy_block

    def copying(source, target):
        (spoiled.add if source in spoiled else spoiled.discard)(target)
        copy(source, target)

    def spoiling(chunks):
        """Until a block is written from the start again."""
        spoiled.difference_update(block for chunk in chunks if not chunk.start for block in chunk.state)
        return forward(chunks) * (float("nan") if spoiled.intersection(chunks[0].state) else 1)

    core.runner.forward, core.runner.copy_block = spoiling, copying
    for _ in range(3):
        core.runner.steps.clear()
        core.add(job := job_for(prompt, 1))
        (_, delta), end = finish(core)
        assert (delta.text, end) == (str(next_token(prompt)), (job, Ended()))
    assert core.runner.steps == [[BEFORE_THE_END]]
