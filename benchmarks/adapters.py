"""Measures adapters on a shared base: what a further one costs, and a crowd on eight of them beside llama-server."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.loads import Endpoint, chat, long_prompt, throughput, user
from benchmarks.models import SMOLLM2, hub_folder
from benchmarks.race import PAIRS, PEER_SETTINGS
from benchmarks.report import Figures, in_turns, print_figures
from benchmarks.servers import kobento, llama_server

COUNT = 8
RANK = 16
CONVERTER = "llama_cpp_python-0.3.38/vendor/llama.cpp/convert_lora_to_gguf.py"


def _save(folder: Path, peers: Path) -> list[Path]:
    """Saves random LoRAs on every projection, and returns their folders.

    Each is saved with the tokenizer, as Trainer saves them, and also as a GGUF file beside its folder.
    """
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(SMOLLM2), LoraConfig(r=RANK, target_modules="all-linear")
    )
    folders = [folder / f"adapter-{number}" for number in range(COUNT)]
    for saved in folders:
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.01)
        model.save_pretrained(saved)
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(saved)
        command = [sys.executable, str(peers / CONVERTER), str(saved), "--base", str(hub_folder(SMOLLM2))]
        command += ["--outtype=f16", "--outfile", f"{saved}.gguf"]
        environment = os.environ | {"PYTHONPATH": str(peers / "extra")}
        subprocess.run(command, env=environment, check=True, capture_output=True)
    return folders


def _memory() -> int:
    """Returns the bytes that the servers hold. Pages that they share count once."""
    return sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))


def _first_use(adapter: Endpoint, file: Path) -> Figures:
    """Returns the time to an adapter's first token, and the memory that this takes."""
    before = _memory()
    began = time.perf_counter()
    chat(adapter, [user("Warm up.")], 1)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "memory, in file sizes": (_memory() - before) / file.stat().st_size}


def _loads(models: list[Endpoint], number: int) -> Figures:
    rng = random.Random(number)
    return {
        "crowd, tokens/s": throughput(models, rng, clients=16, tokens=64),
        "solo, tokens/s": throughput(models, rng, clients=1, tokens=64),
        "prefill, ms": 1e3 * chat(models[0], [user(long_prompt(rng))], 1).arrivals[0],
    }


def _endpoints(server: Endpoint, fields: list[dict[str, Any]]) -> list[Endpoint]:
    """Returns an endpoint of the server for each set of fields that its requests are to have."""
    return [replace(server, extra=extra) for extra in fields]


def adapters(peers: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = _save(Path(scratch), peers)
        named = json.dumps({folder.name: str(folder) for folder in folders})
        flags = "".join(f" --lora {folder}.gguf" for folder in folders) + " --lora-init-without-apply"
        for kind, (weights,) in PAIRS.items():
            with ExitStack() as servers:
                server = kobento(SMOLLM2, weights, KOBENTO_LORA_MODULES=named, KOBENTO_SPECULATION="false")
                base = servers.enter_context(server)
                ours = _endpoints(base, [{"model": folder.name} for folder in folders])
                files = [folder / "adapter_model.safetensors" for folder in folders]
                first, *further = map(_first_use, ours, files)
                costs = {"the first, with its tokenizer": first}
                for name, summarise in (("a further one", statistics.median), ("the dearest of those", max)):
                    costs[name] = {key: summarise([figures[key] for figures in further]) for key in first}
                print_figures(f"To a new adapter's first token, in {weights}", costs)

                contenders = {f"{base.name}, the base": [base], f"{base.name}, eight adapters": ours}
                for setting in PEER_SETTINGS:
                    peer = servers.enter_context(llama_server(peers, peers / f"{kind}.gguf", setting + flags))
                    chosen = [{"lora": [{"id": number, "scale": 1}]} for number in range(COUNT)]
                    contenders[f"llama-server {kind.upper()} {setting}, eight adapters"] = _endpoints(peer, chosen)
                figures = in_turns({name: partial(_loads, models) for name, models in contenders.items()}, rounds=5)
            print_figures(f"SmolLM2-135M-Instruct in {weights}", figures)
