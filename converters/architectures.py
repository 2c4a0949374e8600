"""This module refuses a model by its settings alone, so that its weights need not be downloaded first."""

from pathlib import Path

from kobento.runners.files.json_files import read_config_json
from kobento.runners.models.families import FAMILIES
from kobento.runners.pooling.kinds import purpose_of
from kobento.runners.weights.names import family_of


def refuse_unservable(folder: Path, trust_remote_code: bool) -> None:
    """Raises ModelError if no weights could make a servable model of the settings in this folder.

    Each step is one that a load would take too, so nothing that could be served is refused.
    """
    config = read_config_json(folder)
    purpose_of(folder)  # refuses the heads for other tasks
    if family_of(config) in FAMILIES and not config.get("quantization_config"):
        return
    if trust_remote_code and config.get("auto_map"):  # only its own code can tell, and that comes with the weights
        return

    from kobento.runners.hf.loading import refuse_unloadable_config  # imports torch, which such a model needs anyway

    refuse_unloadable_config(folder)
