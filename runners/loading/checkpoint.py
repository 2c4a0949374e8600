"""Reads what a model's folder or GGUF file says about itself, whatever machine it is to run on."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kobento.runners.files.json_files import read_config_json, read_image_processor
from kobento.runners.files.versions import ModelFiles, begin_reading
from kobento.runners.pooling.kinds import Purpose, purpose_of
from kobento.runners.pooling.modules import read_pipeline
from kobento.runners.pooling.pipeline import Pipeline
from kobento.runners.weights.names import TEXT_MODELS, TIED_BY_THE_WHOLE

if TYPE_CHECKING:
    from kobento.runners.gguf.model import GGUFModel


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's settings and purpose, which are read from its JSON files or its GGUF header alone."""

    files: ModelFiles
    config: dict[str, Any]  # the whole config.json, or a GGUF file's metadata under the same keys
    purpose: Purpose
    pipeline: Pipeline | None  # for a model that doesn't generate
    gguf: "GGUFModel | None"
    image_processor: dict[str, Any]  # its settings, if the model has any

    @property
    def path(self) -> Path:
        return self.files.path

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", "")

    @property
    def settings(self) -> dict[str, Any]:
        """The text model's part of the config, which is all of it unless the model is multimodal."""
        if self.model_type not in TEXT_MODELS:
            return self.config
        settings: dict[str, Any] = self.config.get("text_config") or {}
        if self.model_type in TIED_BY_THE_WHOLE:
            tied = self.config.get("tie_word_embeddings", TIED_BY_THE_WHOLE[self.model_type])
            return settings | {"tie_word_embeddings": tied}
        return settings

    @property
    def juliagpt(self) -> dict[str, Any] | None:
        """The entry that the converter writes into a JuliaGPT's config."""
        return self.config.get("juliagpt")

    @property
    def stored_dtypes(self) -> set[str | None]:
        """The dtypes that the config and its text model's part state, with None for one that states none."""
        parts = self.config, self.config.get("text_config") or {}
        return {part.get("dtype") or part.get("torch_dtype") for part in parts}


def read_checkpoint(path: Path) -> Checkpoint:
    files = begin_reading(path)
    if path.is_file():
        from kobento.runners.gguf.model import GGUFModel  # other models start sooner without the gguf package

        gguf = GGUFModel(path)
        return Checkpoint(files, gguf.settings, gguf.purpose, gguf.pipeline, gguf, image_processor={})
    config = read_config_json(path)
    purpose = purpose_of(path)
    pipeline = None if purpose.kind == "generation" else read_pipeline(path, purpose, config)
    image_processor = read_image_processor(path) if config.get("vision_config") else {}
    return Checkpoint(files, config, purpose, pipeline, gguf=None, image_processor=image_processor)
