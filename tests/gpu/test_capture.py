"""The rules of capturing graphs. On a GPU they are tested on torch itself, and elsewhere on a stand-in for it."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from kobento.runners.base import BLOCK_SIZE, Chunk, RunnerOptions
from kobento.runners.hf import capture_lock, packed
from kobento.runners.hf.attention import torch_attention
from kobento.runners.hf.probe import AttentionCall
from tests import tiny
from tests.runners.test_families import choose
from tests.support import ROOT

pytest.importorskip("triton", reason="Triton is for Linux only")

from kobento.runners.cuda import capture
from kobento.runners.cuda.runner import CudaRunner, sized_runner
from tests.gpu.models import DEVICE, choose_as_on_a_gpu
from tests.gpu.stand_in import StandIn

WIDTH = 262144 if DEVICE == "cuda" else 1024  # on a card, the logits must outweigh a cuBLAS workspace
LIMITS = packed.limits_on(DEVICE)
LOGIT_BYTES = LIMITS.outputs * WIDTH * 4  # of the largest step
FRACTION = 0.002 if DEVICE == "cuda" else 0.5
WITH_GRAPHS, WITHOUT_GRAPHS = "packed+triton+graphs", "packed+triton"


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    """Is None on a GPU."""
    if DEVICE == "cuda":
        gc.collect()  # so that no earlier test's memory is freed while this one measures
        return None
    kv_budget = packed._kv_budget
    monkeypatch.setattr(packed, "_kv_budget", lambda options, _: kv_budget(options, "cuda"))
    monkeypatch.setattr("kobento.runners.cuda.runner.capturer_on", lambda _: capture.Capturer())
    monkeypatch.setattr(capture, "_idle_streams", [])
    monkeypatch.setattr(capture, "_abandoned", [])
    return StandIn(monkeypatch)


class Multiples:
    """A TorchModel whose logits are its token's multiples. It calls `fault` with its batch, at the end of a pass."""

    dtype = torch.float32
    vocab_size = WIDTH
    rope_boundary = None

    def __init__(self, fault=None):
        self.stores = {0: AttentionCall(store=0, kv_heads=1, key_size=8, value_size=8, window=None)}
        self.fault = fault
        self.passes = 0
        self._factors = torch.arange(WIDTH, dtype=torch.float32, device=DEVICE)[None]

    def to(self, device):
        """Does nothing, since its one row may stay on the card."""

    def __call__(self, step):
        self.passes += 1
        logits = step.batch.tokens[step.batch.output_rows].float()[:, None] @ self._factors
        if self.fault:
            self.fault(step.batch)
        return logits


def build(model, *, graphs=True):
    options = RunnerOptions(gpu_kv_fraction=FRACTION)
    return sized_runner(CudaRunner, model, 32768, options, DEVICE, LIMITS, graphs=graphs)


def passes_of_a_step(runner, from_host=None):
    """Checks a step's logits, and returns how many passes it made in Python. A replay makes none."""
    before = runner._model.passes
    runner._fill([Chunk(sequence_id=0, tokens=[7, 5, 3], start=0, blocks=[0], outputs=2)])
    assert runner._run(from_host or {}, None)[:, :4].tolist() == [[0, 5, 10, 15], [0, 3, 6, 9]]
    return runner._model.passes - before


def replays(runner, from_host=None):
    """Whether its steps are graphs, once it has had one step in which to capture them."""
    passes_of_a_step(runner, from_host)
    return passes_of_a_step(runner, from_host) == 0


def with_adapter():
    return {"amendments": torch.ones(3, 2).numpy()}


def reserved_bytes():
    capture_lock.empty_cache()
    return torch.cuda.memory_reserved()


def read_on_the_host(batch):
    batch.tokens[0].item()


def run_out_of_memory(batch):
    if DEVICE == "cpu":
        raise torch.OutOfMemoryError("CUDA out of memory")
    torch.empty(1 << 40, device=DEVICE)


def while_capturing(fault):
    """Returns the fault for the captures of 128 rows only. By then, the pool has the graphs of larger shapes."""

    def in_a_capture(batch):
        if torch.cuda.is_current_stream_capturing() and batch.shape.rows == 128:
            fault(batch)

    return in_a_capture


def in_large_steps(fault):
    return lambda batch: batch.shape.rows > 64 and fault(batch)


FAULTS = {
    "a read on the host": (while_capturing(read_on_the_host), "stream is capturing"),
    "no memory in a capture": (while_capturing(run_out_of_memory), "out of memory"),
    "no memory in a first run": (in_large_steps(run_out_of_memory), "out of memory"),
}


def test_all_shapes_share_the_memory_of_the_largest():
    runner = build(Multiples())
    runner._fill([Chunk(sequence_id=0, tokens=[0], start=0, blocks=[0], outputs=1)])  # this allocates the KV pool
    before = reserved_bytes()
    assert replays(runner)
    outputs = LOGIT_BYTES if DEVICE == "cuda" else 0  # the stand-in counts only what captures allocate
    assert LOGIT_BYTES <= reserved_bytes() - before - outputs < 1.9 * LOGIT_BYTES
    assert replays(runner, with_adapter())
    assert reserved_bytes() - before - 2 * outputs < 1.9 * LOGIT_BYTES


def test_the_kv_pool_is_a_share_of_what_the_graphs_leave():
    def pool_bytes(graphs):
        runner = build(Multiples(), graphs=graphs)
        return runner.block_count * BLOCK_SIZE * runner.kv_bytes_per_token

    assert pool_bytes(graphs=False) - pool_bytes(graphs=True) >= FRACTION * LOGIT_BYTES


