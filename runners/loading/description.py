"""Has a family's reader describe a checkpoint. A fused runner needs such a description."""

import math
from dataclasses import dataclass, replace

from kobento.runners.base import UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.loading.checkpoint import Checkpoint
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.families import FAMILIES
from kobento.runners.models.reader import Reader
from kobento.runners.pooling.kinds import AUTO_CLASSES
from kobento.runners.vision.towers import TOWERS, TowerConfig
from kobento.runners.weights.names import family_of, is_for_text, is_for_tower, model_names
from kobento.runners.weights.source import Weight, WeightSource


@dataclass(frozen=True)
class Description:
    """A description is what a family's reader has made of a checkpoint."""

    config: ModelConfig
    weights: WeightSource
    tensors: dict[str, Weight]  # the whole tensors, by the names of their parameters
    settings_read: frozenset[str]  # the keys that the reader asked for, as regular expressions
    tower: TowerConfig | None
    tower_tensors: dict[str, Weight]
    blindness: str  # why it has no tower, as a clause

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

    tower = None
    tower_tensors: dict[str, Weight] = {}
    blindness = ""
    try:
        tower, tower_tensors = _describe_tower(checkpoint, weights, dtype, text_width=config.embedding.table.shape[1])
        config = replace(config, embedding=replace(config.embedding, takes_tiles=True))
    except UnsuitableRunner as reason:
        blindness = str(reason)
    return Description(config, weights, tensors, frozenset(reader.settings_read), tower, tower_tensors, blindness)


def _describe_tower(
    checkpoint: Checkpoint, weights: WeightSource, dtype: str, text_width: int
) -> tuple[TowerConfig, dict[str, Weight]]:
    """Returns the model's tower and its tensors. Raises UnsuitableRunner, with the reason, if the model can't see."""
    settings = checkpoint.config.get("vision_config")
    if checkpoint.gguf:
        raise UnsuitableRunner("Kobento reads no tower from GGUF files")
    if not settings or checkpoint.purpose.kind != "generation":
        raise UnsuitableRunner("it is a model of text alone")
    if checkpoint.model_type not in TOWERS:
        raise UnsuitableRunner(f"Kobento lacks the tower of {checkpoint.model_type}")
    with unreadable_as_unsuitable():
        stored = model_names(weights.tensors, checkpoint.model_type)
        names = {name: key for name, key in stored.items() if is_for_tower(name)}
        reader = Reader(settings, weights, names, dtype, output="hidden")
        tower = TOWERS[checkpoint.model_type](reader, checkpoint.config, text_width)
    if reader.unread_tensors:
        raise UnsuitableRunner(f"its tower has no place for the tensor {min(reader.unread_tensors)}")
    return tower, {weight.parameter: weight for weight in reader.tensors_read}
