"""Gives transformers the weights that a quantised runner holds, so that only the runner's arithmetic is compared."""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kobento.runners.cpu.ops.hadamard import padded, rotated_weights
from kobento.runners.cpu.packing.fitting import fitted
from kobento.runners.cpu.tiles.quantising import quantised_weights
from kobento.runners.hf.loading import options_for_experts
from kobento.runners.native.narrow import HAS_INT8_DOT
from kobento.runners.native.simd import LANES


def levels_of(units, bits):
    """Returns the signed bytes that int4's [row, unit, 33] codes and grids stand for, as [row, value]."""
    steps, shifts = np.divmod(units[..., 32:].astype(np.int64), 2**bits)
    middle = 2 ** (bits - 1)
    levels = (units[..., :32].astype(np.int64) - middle) * (steps + 1) + (shifts - middle) * {4: 3, 5: 2, 6: 1}[bits]
    return levels.reshape(len(units), -1)


def dequantised(matrix, storage):
    """Quantises a matrix as Kobento does, and turns the codes back into floats without Kobento's packing or kernels."""
    rows, width = matrix.shape
    rotated = rotated_weights(np.pad(matrix, ((0, -rows % LANES), (0, padded(width) - width))))
    if storage == "int8":
        codes, scales = quantised_weights(rotated, HAS_INT8_DOT)
        values = (codes.astype(np.float32) - 128) * scales[:, None]
    else:
        units, scales = fitted(rotated, storage.bits)
        values = levels_of(units, storage.bits).astype(np.float32) * scales[:, None]
    return rotated_weights(values.reshape(rotated.shape))[:rows, :width]  # the rotation is its own inverse


def dequantised_model(plan, original, folder):
    """Loads the model in `original` into transformers, with each matrix as the plan's precision leaves it."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    stored = load_file(original / "model.safetensors")
    tensors = {name: tensor.float().clone() for name, tensor in stored.items()}
    for weight, storage in plan.storage.items():
        matrix = tensors[weight.name].numpy()
        if weight.stacked_at is not None:
            matrix = matrix[weight.stacked_at]
        if weight.transposed:
            matrix = matrix.T
        for run in weight.runs or [range(len(matrix))]:
            matrix[run.start : run.stop] = dequantised(matrix[run.start : run.stop], storage)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    options = options_for_experts(AutoConfig.from_pretrained(folder))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)
