"""A checkpoint as its family's reader describes it. A fused runner needs such a description."""

import math
from dataclasses import dataclass

from kobento.runners.base import UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.loading.checkpoint import Checkpoint
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.families import FAMILIES
from kobento.runners.models.reader import Reader
from kobento.runners.pooling.kinds import AUTO_CLASSES
from kobento.runners.weights.names import family_of, is_for_text, model_names
from kobento.runners.weights.source import Weight, WeightSource


@dataclass(frozen=True)
class Description:
    """What a family's reader has made of a checkpoint."""

    config: ModelConfig
    weights: WeightSource
    tensors: dict[str, Weight]  # the whole tensors, by the names of their parameters
    settings_read: frozenset[str]  # the keys that the reader asked for, as regular expressions

    @property
    def parameters(self) -> int:
        """The number of learned values, as transformers counts them. Gemma 4's `layer_scalar` is a buffer there."""
        learned = (weight for name, weight in self.tensors.items() if not name.endswith("layer_scalar"))
        return sum(math.prod(weight.shape) for weight in learned)


def describe(checkpoint: Checkpoint, dtype: str, trust_remote_code: bool) -> Description:
    """Returns the description of a checkpoint whose weights are to be used in `dtype`.

    Raises UnsuitableRunner unless a reader accounts for all of the checkpoint.
    """
    with unreadable_as_unsuitable():
        model_type = checkpoint.model_type
        output = checkpoint.purpose.output
        family = FAMILIES.get(family_of(checkpoint.config))
        if family is None:
            raise UnsuitableRunner(f"the fused decoder lacks the family {model_type}")
        if trust_remote_code and AUTO_CLASSES[output] in checkpoint.config.get("auto_map", ()):
            raise UnsuitableRunner("it runs code of its own")
        if checkpoint.config.get("quantization_config"):
            raise UnsuitableRunner("its weights are stored quantised")

        weights = checkpoint.gguf.weights if checkpoint.gguf else WeightSource.of_folder(checkpoint.path)
        names = {name: key for name, key in model_names(weights.tensors, model_type).items() if is_for_text(name)}
        reader = Reader(checkpoint.settings, weights, names, dtype, output)
        reader.require("is_causal", None, True)
        config = reader.with_own_head(family(reader))
        if "per_layer_config" not in reader.settings_read:
            reader.require("per_layer_config", None, {})
        if reader.unread_tensors:
            raise UnsuitableRunner(f"the fused decoder has no place for its tensor {min(reader.unread_tensors)}")
        tensors = {weight.parameter: weight for weight in reader.tensors_read}
        return Description(config, weights, tensors, frozenset(reader.settings_read))
