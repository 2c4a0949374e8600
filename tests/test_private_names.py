"""A private name may change in any release of a library, so those in use are kept in one file."""

import re

from bentoml._internal.server.http.traffic import TimeoutMiddleware
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware

from kobento.server.middleware import private_names
from kobento.service import Kobento
from tests.support import ROOT

PRIVATE = re.compile(
    r"\b_bentoml_\w+|\b(bentoml|transformers)[\w.]*\._[a-z]|from (bentoml|transformers)\S* import .*\b_[a-zA-Z]"
    r"|\b(hf_model|config|tokenizer)\._[a-z]|transformers\.cli"
)


def test_they_are_in_one_file():
    files = [file for folder in ("kobento", "runners", "converters") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["private_names.py"]


def test_the_patches_still_find_bentomls_layers():
    def layers(layer):
        return [layer, *layers(layer.app)] if hasattr(layer, "app") else []

    stack = Kobento.to_asgi().build_middleware_stack()
    assert any(isinstance(layer, TimeoutMiddleware) for layer in layers(stack))
    private_names._lighten(stack)
    assert not any(isinstance(layer, TimeoutMiddleware) for layer in layers(stack))
    (tracing,) = [layer for layer in layers(stack) if isinstance(layer, OpenTelemetryMiddleware)]
    assert tracing.exclude_send_span
