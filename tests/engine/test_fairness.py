"""Law 7 at the real limits. Work is counted, in the time that one token of a short prompt takes."""

import itertools
import random

import numpy as np
import pytest

from kobento.engine.generation.choices import Choice
from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.jobs import Ended, Job
from kobento.engine.pooling import PoolingCore, Text
from kobento.engine.requests import Usage
from kobento.engine.scheduling.sequences import Sequence
from kobento.runners.base import StepLimits
from tests.engine.test_scheduler import VOCAB, Digits, job_for

STEP = 12  # to read the weights
DEPTH = 3000  # at this position, attention costs a token as much as all the rest


class CountingRunner:
    paged = exact = True
    runs_ahead = False
    limits = StepLimits()
    state_blocks = 0
    device = "cpu"
    rope_boundary = None

    def __init__(self, block_count):
        self.block_count, self.work, self.tokens = block_count, 0, 0

    def forward(self, chunks):
        self.work += STEP + sum(len(chunk.tokens) * (1 + chunk.start / DEPTH) for chunk in chunks)
        self.tokens += sum(len(chunk.tokens) for chunk in chunks)
        return np.zeros((sum(chunk.outputs for chunk in chunks), VOCAB), np.float32)

    def copy_block(self, source, target):
        pass

    def release(self, sequence_id):
        pass


def core_with(blocks=10_000):
    return GeneratingCore(CountingRunner(blocks), HostSampler(VOCAB), speculate=False)


_seeds = itertools.count()


def text(length):
    return random.Random(next(_seeds)).choices(range(VOCAB), k=length)


def request(prompts, count):
    job = job_for([0], count, context=8192)
    job.unfinished = [Choice(job, index, prompt, count, Digits()) for index, prompt in enumerate(prompts)]
    return job


def chat(start=()):
    return request([[*start, *text(37)]], 8)


def work_until_done(core, *jobs):
    before = core.runner.work
    for job in jobs:
        core.add(job)
    while any(job.unfinished for job in jobs):
        core.step()
    return core.runner.work - before


HEAVY = {
    "a long prompt": lambda: [request([text(4000)], 4)],
    "16 long prompts": lambda: [request([text(4000) for _ in range(16)], 4)],
    "six requests with a long prompt": lambda: [request([text(4000)], 4) for _ in range(6)],
    "256 short prompts": lambda: [request([text(30) for _ in range(256)], 4)],
    "every slot": lambda: [request([text(37)] * 16, 200) for _ in range(4)],
}


@pytest.mark.parametrize("load", HEAVY)
@pytest.mark.parametrize("progress", [0.02, 0.3, 0.6, 0.9])
def test_a_short_chat_is_quick_beside_heavy_work_which_pays_little(load, progress):
    short_alone, heavy_alone = work_until_done(core_with(), chat()), work_until_done(core_with(), *HEAVY[load]())
    core, heavy = core_with(), HEAVY[load]()
    for job in heavy:
        core.add(job)
    while (arrival := core.runner.work) <= progress * heavy_alone:
        core.step()
    before = core.runner.work
    core.step()  # the chat comes just as this one begins
    work_until_done(core, short := chat())
    assert core.runner.work - before < 5 * short_alone
    work_until_done(core, *heavy)
    assert core.runner.work < 1.1 * heavy_alone
    ends = [event for job, event in core.take_events() if isinstance(event, Ended)]
    assert (ends, short.usage.completion_tokens, arrival > 0) == ([Ended()] * (1 + len(heavy)), 8, True)


def test_on_many_cores_a_prompt_takes_fewer_steps_and_still_gives_way_to_a_chat():
    def tokens_in_first_step(*jobs):
        runner = CountingRunner(10_000)
        runner.limits = StepLimits.for_threads(16)
        core = GeneratingCore(runner, HostSampler(VOCAB), speculate=False)
        for job in jobs:
            core.add(job)
        core.step()
        return runner.tokens

    assert tokens_in_first_step(request([text(900)], 4)) == 900
    assert tokens_in_first_step(request([text(900)], 4), chat()) < 100


