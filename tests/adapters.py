"""Adapters as peft trains and saves them."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny


def trained(model, seed=0, by=0.05, **lora):
    """An adapter whose every weight has moved."""
    torch.manual_seed(seed)
    adapted = get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4} | lora))
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += torch.randn_like(weight) * by * weight.requires_grad
    return adapted.eval()


def save(folder, base, seed=0, added=(), saving=None, **lora):
    """Returns peft's own model, in float32. `added` tokens come after those of the tiny tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        tiny.tokenizer(extra=added).save_pretrained(folder)
        model.resize_token_embeddings(tiny.VOCAB + len(added), mean_resizing=False)
    adapted = trained(model, seed, **{"target_modules": "all-linear"} | lora)
    adapted.save_pretrained(folder, **saving or {})
    return adapted
