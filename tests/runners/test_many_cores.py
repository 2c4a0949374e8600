"""Law 1 on more threads than a step's attention has tasks, and the parts that only many threads use."""

import random
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from kobento.runners.base import Chunk, StepLimits, blocks_for
from kobento.runners.batch import TOKENS, BatchBuffer
from kobento.runners.cpu import buffers
from kobento.runners.cpu.operations import IN_TASKS, TaskKernels
from kobento.runners.cpu.ops.attention import RECORD_WORDS, Attend, count_attend_tasks
from kobento.runners.cpu.ops.split_attention import AttendInStretches, count_stretch_tasks
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.selection import parity
from tests import tiny
from tests.runners.meeting import Meet, count_meeting_tasks, meet
from tests.runners.test_families import fused, tokens

LENGTH = 2600  # five stretches and a bit
LONG = {"max_position_embeddings": LENGTH, "kv_bytes": 1 << 26}


def on_threads(plan, threads):
    return FusedRunner(plan.description.config, replace(plan, options=replace(plan.options, threads=threads)), LENGTH)


def attention_tasks(runner):
    """The last step's tasks in the last layer's attention: whole, and in the first phase of a split."""
    phases = [op for op, _ in runner.operations if isinstance(op, AttendInStretches)]
    whole = [op for op, _ in runner.operations if isinstance(op, Attend)][-1]
    batch = runner.buffer.batch
    return count_attend_tasks(whole, batch, 0), count_stretch_tasks(phases[-3], batch, 0) if phases else 0


def long_text_logits(runner, seed):
    """Every token's logits, from chunks of random sizes, beside short sequences. Also counts the split steps."""
    rng, ids, rows, split_steps = random.Random(seed), tokens(LENGTH), [], 0
    blocks = rng.sample(range(2, runner.block_count), blocks_for(LENGTH))
    while (done := len(rows)) < LENGTH:
        size = 1 if done % 512 in (511, 0) else min(rng.choice([1, 1, 2, 8, 20, 120]), LENGTH - done)
        chunks = [Chunk(sequence_id=0, tokens=ids[done : done + size], start=done, blocks=blocks, outputs=size)]
        for other in range(rng.choice([0, 0, 1, 2])):
            short = Chunk(sequence_id=1 + other, tokens=tokens(3), start=0, blocks=[other], outputs=0)
            chunks.insert(rng.randint(0, len(chunks)), short)
        rows += list(runner.forward(chunks).copy())
        split_steps += attention_tasks(runner)[0] == 0
    return np.array(rows), split_steps


@pytest.mark.every_cpu
@pytest.mark.parametrize("precision", ["float32", "int8"])  # the two formats of keys and values
@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 1500}), ("gemma2", {"sliding_window": 1025})]
)
def test_a_long_context_has_the_same_bits_whole_and_in_stretches(family, changes, precision):
    plan = tiny.plan(family, precision, **LONG, **changes)
    alone, split_steps = long_text_logits(on_threads(plan, 1), seed=1)
    assert np.isfinite(alone).all()
    assert split_steps == 0
    for threads in (2, 3, 16):
        logits, split_steps = long_text_logits(on_threads(plan, threads), seed=threads)
        assert np.array_equal(logits, alone)
    assert split_steps > 20


def test_attention_is_split_only_when_threads_would_be_idle():
    runner = fused("llama", "float32", threads=8, **LONG)
    kv_heads = tiny.config("llama").num_key_value_heads

    def tasks(streams, start):
        blocks = list(range(blocks_for(LENGTH)))
        runner.forward(
            [Chunk(sequence_id=i, tokens=[1], start=start, blocks=blocks, outputs=1) for i in range(streams)]
        )
        return attention_tasks(runner)

    assert tasks(streams=1, start=2500) == (0, 5 * kv_heads)
    assert tasks(streams=1, start=500) == (kv_heads, 0)
    assert tasks(streams=16, start=2500) == (16 * kv_heads, 0)


def test_a_step_whose_stretches_would_not_fit_in_their_buffer_stays_whole():
    runner = fused("llama", "float32", threads=8, **LONG)
    runner.buffer.fill([Chunk(sequence_id=0, tokens=[1], start=0, blocks=[0], outputs=1)])
    endless = next(op for op, _ in runner.operations if isinstance(op, Attend))._replace(window=10**9)
    for position, tasks in ((100_000, 0), (10_000_000, tiny.config("llama").num_key_value_heads)):
        runner.buffer.batch.positions[0] = position
        assert count_attend_tasks(endless, runner.buffer.batch, 1) == tasks


def test_the_spare_rows_of_amx_do_not_multiply_the_records_of_a_split_step(monkeypatch):
    """With them, the records would be one allocation of over 2 GB, which a small machine refuses."""
    monkeypatch.setattr(buffers, "_SPARE_ROWS", 32)
    runner = on_threads(tiny.plan("llama", "float32", **LONG), threads=2)
    records = [op.records.data for op, _ in runner.operations if isinstance(op, AttendInStretches)]
    assert len({words.ctypes.data for words in records}) == 1
    assert RECORD_WORDS <= records[0].base.size < 2 * RECORD_WORDS


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_nan_in_any_stretch_reaches_the_logits_of_a_split_step(precision):
    def spoil(model):
        model.model.embed_tokens.weight.data[7] = torch.nan

    runner = fused("llama", precision, threads=16, changed=spoil, tie_word_embeddings=False, **LONG)
    blocks = list(range(blocks_for(LENGTH)))

    def last_logits(ids):
        runner.forward([Chunk(sequence_id=0, tokens=ids, start=1000, blocks=blocks, outputs=0)])
        return runner.forward([Chunk(sequence_id=0, tokens=[8], start=2500, blocks=blocks, outputs=1)])

    assert np.isnan(last_logits([7])).all()
    assert attention_tasks(runner)[0] == 0
    assert np.isfinite(last_logits([8] * 8)).all()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_a_step_grows_with_the_threads_and_keeps_its_bits(family):
    plan = tiny.plan(family, "int8", **LONG)
    runners = [on_threads(plan, threads) for threads in (2, 4, 8, 16, 24)]
    assert [runner.limits.tokens for runner in runners] == [256, 256, 512, 1024, 1024]
    first, *others = (parity.runner_logits(runner, tokens(1100), 5) for runner in runners)
    assert all(np.array_equal(first, other) for other in others)


def test_every_helper_is_woken_for_each_step(monkeypatch):
    monkeypatch.setitem(IN_TASKS, Meet, TaskKernels(EntryPoint(count_meeting_tasks), EntryPoint(meet)))
    pool = ThreadPool(16)
    for _ in range(3):
        meeting = Meet(tasks=16, absent=np.array([16]), met=np.zeros(16, np.int64))
        program = AssembledProgram([(meeting, TOKENS)], BatchBuffer(StepLimits(), 1, 1, 1).batch)
        time.sleep(0.05)  # for all the helpers to block
        pool.run(program)
        assert meeting.met.all()