def test_a_cached_history_does_not_make_a_chat_heavy():
    core, history = core_with(), text(1400)
    work_until_done(core, chat(history))
    alone = work_until_done(core, chat(history))
    core.add(request([text(1000)], 4))
    core.step()
    assert work_until_done(core, chat(history)) < 2 * alone


def test_a_chat_takes_blocks_from_a_request_that_holds_them_all():
    core, heavy = core_with(4 * 64), request([text(1010) for _ in range(16)], 14)
    core.add(heavy)
    while core.scheduler.pool.available:
        core.step()
    assert work_until_done(core, chat()) < 3 * work_until_done(core_with(), chat())
    work_until_done(core, heavy)
    assert core.runner.tokens < 1.01 * 16 * 1024


@pytest.mark.parametrize(
    ("blocks", "clients"), [(10_000, 1), (10_000, 100), (252, 8)], ids=["one client", "no slot", "no blocks"]
)
def test_heavy_work_finishes_under_endless_chats(blocks, clients):
    core, chats, heavy = core_with(blocks), [], request([text(4000)], 4)
    for step in range(2000):
        chats = [job for job in chats if job.unfinished]
        if len(chats) < clients:
            chats += [chat() for _ in range(min(clients - len(chats), 1 + clients // 8))]
        for job in [*chats, *[heavy] * (step == 20)]:
            core.add(job)
        core.step()
        if not heavy.unfinished:
            break
    assert heavy.usage.completion_tokens == 4


def test_prompts_that_come_together_compute_their_shared_prefix_once():
    core, system = core_with(), text(2000)
    work_until_done(core, *(chat(system) for _ in range(20)))
    assert core.runner.tokens < 2000 + 256 + 20 * 45


def test_many_streams_never_pause_for_a_newcomer():
    core, streams = core_with(), [request([text(400)], 200) for _ in range(40)]
    for job in streams:
        core.add(job)
    while not streams[-1].usage.completion_tokens:
        core.step()
    before = [job.usage.completion_tokens for job in streams]
    work_until_done(core, chat())
    assert [job.usage.completion_tokens - 8 for job in streams] == before


def test_ten_long_chats_stay_cached_even_if_the_model_is_parked():
    core, histories = core_with(), [text(2000) for _ in range(10)]
    for history in histories:
        work_until_done(core, chat(history))
    core.park()
    for history in histories:
        work_until_done(core, turn := chat(history))
        assert turn.usage.cached_tokens == 2000


def encoder_core():
    runner = CountingRunner(10_000)
    runner.limits = StepLimits().for_encoder(512)
    return PoolingCore(runner)


def to_embed(*lengths):
    job = Job(Usage(sum(lengths)))
    job.unfinished = [
        Text(job, i, Sequence(tokens=text(n), group=job.group, first_logit=n - 1), np.ravel)
        for i, n in enumerate(lengths)
    ]
    return job


@pytest.mark.parametrize("bulk", [[[512] * 2048], [[3] * 2048], [[200] * 100] * 40], ids=["long", "short", "many"])
def test_a_query_waits_for_at_most_one_text_of_others_in_its_own_step(bulk):
    core = encoder_core()
    for lengths in bulk:
        core.add(to_embed(*lengths))
    for _ in range(12):
        core.step()
        assert work_until_done(core, to_embed(8)) <= STEP + 8 + 2 * 512


def test_a_query_waits_for_only_a_share_of_the_pass_over_a_long_text():
    core, long_texts = encoder_core(), to_embed(8192, 8192)
    core.add(long_texts)
    for _ in range(12):
        core.step()
        assert work_until_done(core, to_embed(8)) <= STEP + 8 + 32
    assert len(long_texts.unfinished) == 2


def test_a_large_request_goes_on_under_a_flood_of_texts_that_fill_every_step():
    core, large = encoder_core(), to_embed(*[500] * 4)
    core.add(large)
    for _ in range(4 * 66):
        for _ in range(3):
            core.add(to_embed(250))
        core.step()
    assert not large.unfinished
