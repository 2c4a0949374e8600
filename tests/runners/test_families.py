"""The first two laws: batched equals alone, cached equals cold, and every runner agrees with the transformers class."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from kobento.errors import ModelError
from kobento.runners.base import Chunk, RunnerOptions, blocks_for, is_past_rope_boundary
from kobento.runners.cpu.ops.attention import STRETCH
from kobento.runners.cpu.ops.experts import Route
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.files.cache import Cache
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.hf.packed import PackedModel, PackedRunner
from kobento.runners.loading.plan import choose_dtype, plan_load
from kobento.runners.models.storage import INT4_CODINGS
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.select import select_runner
from tests import tiny
from tests.runners.dequantising import dequantised, dequantised_model
from tests.support import TOLERANCES

PRECISIONS = ["float32", "bfloat16", "int8", "int4"]
OPTIONS = RunnerOptions(threads=2, kv_bytes=1 << 24)

# Between them, these families use every operation. Their tests run again on each other instruction set.
ON_EVERY_CPU = {"llama-biased", "mistral", "gpt2-odd", "gemma2", "gemma4-k-eq-v", "qwen3_5_moe"}
assert tiny.FUSED.keys() >= ON_EVERY_CPU


def cases(families):
    return [pytest.param(name, marks=[pytest.mark.every_cpu] if name in ON_EVERY_CPU else []) for name in families]


FUSED = cases(tiny.FUSED)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(tiny.VOCAB), k=count)


def choose(folder, options=OPTIONS):
    plan = plan_load(folder, options)
    return select_runner(plan, plan.context)


def fused(family, precision, threads=2, **changes):
    plan = tiny.plan(family, precision, threads, **changes)
    return FusedRunner(plan.description.config, plan, plan.context)


def long(runner, ids):
    return is_past_rope_boundary(len(ids), runner.rope_boundary)


def state(runner, number):
    """Blocks of its own for each number, from the pool's end."""
    return [runner.block_count - 1 - number * runner.state_blocks - index for index in range(runner.state_blocks)]


def whole(runner, ids):
    """The logits of every position, from one chunk."""
    blocks = list(range(blocks_for(len(ids))))
    return runner.forward(
        [
            Chunk(
                sequence_id=0,
                tokens=ids,
                start=0,
                blocks=blocks,
                outputs=len(ids),
                past_rope_boundary=long(runner, ids),
                state=state(runner, 0),
            )
        ]
    ).copy()


def among_others(runner, ids, seed):
    """The same, in random chunks, in scattered blocks, beside other sequences."""
    rng, rows, done = random.Random(seed), [], 0
    blocks = rng.sample(range(40), 40)
    while done < len(ids):
        size = min(rng.choice([1, 1, 2, 3, 7, 17, 40]), len(ids) - done)
        others = [
            Chunk(
                sequence_id=i,
                tokens=tokens(rng.randint(1, 30), i),
                start=0,
                blocks=blocks[2 * i : 2 * i + 2],
                outputs=1,
                state=state(runner, i),
            )
            for i in range(rng.randint(0, 4))
        ]
        place = rng.randint(0, len(others))
        own = Chunk(
            sequence_id=99,
            tokens=ids[done : done + size],
            start=done,
            blocks=blocks[20:],
            outputs=size,
            past_rope_boundary=long(runner, ids),
            state=state(runner, 4),
        )
        others.insert(place, own)
        rows += list(parity.on_host(runner.forward(others))[place : place + size])
        done += size
    return np.array(rows)


