"""Measures how far narrow weights move a model's distribution from float32, beside llama.cpp's quantisations."""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.models import SMOLLM2, SMOLLM2_1_7B, hub_folder, load
from benchmarks.report import print_table
from kobento.check.quantising import kl_divergences
from kobento.engine.models.model import Model
from kobento.runners.base import Logits
from kobento.runners.selection.parity import runner_logits

TEXT = "\n".join(topics[name] for name in ("execmodel", "types", "exceptions"))  # from Python's own manual
CHUNKS = 8
LENGTH = 512  # as llama-perplexity does, only the second half of each chunk is scored
HEADER = ["", "weights, MB", "mean KL divergence"]


def _logits(model: Model) -> Logits:
    """Returns the logits of the tokens that are scored in each chunk of TEXT."""
    ids = model.inputs.prompter.encode_text(TEXT)
    chunks = (ids[first : first + LENGTH - 1] for first in range(0, CHUNKS * LENGTH, LENGTH))
    return np.concatenate(
        [runner_logits(model.selected.runner, chunk, LENGTH // 2 - 1, stride=128) for chunk in chunks]
    )


def _ours(repo: str, contenders: dict[str, tuple[Path, str]]) -> list[list[str]]:
    """Returns a row for each contender, which is a model's path and the weights to load it with."""
    reference = _logits(load(hub_folder(repo), "float32"))

    def measured(model: Model) -> list[str]:
        divergence = np.mean(kl_divergences(reference, _logits(model)))
        return [f"{model.plan.weight_bytes() / 1e6:,.1f}", f"{divergence:.5f}"]

    return [[f"Kobento {name}", *measured(load(path, weights))] for name, (path, weights) in contenders.items()]


def accuracy(peers: Path) -> None:
    contenders = {weights: (hub_folder(SMOLLM2), weights) for weights in ("bfloat16", "int8", "int4")}
    rows = _ours(SMOLLM2, contenders | {"from the Q4_K_M file": (peers / "q4_k_m.gguf", "auto")})
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text")
        text.write_text(TEXT)
        command = [str(peers / "build/bin/llama-perplexity"), "-f", str(text), "-c", str(LENGTH)]
        command += ["--chunks", str(CHUNKS), "--kl-divergence-base", f"{scratch}/base", "-m"]
        subprocess.run([*command, str(peers / "f32.gguf")], capture_output=True, check=True)
        for kind in ("q8_0", "q4_0", "q4_k_m"):
            file = peers / f"{kind}.gguf"
            output = subprocess.check_output([*command, file, "--kl-divergence"], stderr=subprocess.STDOUT, text=True)
            divergence = re.findall(r"Mean\s+KLD\s*:\s*([\d.]+)", output)[0]
            rows.append([f"llama.cpp {file.stem.upper()}", f"{file.stat().st_size / 1e6:,.1f}", divergence])
    print_table("SmolLM2-135M against float32", HEADER, rows)


def accuracy_at_4_bits(peers: Path) -> None:
    """Compares int4 with Q4_0 on the small model, and with Q4_K_M on a larger one.

    Kobento runs the peer's files too. `accuracy` shows that this gives the peer's own figure.
    """
    small = {"int4": (hub_folder(SMOLLM2), "int4"), "from the Q4_0 file": (peers / "q4_0.gguf", "auto")}
    print_table("SmolLM2-135M against float32", HEADER, _ours(SMOLLM2, small))
    large = {
        "int4": (hub_folder(SMOLLM2_1_7B), "int4"),
        "from the Q4_K_M file": (peers / "1.7b-q4_k_m.gguf", "auto"),
    }
    print_table("SmolLM2-1.7B against float32", HEADER, _ours(SMOLLM2_1_7B, large))
