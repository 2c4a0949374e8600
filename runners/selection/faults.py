"""Ends a load in which Kobento's own code has failed.

Only UnsuitableRunner says that a model needs a slower runner. An unforeseen error says nothing of the model.
"""

import logging

from kobento.errors import ModelError
from kobento.runners.files.versions import FilesChanged
from kobento.runners.loading.plan import LoadPlan

logger = logging.getLogger(__name__)


def failed_load(plan: LoadPlan, work: str, error: Exception) -> Exception:
    """Logs where Kobento's own code has failed at this work, and returns the error with which the load is to end."""
    if plan.checkpoint.files.have_changed():
        return FilesChanged(plan.path)
    logger.error("Kobento failed to %s.", work, exc_info=error)
    return ModelError(
        f"Kobento failed to {work}, with {error!r:.300}. That is no sign of an unsuitable model, so no slower runner "
        "takes over. Please report it, with the log."
    )
