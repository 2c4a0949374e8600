"""This package is the `kobento` command. commands.py has every command's flags, and the other files do the work."""

import os
import sys
from pathlib import Path

from kobento.errors import KobentoError
from kobento.operating_system import refuse_windows

try:
    refuse_windows()  # before the commands are imported
except KobentoError as refusal:
    sys.exit(f"Error: {refusal}")

from kobento.cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    os.environ.setdefault("BENTOML_DO_NOT_TRACK", "true")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if Path("models.yaml").exists() and not os.environ.get("KOBENTO_CONFIG"):
        os.environ["KOBENTO_CONFIG"] = "models.yaml"
    try:
        app(prog_name="kobento")
    except (KobentoError, OSError) as error:
        sys.exit(f"Error: {error}")
