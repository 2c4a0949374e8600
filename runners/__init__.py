"""A runner turns a batch of tokens into logits. Nothing here knows of requests, HTTP or BentoML."""

from kobento.operating_system import refuse_windows

refuse_windows()  # before any import fails there with a stranger error
