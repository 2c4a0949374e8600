"""The models that are measured, and the engine without a server."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from kobento.converters.hub import download
from kobento.engine.models.model import Model, load_model
from kobento.engine.requests import Request
from kobento.engine.specs import ModelSpec
from kobento.runners.base import CACHE_HOME, RunnerOptions
from kobento.runners.files.cache import Cache
from kobento.runners.files.file_names import matching
from kobento.runners.loading.plan import plan_load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HYBRIDS = ("qwen3.5-0.8b", "lfm2-350m", "granite-1b-a400m")  # shapes with recurrent layers or experts
THREADS = len(os.sched_getaffinity(0))


def _shape(
    layers: int, width: int, inner: int, heads: int, kv_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return sizes | {"tie_word_embeddings": True, **more}


_JULIAGPT = {
    "n_layer": 6,
    "n_embd": 384,
    "n_head": 6,
    "n_positions": 256,
    "vocab_size": 38,
    "tie_word_embeddings": False,
}
_E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0, "sliding_window": 512}
_E2B_LAYERS = (["sliding_attention"] * 4 + ["full_attention"]) * 7
SHAPES = {
    "SmolLM2-360M": ("llama", _shape(32, 960, 2560, 15, 5, 49152)),
    "Gemma 3 270M": ("gemma3_text", _shape(18, 640, 2048, 4, 1, 262144, head_dim=256, sliding_window=512)),
    "Llama 1B": ("llama", _shape(16, 2048, 8192, 32, 8, 128256)),
    "JuliaGPT": ("gpt2", _JULIAGPT | {"juliagpt": {"lowercase": True}}),
    "Gemma 4 E2B": ("gemma4_text", _shape(35, 1536, 6144, 8, 1, 262144, layer_types=_E2B_LAYERS, **_E2B)),
    "OLMo 135M": ("olmo", _shape(30, 576, 1536, 9, 3, 49152)),
    "qwen3.5-0.8b": ("qwen3_5_text", _shape(24, 1024, 3584, 8, 2, 248320, linear_num_value_heads=16)),
    "lfm2-350m": ("lfm2", _shape(16, 1024, 6656, 16, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14])),
    "granite-1b-a400m": (
        "granitemoe",
        _shape(24, 1024, 512, 16, 8, 49155, num_local_experts=32, num_experts_per_tok=8),
    ),
    "tiny": ("llama", _shape(2, 64, 128, 4, 2, 512)),
}


def hub_folder(repo: str, *patterns: str) -> Path:
    """By default, with all that transformers, sentence-transformers and llama.cpp's converter read."""
    patterns = patterns or ("*.json", "*.txt", "*.jinja", "model*.safetensors", "[0-9]*/*.json")
    return download(repo, lambda names: matching(names, *patterns))


def save_random(shape: str, folder: Path) -> Path:
    """Random weights in a real shape, with a tokenizer that has a character for every id."""
    model_type, sizes = SHAPES[shape]
    config = AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if shape == "JuliaGPT" else torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).mul(0.02).to(model.dtype)
    for name, tensor in model.state_dict().items():
        for piece in tensor.view(-1).split(len(noise)):  # far quicker than drawing billions of numbers
            piece.copy_(noise[: len(piece)])
        if tensor.dim() == 1 and not name.endswith("bias"):
            tensor.fill_(0.06 if "k_norm" in name and model_type == "gemma4_text" else 1)
    model.save_pretrained(folder)
    characters = [chr(code) for code in range(ord("a"), 0x110000) if not 0xD800 <= code <= 0xDFFF][: config.vocab_size]
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def save_random_for_chat(shape: str, folder: Path) -> Path:
    """With SmolLM2's tokenizer and template, which llama.cpp knows, filled up to the shape's vocabulary."""
    AutoTokenizer.from_pretrained(hub_folder(SMOLLM2)).save_pretrained(save_random(shape, folder))
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    known = tokenizer["model"]["vocab"]
    known |= {f"Ġw{token}": token for token in range(len(known), SHAPES[shape][1]["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def load(folder: Path, weights: str = "auto", speculate: bool = False) -> Model:
    options = RunnerOptions(weights, THREADS, kv_bytes=4 << 30, cache=Cache(CACHE_HOME, 16 << 30), speculate=speculate)
    return load_model(plan_load(folder, options), ModelSpec(folder.name, str(folder)))


def seconds_for(model: Model, prompts: list[Any], tokens: int, **options: Any) -> float:
    """All the prompts at once, each continued by exactly `tokens`, greedily unless `options` say otherwise."""
    start = time.perf_counter()
    options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | options
    jobs = [model.inputs.prepare(Request(prompts=[prompt], options=options)) for prompt in prompts]
    for job in jobs:
        model.core.add(job)
    while model.core.busy:
        model.core.step()
        model.core.take_events()
    assert sum(job.usage.completion_tokens for job in jobs) == tokens * len(prompts)
    return time.perf_counter() - start