@pytest.mark.parametrize("family", cases(tiny.FAMILIES))
def test_each_family_gets_its_runner_and_matches_the_hf_class(family, tmp_path):
    choice = choose(tiny.save(tmp_path, family))
    expected = "fused" if family in tiny.FUSED else "packed" if family in tiny.PACKED else "plain"
    assert choice.runner.name == expected, choice.reason
    hf_model = load_hf_model(tmp_path, torch.float32)
    for length in (1, tiny.WINDOW - 1, tiny.WINDOW, tiny.WINDOW + 1, tiny.BOUNDARY, tiny.BOUNDARY + 1, 70):
        for decoded in (1, min(length, 12)):
            reference = hf_logits(hf_model, tokens(length), decoded, widen=False)
            assert parity.relative_error(parity.runner_logits(choice.runner, tokens(length), decoded), reference) < 2e-5


def all_experts(family):
    """Returns the setting with which every expert is chosen, so that no token's choice can tip."""
    sizes = tiny.FUSED[family][1]
    experts = sizes.get("num_experts") or sizes.get("num_local_experts")
    return {"num_experts_per_tok": experts} if experts else {}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("family", FUSED)
def test_narrow_weights_stay_within_their_tolerance(family, precision):
    reference = hf_logits(tiny.model(family, **all_experts(family)).bfloat16(), tokens(70), 70)
    served = whole(fused(family, precision, **all_experts(family)), tokens(70))
    assert parity.relative_error(served, reference) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", FUSED)
def test_a_quantised_runner_equals_transformers_on_the_same_weights(family, precision, tmp_path):
    """All that is left to differ is the runner's rounding of its inputs to 8 bits, and of keys and values to 16."""
    folder = tiny.save(tmp_path / "original", family, dtype=torch.bfloat16, **all_experts(family))
    plan = plan_load(folder, replace(OPTIONS, weights=precision))
    served = whole(FusedRunner(plan.description.config, plan, plan.context), tokens(70))
    reference = hf_logits(dequantised_model(plan, folder, tmp_path / "dequantised"), tokens(70), 70)
    assert np.abs(served - reference).max() < 0.1 * np.abs(reference).max()
    assert np.linalg.norm(served - reference) < 0.05 * np.linalg.norm(reference)


@pytest.mark.every_cpu
@pytest.mark.parametrize(("bits", "bound"), [(4, 0.078), (5, 0.041), (6, 0.023), (8, 0.009)])
def test_quantising_moves_a_matrix_no_further_than_its_bits_explain(bits, bound):
    matrix = np.random.default_rng(0).standard_t(5, (64, 576)).astype(np.float32)  # with heavy tails, like real weights
    storage = "int8" if bits == 8 else INT4_CODINGS[bits]
    assert np.linalg.norm(dequantised(matrix, storage) - matrix) < bound * np.linalg.norm(matrix)


@pytest.mark.parametrize("precision", PRECISIONS[:2])
@pytest.mark.parametrize("family", cases(["llama-biased", "mistral", "gemma2"]))
def test_attention_carries_on_from_one_stretch_of_keys_to_the_next(family, precision):
    ids = tokens(STRETCH + 60)
    runner = fused(family, precision)
    logits, *others = (parity.runner_logits(runner, ids, 100, stride=stride) for stride in (1, 13, 99))
    assert all(np.array_equal(logits, other) for other in others)
    reference = hf_logits(tiny.model(family).to(getattr(torch, precision)), ids, 100)
    assert parity.relative_error(logits, reference) < {"float32": 1e-4, "bfloat16": 0.03}[precision]


