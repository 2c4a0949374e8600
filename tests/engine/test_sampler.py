import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kobento.engine.errors import GenerationFailed
from kobento.engine.generation.penalties import Penalties
from kobento.engine.generation.sampler.logits import Ranking, RowSampler, uniform
from kobento.engine.requests import SamplingParams
from kobento.runners.cpu.drawing import Draw, SharedDrawer
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.native.draw import NOT_FINITE


def row(size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


@given(
    size=st.sampled_from([1, 7, 38, 1001, 5000]),
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.05, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 10**6]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
@pytest.mark.every_cpu
def test_it_draws_from_the_distribution_that_transformers_gives(size, seed, temperature, top_k, top_p, min_p):
    scores = torch.tensor(row(size, seed))[None].double()
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or size), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    probabilities = MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()
    sampling, sampler = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p), RowSampler(size)
    for chance in (0.0, 0.13, 0.5, 0.87, 1 - 2**-53):
        token = sampler.sample(row(size, seed), sampling, chance)
        assert probabilities[token] > 0
        assert probabilities[:token].sum() - 1e-3 <= chance <= probabilities[: token + 1].sum() + 1e-3


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-9])
def test_a_cold_draw_takes_the_best(temperature):
    assert RowSampler(1001).sample(row(1001), SamplingParams(temperature=temperature), 0.9) == row(1001).argmax()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(bad, temperature):
    logits = row(38)
    logits[37] = bad
    with pytest.raises(GenerationFailed):
        RowSampler(38).sample(logits, SamplingParams(temperature=temperature), 0.5)
    with pytest.raises(GenerationFailed):
        Ranking(logits, 1)


@pytest.mark.every_cpu
@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads_draw_the_tokens_that_one_does_and_a_nan_fails_only_its_row(threads):
    sampling = SamplingParams(temperature=0.7, top_k=0, top_p=0.9, min_p=0.01)
    rows = [row(20_000 - seed, seed) for seed in range(64)]
    wanted = [RowSampler(20_000).sample(logits, sampling, 0.6) for logits in rows]
    rows[5][9], wanted[5] = np.nan, NOT_FINITE
    draws = [Draw(logits, len(logits), 0.7, top_k=0, top_p=0.9, min_p=0.01, chance=0.6) for logits in rows]
    assert SharedDrawer(ThreadPool(threads), 20_000).tokens(draws) == wanted


def test_penalties():
    logits, visible = row(10), [1, 2, 2, 3, 3, 3]
    wanted = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([visible]), torch.tensor(logits)[None])[0].numpy()
    wanted[[2, 3, 9]] += [-0.25 - 0.5, -0.75 - 0.5, 7]
    sampling = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.25, presence_penalty=0.5, logit_bias={9: 7})
    penalties = Penalties(sampling)
    penalties.changes([7, 8, 1], [])  # from which the context then slides
    for count in range(5):
        changes = penalties.changes(visible[: 2 + count], visible[2 : 2 + count])
    changes.apply(logits, np.where)
    np.testing.assert_allclose(logits, wanted, rtol=1e-6)


@pytest.mark.parametrize(("size", "count"), [(3, 5), (38, 0), (64, 20), (5003, 5)])
@pytest.mark.every_cpu
def test_ranking_equals_log_softmax(size, count):
    ranking, wanted = Ranking(row(size), count), torch.tensor(row(size)).log_softmax(0)
    assert [token for token, _ in ranking.top] == wanted.topk(min(count, size)).indices.tolist()
    assert [ranking.logprob(token) for token in range(size)] == pytest.approx(wanted.tolist(), abs=1e-5)


def test_random_numbers_are_uniform_and_depend_on_seed_choice_and_position():
    numbers = [
        uniform(seed, choice, position) for seed in (0, -1, 2**70) for choice in range(10) for position in range(100)
    ]
    assert len(set(numbers)) == len(numbers)
    assert np.histogram(numbers, 10, (0, 1))[0].min() > 240
