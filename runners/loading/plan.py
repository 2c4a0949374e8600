"""Decides how a checkpoint is to be held on this machine: on which device, in what precision, and in how much memory.

Planning reads no weights. It imports transformers only for a model that no reader can describe.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kobento.errors import ModelError
from kobento.machine import usable_megabytes
from kobento.operating_system import has_gpu_driver
from kobento.runners.base import RunnerOptions, StepLimits, UnsuitableRunner
from kobento.runners.loading.checkpoint import Checkpoint, read_checkpoint
from kobento.runners.loading.description import Description, describe
from kobento.runners.loading.model_cache import ModelCache
from kobento.runners.models.storage import AS_STORED, linears_in, storage_of
from kobento.runners.weights.floats import DTYPES
from kobento.runners.weights.groups import Storage, bits_per_value
from kobento.runners.weights.source import Weight

QUANTISED = ("int8", "int4")
_REFERENCE_MEMORY_SHARE = 1 / 3  # the most that transformers' copy of the weights may take, to check a runner


@dataclass(frozen=True, eq=False)
class LoadPlan:
    """A plan has all that is decided about a model before its weights are read."""

    checkpoint: Checkpoint
    options: RunnerOptions
    device: str
    dtype: str  # in which the weights are read
    precision: str  # in which the fused runner holds them; quantised ones are made from those of `dtype`
    description: Description | None
    objection: str  # why there is no description, as a clause
    context: int
    vocab_size: int
    width: int  # of a hidden state
    layers: int
    reader_failed: bool = False  # the objection is an unforeseen error, which may be the reader's fault

    @property
    def path(self) -> Path:
        return self.checkpoint.path

    @cached_property
    def cache(self) -> ModelCache:
        return ModelCache(self.checkpoint.files, self.options.cache, self.options.trust_remote_code)

    @property
    def identity(self) -> Hashable:
        """A value that is equal for the plans that one runner can serve."""
        options = replace(self.options, weights=self.precision, kv_bytes=0)
        return self.path.resolve(), self.checkpoint.files.stamps, self.dtype, options

    @property
    def streams_reference(self) -> bool:
        """Whether `kobento check` must leave transformers' matrices on disk, since they may not fit in memory."""
        if not self.description or self.checkpoint.pipeline:
            return False
        if self.checkpoint.gguf or self.precision in QUANTISED:
            return True
        megabytes = self.description.parameters * DTYPES[self.dtype].itemsize / 2**20
        return megabytes > usable_megabytes() * _REFERENCE_MEMORY_SHARE

    @property
    def notes(self) -> list[str]:
        """Sentences that say where the model is not served as a user may expect."""
        pipeline = self.checkpoint.pipeline
        gguf = self.checkpoint.gguf
        if pipeline and self.checkpoint.purpose.kind == "embedding" and not pipeline.modules:
            return ["It has no modules.json, so its vectors are the mean of its tokens', and are not normalised."]
        if not (gguf and gguf.is_quantised):
            return []
        if self.precision != AS_STORED:
            return [f"Its {gguf.quantisation} weights are widened to {self.dtype}, which takes more memory."]
        notes = []
        if self.options.weights in QUANTISED:
            notes.append(f"It is quantised already, so it stays {gguf.quantisation} and not {self.options.weights}.")
        if types := gguf.widened_types:
            notes.append(f"Its {' and '.join(types)} tensors are widened to bfloat16, which takes more memory.")
        return notes

    @cached_property
    def storage(self) -> dict[Weight, Storage]:
        """How the fused runner on a CPU holds each matrix."""
        assert self.description
        return storage_of(self.description.config, self.description.weights, self.dtype, self.precision)

    @property
    def tower_storage(self) -> dict[Weight, Storage]:
        """How the tower holds each matrix that is quantised. Its inputs are many rows, so 4 bits would be no faster."""
        assert self.description
        if self.precision not in QUANTISED:
            return {}
        return {linear.weight: "int8" for linear in linears_in(self.description.tower) if not linear.sensitive}

    def tower_bytes(self) -> int:
        """Returns what the weights of any tower take, once a picture has had it loaded."""
        if not self.description:
            return 0
        values = sum(math.prod(weight.shape) for weight in self.description.tower_tensors.values())
        return values * (1 if self.precision in QUANTISED else DTYPES[self.dtype].itemsize)

    def step_limits(self, for_generating: StepLimits, context: int, longest_whole: int | None = None) -> StepLimits:
        """Returns the limits of a fused runner, given those that its device has for a model that generates.

        A runner that can spread an encoder's pass over several steps does so for texts past `longest_whole` tokens.
        """
        assert self.description
        if self.checkpoint.purpose.output == "logits":
            return for_generating
        if self.description.config.is_encoder:
            return for_generating.for_encoder(min(context, longest_whole or context))
        return for_generating.for_pooling()

    def weight_bytes(self) -> int:
        """Returns what the weights take once loaded. The fused runner keeps Gemma 4's per-layer table on disk."""
        value_bytes = DTYPES[self.dtype].itemsize
        if not self.description:
            from kobento.runners.hf.loading import count_parameters

            return count_parameters(self.path, self.options.trust_remote_code) * value_bytes
        per_layer = self.description.config.embedding.per_layer
        on_disk = math.prod(per_layer.table.shape) if per_layer else 0
        in_matrices = sum(math.prod(weight.shape) for weight in self.storage)
        matrix_bits = sum(math.prod(weight.shape) * bits_per_value(held) for weight, held in self.storage.items())
        others = max(0, self.description.parameters - on_disk - in_matrices)
        return round(matrix_bits / 8) + others * value_bytes