class RoutedAs(TorchFunctionMode):
    """Gives transformers' routers the experts of the runner's last step. `agreed` says where they chose the same."""

    def __init__(self, runner):
        super().__init__()
        self.routes = [operation for operation, _ in runner.operations if isinstance(operation, Route)]
        self.agreed = []

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        route = self.routes[len(self.agreed)]
        experts, _, counts = route.groups[1 : 1 + 3 * route.groups[0]].reshape(-1, 3).T
        chosen = torch.tensor(experts.repeat(counts)[route.places[: result.indices.numel()]]).view_as(result.indices)
        self.agreed.append((chosen.sort().values == result.indices.sort().values).all(dim=-1).numpy())
        return args[0].gather(-1, chosen), chosen


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("family", cases([*tiny.EXPERTS, "qwen3_5_moe"]))
def test_with_a_choice_of_experts_nearly_every_token_stays_within_it(family, precision, tmp_path):
    """Rounding tips a near tie between experts, and in a hybrid that moves the tokens after it as well.

    So each text is held to the tolerance with the runner's choices, and all together with transformers' own.
    """
    runner = choose(tiny.save(tmp_path, family, dtype=torch.bfloat16), replace(OPTIONS, weights=precision)).runner
    assert runner.name == "fused"
    hf_model, freely_routed = tiny.model(family).bfloat16(), []

    def errors(served, ids):
        reference = hf_logits(hf_model, ids, len(ids))
        return np.abs(served - reference).max(axis=1) / np.abs(reference).max()

    for ids in (tokens(120, seed) for seed in range(5)):
        served = whole(runner, ids)
        freely_routed.append(errors(served, ids))
        with RoutedAs(runner) as routers:
            assert np.quantile(errors(served, ids), 0.9) < TOLERANCES[precision]
        assert np.mean(routers.agreed) > (0.7 if precision == "int4" else 0.9)
    assert np.quantile(freely_routed, 0.85) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FUSED)
def test_fused_logits_are_the_same_bits_in_any_batch_and_on_any_threads(family, precision):
    ids = tokens(120)
    alone, runner = whole(fused(family, precision, threads=1), ids), fused(family, precision, threads=3)
    assert np.array_equal(whole(runner, ids), alone)
    for seed in range(2):
        assert np.array_equal(among_others(runner, ids, seed), alone)


@pytest.mark.parametrize("family", [*tiny.PACKED, "gemma2", "gemma4", "opt-350m", "gpt2"])
def test_packed_logits_agree_with_the_hf_class_in_any_batch(family):
    hf_model = tiny.model(family)
    hf_model.set_attn_implementation("eager")
    reference = hf_logits(hf_model, tokens(60), 60, widen=False)
    runner = PackedRunner(PackedModel(hf_model), 640, OPTIONS, "cpu")
    assert parity.relative_error(among_others(runner, tokens(60), 0), reference) < 2e-5


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5_moe"])
@pytest.mark.every_cpu
def test_a_nan_left_in_a_block_never_reaches_its_next_user(family, precision):
    def spoil(model):
        model.model.embed_tokens.weight.data[7] = torch.nan

    runner = fused(family, precision, changed=spoil, tie_word_embeddings=False)
    clean = whole(runner, [8] * 5)
    assert np.isnan(whole(runner, [7] * 40)).all()
    assert np.array_equal(whole(runner, [8] * 5), clean)


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk(sequence_id=0, tokens=[tiny.VOCAB], start=0, blocks=[0], outputs=1),
        Chunk(sequence_id=0, tokens=[-1], start=0, blocks=[0], outputs=1),
        Chunk(sequence_id=0, tokens=[], start=0, blocks=[0], outputs=1),
        Chunk(sequence_id=0, tokens=[1], start=16, blocks=[0], outputs=1),
        Chunk(sequence_id=0, tokens=[1], start=0, blocks=[10**6], outputs=1),
        Chunk(sequence_id=0, tokens=[1], start=640, blocks=list(range(41)), outputs=1),
        Chunk(sequence_id=0, tokens=[1] * 257, start=0, blocks=list(range(17)), outputs=1),
        Chunk(sequence_id=0, tokens=[1] * 200, start=0, blocks=list(range(17)), outputs=200),
    ],
)
def test_nothing_out_of_range_reaches_the_kernels(chunk):
    with pytest.raises(ValueError, match=r"outside|too many"):
        fused("llama", "float32").forward([chunk])


