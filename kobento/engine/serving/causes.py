"""Says why a model can't be loaded, in words for the log and in words for a client."""

import re
from pathlib import Path

from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError

# The Hub's errors quote signed addresses, and a header that was refused.
_SECRETS = re.compile(r"\w+://[^\s'\")]+|Bearer [^\s'\"]+|\bhf_\w{16,}")
_FOLDERS = re.compile(r"(?<![\w/:.])/(?:[^/\s]+/)+")


def cause_of(error: BaseException | None) -> str:
    """Returns the cause in words for the log."""
    return str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"


def public_cause(error: BaseException | None, spec: ModelSpec) -> str:
    """Returns the cause in words for a client. Secrets are hidden, and a file keeps its name but not its folders."""
    cause = _SECRETS.sub("[hidden]", cause_of(error))
    for source in filter(None, (spec.source, spec.base)):
        path = Path(source)
        if path.is_absolute() and path.parent.name:  # its folders may have spaces in their names
            cause = cause.replace(f"{path.parent}/", "")
    return _FOLDERS.sub("", cause)
