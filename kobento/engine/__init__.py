"""The engine turns requests into text. Nothing here knows of HTTP or BentoML: a model is a folder."""

from kobento.operating_system import refuse_windows

refuse_windows()  # before any import fails there with a stranger error