def test_a_runner_that_disagrees_is_replaced_and_the_reason_is_given(tiny_folder, monkeypatch):
    forward = FusedRunner.forward
    monkeypatch.setattr(FusedRunner, "forward", lambda self, chunks: forward(self, chunks) + 0.1)
    choice = choose(tiny_folder)
    assert choice.runner.name == "packed"
    assert "not fused, as its logits differ" in choice.reason


def test_the_verdict_is_kept_until_the_files_change(tmp_path, monkeypatch):
    folder, options, checks = tiny.save(tmp_path / "m"), RunnerOptions(cache=Cache(tmp_path / "cache", 1 << 30)), []
    checked = parity.checked
    monkeypatch.setattr(parity, "checked", lambda *args: checks.append(1) or checked(*args))
    choose(folder, options), choose(folder, options)
    assert len(checks) == 1
    choose(tiny.save(folder, "qwen3"), options)
    assert len(checks) == 2


@pytest.mark.parametrize(
    ("stored", "weights", "served"),
    [
        (torch.float32, "auto", torch.float32),
        (torch.bfloat16, "auto", torch.bfloat16),
        (torch.float16, "auto", torch.float32),
        (torch.float32, "bfloat16", torch.bfloat16),
        (torch.bfloat16, "int8", torch.int8),
    ],
)
def test_precision(stored, weights, served, tmp_path):
    choice = choose(tiny.save(tmp_path, dtype=stored), RunnerOptions(weights))
    assert (choice.runner.name, f"torch.{choice.precision}") == ("fused", str(served))
    norms = 5 * 36  # which are never quantised
    assert plan_load(tmp_path, RunnerOptions(weights)).weight_bytes() == (
        choice.parameters - norms
    ) * served.itemsize + norms * max(2, served.itemsize)


def test_float16_is_refused_on_a_cpu(tiny_folder):
    with pytest.raises(ModelError, match="for GPUs"):
        choose(tiny_folder, RunnerOptions("float16"))


def test_float16_is_refused_for_gemma_which_overflows_in_it():
    assert choose_dtype(tiny.plan("llama").checkpoint, "float16", "cuda") == "float16"
    with pytest.raises(ModelError, match="overflow in float16"):
        choose_dtype(tiny.plan("gemma3").checkpoint, "float16", "cuda")


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_a_multimodal_model_loads_its_language_model_alone(family, tmp_path):
    full = tiny.multimodal(family)
    full.save_pretrained(tmp_path)
    choice = choose(tmp_path)
    assert choice.runner.name == "fused"
    assert choice.parameters == tiny.model(family).num_parameters() < full.num_parameters()
    reference = hf_logits(full, tokens(20), widen=False)
    assert parity.relative_error(parity.runner_logits(choice.runner, tokens(20)), reference) < 2e-5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_expert_that_no_token_chooses_is_never_read(precision):
    def spoil(model):
        chosen = set()
        for layer in model.model.layers:
            layer.block_sparse_moe.router.register_forward_hook(
                lambda _, __, out: chosen.update(out[0].topk(6)[1][0].tolist())
            )
        model(torch.tensor([[9]]))
        for layer in model.model.layers:
            layer.block_sparse_moe.experts.down_proj.data[sorted(set(range(19)) - chosen)] = torch.nan

    spoiled, clean = (
        fused("granitemoe", precision, num_experts_per_tok=2, **more) for more in ({"changed": spoil}, {})
    )
    assert np.array_equal(whole(spoiled, [9]), whole(clean, [9]))
    assert np.isnan(whole(spoiled, tokens(60))).any()


def test_gemma4_maps_its_per_layer_table_from_the_cache_folder(tmp_path):
    options = replace(OPTIONS, cache=Cache(tmp_path / "cache", 1 << 30))
    (table,) = choose(tiny.save(tmp_path / "m", "gemma4"), options).runner._tables.values()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path / "cache") in line]
    assert any(int(start, 16) <= table.ctypes.data < int(stop, 16) for start, stop in spans)
