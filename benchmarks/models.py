"""Names the models that are measured, makes random ones, and runs the engine without a server."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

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
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
# nomic's published config has these for its own code, and llama.cpp's converter reads them.
NOMICS_OWN_SETTINGS = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}
HYBRIDS = ("qwen3.5-0.8b", "lfm2-350m", "granite-1b-a400m")  # shapes with recurrent layers or experts
THREADS = len(os.sched_getaffinity(0))


def _shape(
    *, layers: int, width: int, inner: int, heads: int, kv_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    """Returns the settings of a transformers config with these sizes."""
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
SHAPES = {  # each has a model_type, and the settings of its config
    "SmolLM2-360M": ("llama", _shape(layers=32, width=960, inner=2560, heads=15, kv_heads=5, vocabulary=49152)),
    "Gemma 3 270M": (
        "gemma3_text",
        _shape(
            layers=18, width=640, inner=2048, heads=4, kv_heads=1, vocabulary=262144, head_dim=256, sliding_window=512
        ),
    ),
    "Llama 1B": ("llama", _shape(layers=16, width=2048, inner=8192, heads=32, kv_heads=8, vocabulary=128256)),
    "JuliaGPT": ("gpt2", _JULIAGPT | {"juliagpt": {"lowercase": True}}),
    "Gemma 4 E2B": (
        "gemma4_text",
        _shape(
            layers=35, width=1536, inner=6144, heads=8, kv_heads=1, vocabulary=262144, layer_types=_E2B_LAYERS, **_E2B
        ),
    ),
    "OLMo 135M": ("olmo", _shape(layers=30, width=576, inner=1536, heads=9, kv_heads=3, vocabulary=49152)),
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        _shape(layers=24, width=1024, inner=3584, heads=8, kv_heads=2, vocabulary=248320, linear_num_value_heads=16),
    ),
    "lfm2-350m": (
        "lfm2",
        _shape(
            layers=16,
            width=1024,
            inner=6656,
            heads=16,
            kv_heads=8,
            vocabulary=65536,
            full_attn_idxs=[2, 5, 8, 10, 12, 14],
        ),
    ),
    "granite-1b-a400m": (
        "granitemoe",
        _shape(
            layers=24,
            width=1024,
            inner=512,
            heads=16,
            kv_heads=8,
            vocabulary=49155,
            num_local_experts=32,
            num_experts_per_tok=8,
        ),
    ),
    "tiny": ("llama", _shape(layers=2, width=64, inner=128, heads=4, kv_heads=2, vocabulary=512)),
}


def hub_folder(repo: str, *patterns: str) -> Path:
    """Downloads the files of a Hub repo that match the patterns, and returns their folder.

    By default they are all that transformers, sentence-transformers and llama.cpp's converter read.
    """
    patterns = patterns or ("*.json", "*.txt", "*.jinja", "model*.safetensors", "[0-9]*/*.json")
    return download(repo, lambda names: matching(names, *patterns))


def save_random(shape: str, folder: Path) -> Path:
    """Saves random weights in a real shape, with a tokenizer that has a character for every id. Returns `folder`."""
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
    surrogates = range(0xD800, 0xE000)
    codes = [code for code in range(ord("a"), sys.maxunicode + 1) if code not in surrogates]
    characters = [chr(code) for code in codes[: config.vocab_size - 1]]
    characters.append(" ")  # a load refuses a tokenizer that loses the spaces of a sentence
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def save_random_for_chat(shape: str, folder: Path) -> Path:
    """Saves random weights with SmolLM2's tokenizer and template, which llama.cpp knows. Returns `folder`.

    The tokenizer is filled up to the shape's vocabulary.
    """
    smollm2_tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOLLM2))
    save_random(shape, folder)
    smollm2_tokenizer.save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    known = tokenizer["model"]["vocab"]
    _, sizes = SHAPES[shape]
    known |= {f"Ġw{token}": token for token in range(len(known), sizes["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def save_body(repo: str, folder: Path) -> Path:
    """Saves an encoder without the head that it was pretrained with, which llama.cpp refuses. Returns `folder`."""
    AutoModel.from_pretrained(hub_folder(repo)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(hub_folder(repo)).save_pretrained(folder)
    return folder


def save_random_nomic(folder: Path) -> Path:
    """Saves random weights in the shape of nomic-embed-text, which has MiniLM's vocabulary. Returns `folder`."""
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model("nomic_bert", **NOMICS_OWN_SETTINGS)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(hub_folder(MINILM), model_max_length=8192).save_pretrained(folder)
    return folder


def load(folder: Path, weights: str = "auto", speculate: bool = False, threads: int = THREADS) -> Model:
    options = RunnerOptions(weights, threads, kv_bytes=4 << 30, cache=Cache(CACHE_HOME, 16 << 30), speculate=speculate)
    return load_model(plan_load(folder, options), ModelSpec(folder.name, str(folder)))


def seconds_for(model: Model, prompts: list[Any], tokens: int, **options: Any) -> float:
    """Returns the time that it takes to continue all the prompts at once, each by exactly `tokens`.

    It is greedy unless `options` say otherwise.
    """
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
