"""A GGUFModel presents a GGUF file as a whole model."""

from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.gguf import ollama
from kobento.runners.gguf.file import read_file
from kobento.runners.gguf.keys import Keys
from kobento.runners.gguf.pooling import ENCODERS, take_pipeline
from kobento.runners.gguf.settings import ARCHITECTURES
from kobento.runners.gguf.tensors import as_in_transformers, separated
from kobento.runners.gguf.tokenizer import StoredTokenizer
from kobento.runners.pooling.kinds import Purpose
from kobento.runners.weights.source import WeightSource

# The keys under general.sampling, by their names in generation_config.json.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


def _sampling_defaults(metadata: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    for name, key in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if value is not None:
            defaults[name] = round(value, 6)  # the file has it as a float32, which adds stray digits
    return defaults


class GGUFModel:
    """This holds a GGUF file's settings, weights and tokenizer, and reads none of the transformer's weights.

    It raises ModelError for a file that is no model that Kobento knows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata, tensors = read_file(path)
        architecture = str(metadata.get("general.architecture"))
        if architecture == "clip" or metadata.get("general.type") == "mmproj":
            raise ModelError(
                f"{path} is a vision projector. Give the language model's file, which has no mmproj in its name."
            )
        if metadata.get("general.type") == "adapter":
            raise ModelError(
                f"{path} is an adapter. Give the peft folder that it was made from, with a GGUF file as --base."
            )
        self._is_ollamas = ollama.is_ollamas(metadata, tensors)
        if any(key.startswith("prism.hadamard.") for key in metadata):
            raise self.refusal("its weights are stored rotated (prism.hadamard)")
        if architecture not in ARCHITECTURES:
            raise self.refusal(f"its architecture {architecture!r:.40} is none of {', '.join(ARCHITECTURES)}")
        try:
            with unreadable_as_unsuitable():
                if self._is_ollamas:
                    metadata, tensors = ollama.as_in_llama_cpp(metadata, tensors)
                    architecture = metadata["general.architecture"]
                model_type, read_settings = ARCHITECTURES[architecture]
                self._tokenizer = StoredTokenizer(metadata)
                keys = Keys(metadata, separated(tensors, architecture))
                self.pipeline = take_pipeline(keys) if architecture in ENCODERS else None
                if not self.pipeline and (not keys.get("attention.causal", True) or keys.get("pooling_type")):
                    raise UnsuitableRunner(f"it is an embedding model, and none of {', '.join(ENCODERS)}")
                self.settings: dict[str, Any] = read_settings(keys) | {"model_type": model_type}  # as in config.json
                keys.refuse_the_rest()
                restored = dict(as_in_transformers(keys.tensors, self.settings, keys.layers))
                self.quantisation = _FILE_TYPES.get(metadata.get("general.file_type", -1), "unknown")
                self.generation = _sampling_defaults(metadata)  # as in generation_config.json
        except UnsuitableRunner as reason:
            raise self.refusal(str(reason)) from reason
        self.generation["eos_token_id"] = self._tokenizer.end_ids
        self.generation["suppress_tokens"] = self._tokenizer.suppressed_ids
        self.weights = WeightSource(restored, transposes=False)

    def tokenizer(self) -> Any:
        from kobento.runners.hf.tokenizer import check_round_trip, loading  # transformers is slow to import

        with loading("tokenizer"):
            tokenizer = self._tokenizer.build()
        check_round_trip(tokenizer, advice=f"Convert {self.path} again, or use the model that it was made from.")
        return tokenizer

    @property
    def purpose(self) -> Purpose:
        return Purpose("embedding", "hidden") if self.pipeline else Purpose()

    @property
    def is_narrow(self) -> bool:
        """Whether any tensor is stored in another type than float32."""
        return any(tensor.dtype != "F32" for tensor in self.weights.tensors.values())

    @property
    def is_quantised(self) -> bool:
        return any(tensor.decoder for tensor in self.weights.tensors.values())

    @property
    def widened_types(self) -> list[str]:
        """Returns the file's quantised types that the kernels can't hold as they are."""
        tensors = self.weights.tensors.values()
        return sorted({tensor.dtype for tensor in tensors if tensor.decoder and not tensor.decoder.coding})

    def refusal(self, reason: str) -> ModelError:
        if self._is_ollamas:
            return ModelError(
                f"{self.path} is in Ollama's own layout, and can't be served, as {reason}. "
                "Use a GGUF file that was made for llama.cpp, or the Hugging Face model."
            )
        return ModelError(
            f"{self.path} can't be served, as {reason}. Use the Hugging Face model that it was made from."
        )