def plan_load(path: Path, options: RunnerOptions) -> LoadPlan:
    checkpoint = read_checkpoint(path)
    device = _default_device(options)
    dtype = choose_dtype(checkpoint, options.weights, device)
    description = None
    objection = ""
    reader_failed = False
    try:
        description = describe(checkpoint, dtype, options.trust_remote_code)
    except UnsuitableRunner as reason:
        if checkpoint.gguf:  # transformers can't take it in the fused runner's place
            raise checkpoint.gguf.refusal(str(reason)) from reason
        objection = str(reason)
        reader_failed = reason.__cause__ is not None

    if description:
        context = description.config.context
        vocab_size, width = description.config.embedding.table.shape
        layers = len(description.config.layers)
    else:
        from kobento.runners.hf.loading import context_of, read_config

        config = read_config(path, options.trust_remote_code)
        context = context_of(config)
        vocab_size = config.get_text_config().vocab_size
        width = getattr(config.get_text_config(), "hidden_size", 0)
        layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    return LoadPlan(
        checkpoint=checkpoint,
        options=options,
        device=device,
        dtype=dtype,
        precision=_choose_precision(checkpoint, options.weights if device == "cpu" else dtype, dtype),
        description=description,
        objection=objection,
        context=context,
        vocab_size=vocab_size,
        width=width,
        layers=layers,
        reader_failed=reader_failed,
    )


def choose_dtype(checkpoint: Checkpoint, weights: str, device: str) -> str:
    """Returns the dtype in which to read the weights, given the `weights` setting.

    `auto` never loses precision on a CPU, and on a GPU it prefers bfloat16, which can't overflow.
    """
    if weights == "float16" and device == "cpu":
        raise ModelError("float16 weights are for GPUs. On a CPU, use bfloat16 or float32.")
    if weights == "float16" and checkpoint.model_type.startswith("gemma"):
        raise ModelError("Gemma's activations overflow in float16. Use bfloat16 or float32.")
    if weights not in ("auto", *QUANTISED):
        return weights
    if checkpoint.juliagpt:
        return "float32"
    if device == "cuda":
        import torch

        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if "bfloat16" in checkpoint.stored_dtypes else "float32"


def _choose_precision(checkpoint: Checkpoint, asked: str, dtype: str) -> str:
    """Returns the precision in which the fused runner is to hold the weights.

    A GGUF file keeps its own types unless a float type is asked for: weights are never quantised twice.
    """
    gguf = checkpoint.gguf
    if gguf and asked == "auto" and gguf.is_narrow:
        return AS_STORED
    if gguf and asked in QUANTISED and gguf.is_quantised:
        return AS_STORED
    return asked if asked in QUANTISED else dtype


def may_have_gpu(options: RunnerOptions) -> bool:
    """Whether a GPU may be used and its driver is there."""
    return options.use_gpu and has_gpu_driver()


def _default_device(options: RunnerOptions) -> str:
    """Returns "cuda" if a GPU may be used and torch finds one, and otherwise "cpu".

    torch is imported only if a GPU's driver is there.
    """
    if not may_have_gpu(options):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
