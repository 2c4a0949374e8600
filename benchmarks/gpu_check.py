"""Tests the GPU path, then measures it on random models of real shapes. Without a GPU, on the CPU with a tiny one."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

NEEDED = {"torch": "", "triton": "", "numba": "", "pytest": "", "transformers": "5.27", "llguidance": "1.9"}
NEEDED |= {"filelock": "", "xxhash": ""}
WHEELS = "transformers==5.27.1 tokenizers==0.23.3 huggingface_hub==2.8.0 safetensors==0.8.0 llguidance==1.9.1"
WHEELS += " xxhash"
GPU_SHAPES = ("SmolLM2-360M", "Gemma 3 270M", "Llama 1B", "JuliaGPT")
STREAMS = 64
PROMPT = 32


def _missing() -> list[str]:
    installed = {
        distribution.name.lower().replace("-", "_"): distribution.version for distribution in metadata.distributions()
    }
    return [
        f"{name} {wanted}".strip()
        for name, wanted in NEEDED.items()
        if not installed.get(name, "-").startswith(wanted) or name not in installed
    ]


def _seconds(work: Callable[[], object]) -> float:
    """Of a second run, so that warming up doesn't count."""
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _measure(shape: str, device: str, tokens: int) -> list[Any]:
    import torch
    from transformers import GenerationConfig

    from benchmarks.models import load, save_random, seconds_for
    from kobento.runners.hf.loading import load_hf_model

    with tempfile.TemporaryDirectory() as scratch:
        model = load(save_random(shape, Path(scratch)))
        rng = random.Random(0)
        runner = model.selected.runner.name
        dtype = model.selected.precision
        weight_bytes = model.checkpoint.weight_bytes()
        print(f"{shape}: {runner}; {model.selected.reason}", flush=True)

        def prompts(count: int) -> list[list[int]]:
            return [rng.choices(range(3, 38), k=PROMPT) for _ in range(count)]

        solo = tokens / _seconds(lambda: seconds_for(model, prompts(1), tokens, repetition_penalty=1))
        crowd = STREAMS * tokens / _seconds(lambda: seconds_for(model, prompts(STREAMS), tokens, repetition_penalty=1))
        model.core.park()

        hf_model = load_hf_model(Path(scratch), dtype).to(device)
        hf_model.generation_config = config = GenerationConfig(
            max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
        )
        generate = tokens / _seconds(lambda: hf_model.generate(torch.tensor(prompts(1), device=device)).tolist())
        batching = STREAMS * tokens / _seconds(lambda: _batched(hf_model, prompts(STREAMS), config))
    gigabyte = torch.ones(1 << 28, device=device)
    bandwidth = 10 * gigabyte.nbytes / _seconds(lambda: [gigabyte.sum().item() for _ in range(10)])
    return [shape, runner, solo, solo / generate, crowd, crowd / batching, solo * weight_bytes / bandwidth]


def _batched(hf_model: Any, prompts: list[list[int]], config: Any) -> None:
    results = hf_model.generate_batch(prompts, generation_config=config, progress_bar=False, persistent_manager=True)
    assert [len(result.generated_tokens) for result in results.values()] == [config.max_new_tokens] * len(prompts)


def main() -> None:
    if missing := _missing():
        sys.exit(f"This needs {', '.join(missing)}. Bring these wheels, with any that they require:\n  {WHEELS}")
    import torch

    from benchmarks.report import print_table

    on_gpu = torch.cuda.is_available()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(not on_gpu))}
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "--noconftest", "-q", "tests/gpu"], env=environment, check=False
    )
    rows = [_measure(shape, "cuda", 128) for shape in GPU_SHAPES] if on_gpu else [_measure("tiny", "cpu", 8)]
    header = ["", "runner", "one stream, tokens/s", "x generate (5)", f"{STREAMS} streams, tokens/s"]
    header += ["x continuous batching (1.5)", "share of bandwidth (0.5 for 1B)"]
    print_table(
        torch.cuda.get_device_name() if on_gpu else "No GPU: this shows only that the command works", header, rows
    )
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
