"""A library's private names may change in any release. So each library's are kept in one file, and are tested."""

import inspect
import re
import signal

import gguf
import pytest
import torch
import uvicorn
from bentoml._internal.server.http.traffic import TimeoutMiddleware
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from transformers import modeling_utils

from kobento.runners.gguf.header_reader import HeaderReader
from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.processes import child_process
from kobento.runners.weights.source import read_pickle
from kobento.server.middleware import private_names
from kobento.service import Kobento
from tests import kernels
from tests.gguf.stored import FILES
from tests.support import ROOT

# For each library: what a use of its private names looks like, and the one file that may have any.
FENCES = {
    "BentoML": (
        r"\b_bentoml_\w+|\bbentoml[\w.]*\._[a-z]|from bentoml\S* import .*\b_[a-zA-Z]",
        "kobento/server/middleware/private_names.py",
    ),
    "uvicorn": (
        r"__self__|handle_exit|timeout_graceful_shutdown|(import|from) uvicorn",
        "kobento/server/middleware/private_names.py",
    ),
    "numba": (  # its guide to extensions documents cgutils
        r"\bnumba\.(core\.|np\.|cpython\.|_)|from numba\.core import (?!cgutils\n)|\b_nrt\b|dispatcher\._",
        "runners/native/compiler.py",
    ),
    "gguf": (r"\bGGUFReader\b|\bgguf[\w.]*\._[a-z]|from gguf\S* import .*\b_[a-zA-Z]", "runners/gguf/header_reader.py"),
    "transformers": (
        r"\btransformers[\w.]*\._[a-z]|from transformers\S* import .*\b_[a-zA-Z]|transformers\.cli"
        r"|\b(hf_model|config|tokenizer)\._[a-z]|\bmodeling_utils\.",
        "runners/hf/loading.py",
    ),
    "torch": (r"\btorch[\w.]*\._[a-zA-Z]|\._checkpoint_offset", "runners/torch_private_names.py"),
}


@pytest.mark.parametrize("library", FENCES)
def test_a_librarys_private_names_are_in_one_file(library):
    pattern, fence = FENCES[library]
    files = [file for folder in ("kobento", "runners", "converters") for file in (ROOT / folder).rglob("*.py")]
    assert [str(file.relative_to(ROOT)) for file in files if re.search(pattern, file.read_text())] == [fence]


def test_the_patches_still_find_bentomls_layers():
    def layers(layer):
        return [layer, *layers(layer.app)] if hasattr(layer, "app") else []

    stack = Kobento.to_asgi().build_middleware_stack()
    assert any(isinstance(layer, TimeoutMiddleware) for layer in layers(stack))
    private_names._lighten(stack)
    assert not any(isinstance(layer, TimeoutMiddleware) for layer in layers(stack))
    (tracing,) = [layer for layer in layers(stack) if isinstance(layer, OpenTelemetryMiddleware)]
    assert tracing.exclude_send_span


def test_uvicorns_server_is_found_through_its_signal_handler_and_stopped():
    server = uvicorn.Server(uvicorn.Config("no:app", timeout_graceful_shutdown=30, log_config=None))
    with server.capture_signals():
        found = private_names.find_uvicorn_server()
        assert found.grace_seconds == 30
        found.stop(signal.SIGWINCH, 1)  # uvicorn raises the signal again at the end, and this one does no harm
    assert (server.should_exit, server.config.timeout_graceful_shutdown) == (True, 1)


def test_numba_only_lowers_a_kernel_and_its_result_runs():
    with child_process() as child:
        assert child.call("tests.kernels:calls_left_by_numba") == 1
    assert python_function(EntryPoint(kernels.doubled_plus_one), release_gil=False)(20) == 41


def test_numba_compiles_a_kernel_without_its_runtime():
    with pytest.raises(RuntimeError, match="NRT required but not enabled"):
        int(EntryPoint(kernels.allocate))


def test_our_header_reader_overrides_methods_that_gguf_has_and_reads_what_gguf_reads():
    overridden = [name for name in vars(HeaderReader) if re.match("_[a-z]", name)]
    assert overridden
    assert all(callable(getattr(gguf.GGUFReader, name)) for name in overridden)
    with (FILES / "llama.gguf").open("rb") as stream:
        ours = HeaderReader(FILES / "llama.gguf", stream)
    theirs = gguf.GGUFReader(FILES / "llama.gguf")
    assert ours.fields["tokenizer.ggml.tokens"].parts[-1] == theirs.fields["tokenizer.ggml.tokens"].contents()
    assert [(t.name, t.data_offset) for t in ours.tensors] == [(t.name, t.data_offset) for t in theirs.tensors]


def test_transformers_still_opens_weights_through_the_names_that_we_replace():
    assert callable(modeling_utils.safe_open)
    assert callable(modeling_utils.is_zipfile)


def test_torch_still_tells_where_a_storage_is_in_its_file(tmp_path):
    torch.save({"first": torch.zeros(5), "second": torch.arange(6.0)[2:]}, tmp_path / "weights.bin")
    assert read_pickle(tmp_path / "weights.bin")["second"].read().tolist() == [2, 3, 4, 5]


def test_torch_still_ends_a_memory_pool_with_the_calls_that_we_make():
    """A build without CUDA has neither call, so this reads how torch uses them."""
    source = inspect.getsource(torch.cuda.use_mem_pool)
    assert "_cuda_endAllocateToPool(device_index, pool.id)" in source
    assert "_cuda_releasePool(device_index, pool.id)" in source
