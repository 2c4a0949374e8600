"""How far narrow weights move the model's distribution from float32, beside llama.cpp's Q8_0."""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.models import SMOLLM2, hub_folder, load
from benchmarks.report import print_table
from kobento.engine.models.model import Model
from kobento.runners.base import Chunk, blocks_for

TEXT = "\n".join(topics[name] for name in ("execmodel", "types", "exceptions"))  # from Python's own manual
CHUNKS = 8
LENGTH = 512  # as llama-perplexity does, only the second half of each chunk is scored


def _logprobs(model: Model, ids: list[int]) -> torch.Tensor:
    rows = []
    blocks = list(range(blocks_for(LENGTH)))
    for first in range(0, CHUNKS * LENGTH, LENGTH):
        for start in range(0, LENGTH, 128):
            chunk = Chunk(0, ids[first + start : first + start + 128], start, blocks, 128 * (start >= LENGTH // 2))
            rows.append(torch.tensor(model.selected.runner.forward([chunk])))
    return torch.cat(rows).view(CHUNKS, LENGTH // 2, -1)[:, :-1].log_softmax(-1)


def accuracy(peers: Path) -> None:
    exact = load(hub_folder(SMOLLM2), "float32")
    ids = exact.inputs.prompter.encode_text(TEXT)
    targets = torch.tensor(ids[: CHUNKS * LENGTH]).view(CHUNKS, LENGTH, 1)[:, LENGTH // 2 + 1 :]
    reference = _logprobs(exact, ids)
    rows = []
    for weights in ("bfloat16", "int8"):
        ours = _logprobs(load(hub_folder(SMOLLM2), weights), ids)
        divergence = (reference.exp() * (reference - ours)).sum(-1).mean()
        ratio = (reference - ours).gather(2, targets).mean().exp()
        rows.append((f"Kobento {weights}", f"{divergence:.5f}", f"{ratio:.4f}"))

    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text")).write_text(TEXT)
        command = [
            str(peers / "build/bin/llama-perplexity"),
            "-f",
            str(text),
            "-c",
            str(LENGTH),
            "--chunks",
            str(CHUNKS),
        ]
        command += ["--kl-divergence-base", f"{scratch}/base", "-m"]
        subprocess.run([*command, str(peers / "f32.gguf")], capture_output=True, check=True)
        output = subprocess.check_output(
            [*command, str(peers / "q8_0.gguf"), "--kl-divergence"], stderr=subprocess.STDOUT, text=True
        )
    theirs = [re.findall(rf"Mean\s+{label}\s*:\s*([\d.]+)", output)[0] for label in ("KLD", r"PPL\(Q\)/PPL\(base\)")]
    print_table("Against float32", ["", "mean KL divergence", "perplexity ratio"], [*rows, ("llama.cpp Q8_0", *theirs)])