def test_parking_frees_the_graphs_and_waking_takes_no_new_stream():
    runner = build(Multiples())
    assert replays(runner)
    stream = runner._capturer._stream
    awake = reserved_bytes()
    runner.park()
    assert reserved_bytes() <= awake - LOGIT_BYTES
    assert replays(runner)
    assert runner._capturer._stream is stream


def test_one_runners_graphs_outlive_anothers():
    kept, dropped = build(Multiples()), build(Multiples())
    assert replays(kept)
    assert replays(dropped)
    del dropped
    capture_lock.empty_cache()
    assert passes_of_a_step(kept) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_capture_costs_only_that_runners_graphs(fault, caplog):
    serving = build(Multiples())
    assert replays(serving)
    failing, cause = FAULTS[fault]
    runner = build(Multiples(failing))
    assert (runner.name, passes_of_a_step(runner)) == (WITHOUT_GRAPHS, 1)
    (warning,) = [message for message in caplog.messages if "without CUDA graphs" in message]
    assert cause in warning
    assert "previous error" not in warning

    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert 0 <= torch.rand(1, device=DEVICE).item() < 1
    assert passes_of_a_step(serving) == 0
    assert replays(build(Multiples()))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_capture_gives_its_memory_back(fault):
    if DEVICE == "cuda" and fault == "a read on the host" and torch.__version__.startswith("2.13."):
        pytest.skip("torch 2.13 keeps the pool of an invalid capture")
    model = Multiples(FAULTS[fault][0])
    before = reserved_bytes()
    build(model)
    assert reserved_bytes() - before < LOGIT_BYTES


@pytest.mark.skipif(DEVICE == "cuda", reason="only the stand-in can behave as another version")
def test_a_torch_that_clears_up_itself_has_its_pool_left_alone(stand_in):
    stand_in.clears_up_after_invalid_captures = True
    assert build(Multiples(while_capturing(read_on_the_host))).name == WITHOUT_GRAPHS
    assert list(stand_in.pool_users.values()) == [1]  # the failed graph's, which is torch's to release
    assert replays(build(Multiples()))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_capture_that_fails_on_waking_is_tried_again_only_at_the_next_waking(fault):
    model = Multiples()
    runner = build(model)
    runner.park()
    model.fault, _ = FAULTS[fault]
    passes_of_a_step(runner)
    assert (runner.name, passes_of_a_step(runner)) == (WITHOUT_GRAPHS, 1)
    runner.park()
    model.fault = None
    assert replays(runner)
    assert runner.name == WITH_GRAPHS


@pytest.mark.parametrize("fault", FAULTS)
def test_a_capture_that_fails_at_the_first_adapter_leaves_the_base_its_graphs(fault):
    failing, _ = FAULTS[fault]
    runner = build(Multiples(lambda batch: batch.from_host and failing(batch)))
    assert replays(runner)
    assert not replays(runner, with_adapter())
    assert replays(runner)


def test_a_kernel_that_fails_outside_a_capture_fails_the_runner():
    def fail(batch):
        raise RuntimeError("out of shared memory")

    with pytest.raises(RuntimeError, match="out of shared memory"):
        build(Multiples(in_large_steps(fail)))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert replays(build(Multiples()))


def test_a_transformers_class_that_reads_on_the_host_is_served_without_graphs(tmp_path, monkeypatch):
    """Attention in torch calls `tolist`, as transformers' experts may."""
    choose_as_on_a_gpu(monkeypatch)
    monkeypatch.setattr("kobento.runners.cuda.runner.triton_attention", torch_attention)
    chosen = choose(tiny.save(tmp_path, "olmo"))
    assert chosen.runner.name == WITHOUT_GRAPHS
    assert chosen.reason.endswith("it matches transformers' forward pass")


MEANWHILE = {
    "loads": lambda _: build(Multiples()),
    "captures for its first adapter": lambda others: passes_of_a_step(others[0], with_adapter()),
    "is parked": lambda others: others[0].park(),
    "is unloaded": lambda others: others.clear(),
    "checks the context after an error": lambda _: capture_lock.synchronize(),
}


@pytest.mark.parametrize("action", MEANWHILE)
def test_a_capture_survives_what_another_model_does_meanwhile(action):
    others = [build(Multiples())]
    assert replays(others[0])
    model = Multiples()
    runner = build(model)
    started = []

    with ThreadPoolExecutor(1) as other_thread:

        def interfere(batch):
            if not started:
                assert other_thread.submit(passes_of_a_step, others[0]).result() == 0  # a replay doesn't wait
                started.append(other_thread.submit(MEANWHILE[action], others))
                wait(started, timeout=0.2)  # if it wrongly goes ahead, it does so within this capture

        model.fault = while_capturing(interfere)
        assert replays(runner)
        started[0].result()
    assert [each.name for each in (runner, *others)] == [WITH_GRAPHS] * (1 + len(others))


def test_the_collector_may_drop_a_runner_in_the_middle_of_anothers_capture():
    others = [build(Multiples())]
    assert replays(others[0])
    model = Multiples()
    runner = build(model)
    model.fault = while_capturing(lambda _: others.clear())
    assert replays(runner)
    assert not others


def test_nothing_synchronises_or_empties_the_cache_past_the_lock():
    files = [file for folder in ("kobento", "runners", "converters") for file in (ROOT / folder).rglob("*.py")]
    calls = r"torch\.(cuda|accelerator)\.(synchronize|empty_cache|graph|CUDAGraph)\("
    assert {file.name for file in files if re.search(calls, file.read_text())} == {"capture.py", "capture_lock.py"}
