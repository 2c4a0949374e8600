"""Tests the GPU path, then measures it on random models of real shapes.

Without a GPU, it measures a tiny model on the CPU.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

OF_THE_HOST = ("torch", "triton", "numba", "pytest")  # too large to bring, or on any machine that is set up for CUDA
# With what they require, these are all else that the check imports.
WHEELS = (
    "transformers",
    "tokenizers",
    "huggingface_hub",
    "safetensors",
    "llguidance",
    "gguf",
    "psutil",
    "xxhash",
    "peft",
    "accelerate",
)
# What those wheels require, and a machine with an older transformers may lack or have too old.
THEIR_REQUIREMENTS = ("anyio", "click", "hf-xet", "httpcore2", "httpx2", "idna", "kernels", "tomlkit", "truststore")
VERSION_PREFIXES = {"transformers": "5.27.", "llguidance": "1.9."}
CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
GPU_SHAPES = ("SmolLM2-360M", "Gemma 3 270M", "Llama 1B", "JuliaGPT")
PROMPT = 32
LONG_PROMPT = 4000


def missing_packages() -> list[str]:
    """Returns the needed packages that aren't installed, or of which Python would import another version."""
    missing = []
    for name in (*OF_THE_HOST, *WHEELS):
        prefix = VERSION_PREFIXES.get(name, "")
        try:
            is_usable = metadata.version(name).startswith(prefix)
        except metadata.PackageNotFoundError:
            is_usable = False
        if not is_usable:
            missing.append(f"{name} {prefix}x" if prefix else name)
    return missing


def wheels_to_bring() -> list[str]:
    """Returns WHEELS at the versions that `make install` takes, and then their requirements."""
    pins = {line.partition("==")[0]: line for line in CONSTRAINTS.read_text().splitlines()}
    return [*(pins[name] for name in WHEELS), *THEIR_REQUIREMENTS]


def _seconds(work: Callable[[], object]) -> float:
    """Returns the time of a second run, so that warming up doesn't count."""
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _measure(shape: str, device: str, tokens: int, streams: tuple[int, int]) -> list[Any]:
    """Returns the table's row for one shape: Kobento's speeds, each with how many times transformers' it is."""
    import torch
    from transformers import GenerationConfig

    from benchmarks.models import load, save_random, seconds_for
    from kobento.runners.hf.loading import load_hf_model

    with tempfile.TemporaryDirectory() as scratch:
        model = load(save_random(shape, Path(scratch)))
        rng = random.Random(0)
        runner = model.selected.runner.name
        dtype = model.selected.precision
        weight_bytes = model.plan.weight_bytes()
        print(f"{shape}: {runner}; {model.selected.reason}", flush=True)

        def prompts(count: int, length: int = PROMPT) -> list[list[int]]:
            return [rng.choices(range(3, 38), k=length) for _ in range(count)]

        def generate_for(count: int) -> None:
            seconds_for(model, prompts(count), tokens, repetition_penalty=1)

        solo = tokens / _seconds(partial(generate_for, 1))
        crowds = [_seconds(partial(generate_for, count)) for count in streams]
        length = min(LONG_PROMPT if device == "cuda" else 2 * PROMPT, model.inputs.context - 1)
        prefill = _seconds(lambda: seconds_for(model, prompts(1, length), 1, repetition_penalty=1))
        model.core.park()

        hf_model = load_hf_model(Path(scratch), dtype).to(device)
        config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
        hf_model.generation_config = config
        hf_solo = tokens / _seconds(lambda: hf_model.generate(torch.tensor(prompts(1), device=device)).tolist())
        with torch.inference_mode():
            ids = torch.tensor(prompts(1, length), device=device)
            hf_prefill = _seconds(lambda: hf_model(ids, logits_to_keep=1).logits.argmax().item())
        batching = [_batching_seconds(hf_model, partial(prompts, count), config) for count in streams]
    gigabyte = torch.ones(1 << 28, device=device)
    # The ten reads wait for the device only once, at the conversion to a float.
    bandwidth = 10 * gigabyte.nbytes / _seconds(lambda: float(sum(gigabyte.sum() for _ in range(10))))
    row = [shape, runner, solo, solo / hf_solo, solo * weight_bytes / bandwidth]
    for count, ours, theirs in zip(streams, crowds, batching, strict=True):
        row += [count * tokens / ours, theirs / ours]
    return [*row, f"{length:,} in {1e3 * prefill:.1f} ms", hf_prefill / prefill]


def _batching_seconds(hf_model: Any, new_prompts: Callable[[], list[list[int]]], config: Any) -> float:
    """Returns the time that transformers' continuous batching takes for the prompts.

    transformers sizes its manager for the first batch, and gives it most of the card. So each load has its own.
    On a CPU it would take most of the machine's memory, so there it gets a few blocks.
    """
    from transformers import ContinuousBatchingConfig

    on_cpu = hf_model.device.type == "cpu"
    sizes = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256) if on_cpu else None

    def generate() -> None:
        prompts = new_prompts()  # so that a second run finds no prefix cached
        results = hf_model.generate_batch(
            prompts, generation_config=config, continuous_batching_config=sizes, persistent_manager=True
        )
        assert [len(result.generated_tokens) for result in results.values()] == [config.max_new_tokens] * len(prompts)

    seconds = _seconds(generate)
    hf_model.destroy_cached_continuous_batching_manager()
    return seconds


def main() -> None:
    if missing := missing_packages():
        wheels = " ".join(wheels_to_bring())
        sys.exit(f"This needs {', '.join(missing)}. Bring these wheels, with any more that they require:\n  {wheels}")
    import torch

    from benchmarks.report import print_table

    on_gpu = torch.cuda.is_available()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0" if on_gpu else "1"}
    pytest = [sys.executable, "-m", "pytest", "--noconftest", "-p", "tests.shared_child"]
    tests = subprocess.run([*pytest, "-q", "tests/gpu"], env=environment, check=False)
    if on_gpu:
        streams = (64, 256)
        rows = [_measure(shape, "cuda", tokens=128, streams=streams) for shape in GPU_SHAPES]
    else:
        streams = (2, 4)
        rows = [_measure("tiny", "cpu", tokens=8, streams=streams)]
    # The figures in brackets are the targets.
    header = ["", "runner", "one stream, tokens/s", "x generate (8)", "share of bandwidth (0.5 for 1B)"]
    for count in streams:
        header += [f"{count} streams, tokens/s", "x continuous batching (2)"]
    header += ["a prompt's tokens", "x a forward pass (1)"]
    title = torch.cuda.get_device_name() if on_gpu else "No GPU: this shows only that the command works"
    print_table(title, header, rows)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
