"""A model's folder or GGUF file, read as far as is possible without torch: its limits, precision and ModelConfig."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kobento.errors import ModelError
from kobento.machine import usable_megabytes
from kobento.runners.base import RunnerOptions, StepLimits, UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.files.cache import Bytes
from kobento.runners.files.json_files import read_config_json
from kobento.runners.files.versions import begin_reading
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.families import FAMILIES
from kobento.runners.models.reader import Reader
from kobento.runners.models.storage import AS_STORED, storage_of
from kobento.runners.pooling.kinds import AUTO_CLASSES, Purpose, purpose_of
from kobento.runners.pooling.modules import read_pipeline
from kobento.runners.weights.floats import DTYPES, Array
from kobento.runners.weights.groups import Storage, bits_per_value
from kobento.runners.weights.names import TEXT_MODELS, is_for_text, model_names
from kobento.runners.weights.source import Weight, WeightSource

if TYPE_CHECKING:
    from kobento.runners.gguf.model import GGUFModel

QUANTISED = ("int8", "int4")
_SLAB_BYTES = 1 << 22  # of a table, that are copied at a time
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's driver, the same under WSL, and AMD's


@dataclass(frozen=True)
class Description:
    config: ModelConfig
    weights: WeightSource
    tensors: dict[str, Weight]  # whole, by the names of their parameters
    settings_read: frozenset[str]  # as patterns

    @property
    def parameters(self) -> int:
        return sum(
            math.prod(weight.shape) for name, weight in self.tensors.items() if not name.endswith("layer_scalar")
        )


class Checkpoint:
    """transformers is asked only about a model that no reader can describe."""

    def __init__(self, path: Path, options: RunnerOptions) -> None:
        self.path = path
        self.options = options
        self.files = begin_reading(path)
        self.gguf = _read_gguf(path) if path.is_file() else None
        whole = self.gguf.settings if self.gguf else read_config_json(path)
        self.purpose = Purpose() if self.gguf else purpose_of(path)
        self.pipeline = None if self.purpose.kind == "generation" else read_pipeline(path, self.purpose, whole)
        multimodal = whole.get("model_type") in TEXT_MODELS
        self.settings: dict[str, Any] = whole.get("text_config") or {} if multimodal else whole
        self.model_type: str = whole.get("model_type", "")
        self.juliagpt: dict[str, Any] | None = whole.get("juliagpt")
        self.stored_dtypes = {s.get("dtype") or s.get("torch_dtype") for s in (whole, whole.get("text_config") or {})}
        self.device = _default_device(options)
        self.dtype = choose_dtype(self, options.weights, self.device)

        self.description: Description | None = None
        self.objection = ""  # why there is none, as a clause
        try:
            with unreadable_as_unsuitable():
                self.description = self._describe(whole)
        except UnsuitableRunner as error:
            if self.gguf:
                raise self.gguf.refusal(str(error)) from error
            self.objection = str(error)

        if self.description:
            self.context = self.description.config.context
            self.vocab_size = self.description.config.vocab_size
            self.width = self.description.config.embedding.table.shape[1]
        else:
            from kobento.runners.hf.loading import context_of, read_config

            config = read_config(path, options.trust_remote_code)
            self.context = context_of(config)
            self.vocab_size = config.get_text_config().vocab_size
            self.width = getattr(config.get_text_config(), "hidden_size", 0)  # of a hidden state

    def _describe(self, whole: dict[str, Any]) -> Description:
        if (family := FAMILIES.get(TEXT_MODELS.get(self.model_type, self.model_type))) is None:
            raise UnsuitableRunner(f"the fused decoder lacks the family {self.model_type}")
        if self.options.trust_remote_code and AUTO_CLASSES[self.purpose.output] in whole.get("auto_map", ()):
            raise UnsuitableRunner("it runs code of its own")
        if whole.get("quantization_config"):
            raise UnsuitableRunner("its weights are stored quantised")
        weights = self.gguf.weights if self.gguf else WeightSource.of_folder(self.path)
        names = {name: key for name, key in model_names(weights.tensors, self.model_type).items() if is_for_text(name)}
        reader = Reader(self.settings, weights, names, self.dtype, self.purpose.output)
        reader.require("is_causal", None, True)
        config = reader.with_own_head(family(reader))
        if "per_layer_config" not in reader.settings_read:
            reader.require("per_layer_config", None, {})
        if reader.unread_tensors:
            raise UnsuitableRunner(f"the fused decoder has no place for its tensor {min(reader.unread_tensors)}")
        tensors = {weight.parameter: weight for weight in reader.tensors_read}
        return Description(config, weights, tensors, frozenset(reader.settings_read))

    @property
    def identity(self) -> Hashable:
        """Equal for checkpoints that one runner can serve."""
        options = replace(self.options, weights=self.precision)
        return self.path.resolve(), self.files.stamps, self.dtype, options

    @property
    def precision(self) -> str:
        """Of the fused runner's weights. Quantised ones are made from those of `dtype`, and never made again."""
        asked = self.options.weights if self.device == "cpu" else self.dtype
        if self.gguf and asked == "auto" and self.gguf.is_narrow:
            return AS_STORED
        if self.gguf and asked in QUANTISED and self.gguf.is_quantised:
            return AS_STORED
        return asked if asked in QUANTISED else self.dtype

    @property
    def streams_reference(self) -> bool:
        """Whether transformers should check it with its matrices on disk, since they may not fit in memory."""
        if not self.description or self.pipeline:
            return False
        megabytes = self.description.parameters * DTYPES[self.dtype].itemsize >> 20
        return bool(self.gguf) or self.precision in QUANTISED or megabytes > usable_megabytes() // 3

    @property
    def notes(self) -> list[str]:
        """Where it is not served as a user may expect."""
        if self.pipeline and self.purpose.kind == "embedding" and not self.pipeline.modules:
            return ["It has no modules.json, so its vectors are the mean of its tokens', and are not normalised."]
        if not (self.gguf and self.gguf.is_quantised):
            return []
        if self.precision != AS_STORED:
            return [f"Its {self.gguf.quantisation} weights are widened to {self.dtype}, which takes more memory."]
        notes = []
        if self.options.weights in QUANTISED:
            notes.append(
                f"It is quantised already, so it stays {self.gguf.quantisation} and not {self.options.weights}."
            )
        if types := self.gguf.widened_types:
            notes.append(f"Its {' and '.join(types)} tensors are widened to bfloat16, which takes more memory.")
        return notes

    @cached_property
    def storage(self) -> dict[Weight, Storage]:
        assert self.description
        return storage_of(self.description.config, self.description.weights, self.dtype, self.precision)

    def limits_from(self, usual: StepLimits, context: int) -> StepLimits:
        """Of a runner that compiles its description, given those for generating."""
        assert self.description
        if self.purpose.output == "logits":
            return usual
        return usual.for_encoder(context) if self.description.config.encoder else usual.for_pooling()

    def weight_bytes(self) -> int:
        """What the weights will take once loaded. The fused runner keeps Gemma 4's per-layer table on disk."""
        if not self.description:
            from kobento.runners.hf.loading import count_parameters

            return count_parameters(self.path, self.options.trust_remote_code) * DTYPES[self.dtype].itemsize
        per_layer = self.description.config.embedding.per_layer
        on_disk = math.prod(per_layer.table.shape) if per_layer else 0
        sizes = [(math.prod(weight.shape), bits_per_value(storage) / 8) for weight, storage in self.storage.items()]
        rest = max(0, self.description.parameters - on_disk - sum(count for count, _ in sizes))
        return round(sum(count * size for count, size in sizes)) + rest * DTYPES[self.dtype].itemsize

    def tokenizer(self) -> Any:
        from kobento.runners.hf.tokenizer import load_tokenizer, public_class_name  # transformers is slow to import

        if self.gguf:
            return self.gguf.tokenizer()
        known = self.recall("tokenizer")
        tokenizer = load_tokenizer(self.path, self.options.trust_remote_code, known)
        if not known and (name := public_class_name(tokenizer)):
            self.remember("tokenizer", text=name)
        return tokenizer

    def recall(self, *topic: object) -> str | None:
        """What `remember` was told of these very files."""
        cache, name = self.options.cache, (self.options.trust_remote_code, topic)
        return cache.recall(self.path, name, self.files.stamps) if cache else None

    def remember(self, *topic: object, text: str = "yes") -> None:
        if cache := self.options.cache:
            cache.remember(self.path, (self.options.trust_remote_code, topic), self.files.stamps, text)

    def kept(self, name: object, size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
        """Returns bytes that `fill` makes from these files, mapped from the cache folder if that can keep them."""
        cache = self.options.cache
        return cache.mapped(self.path, name, self.files.stamps, size, fill) if cache else None

    def own_copy(self, table: Weight) -> Array:
        """Returns a table's stored rows, mapped from a file that nobody else writes, or as a last resort in memory."""
        assert self.description
        rows, count = self.description.weights.stored(table), table.shape[0]
        first = np.asarray(rows[:1])
        shape = count, *first.shape[1:]
        step = 1 + _SLAB_BYTES // first.nbytes

        def slabs() -> Iterator[tuple[slice, Array]]:
            for start in range(0, count, step):
                yield slice(start, start + step), np.ascontiguousarray(rows[start : start + step])

        def fill(memory: Bytes) -> None:
            for place, slab in slabs():
                memory.view(first.dtype).reshape(shape)[place] = slab

        if (memory := self.kept(table.name, count * first.nbytes, fill)) is not None:
            return memory.view(first.dtype).reshape(shape)
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as nameless:
            nameless.writelines(slab.data for _, slab in slabs())
            nameless.flush()
            return np.asarray(np.memmap(nameless, first.dtype, "r", 0, shape))
        return np.asarray(rows)


def choose_dtype(checkpoint: Checkpoint, weights: str, device: str) -> str:
    """`auto` never loses precision on a CPU, and on a GPU it prefers bfloat16, which can't overflow."""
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


def _default_device(options: RunnerOptions) -> str:
    if not (options.use_gpu and any(map(os.path.exists, _GPU_DEVICES))):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _read_gguf(path: Path) -> "GGUFModel":
    from kobento.runners.gguf.model import GGUFModel  # other models start sooner without the gguf package

    return GGUFModel(path)
