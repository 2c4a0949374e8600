import gc
import os
import signal
import tempfile
from pathlib import Path

# Before BentoML is imported, so that no test touches the user's own store.
_HOME = tempfile.TemporaryDirectory(prefix="kobento-tests-")
os.environ |= {"BENTOML_HOME": _HOME.name, "BENTOML_DO_NOT_TRACK": "true", "GRADIO_ANALYTICS_ENABLED": "False"}

# Of the user's folders, the tests write only to the Hub's cache. Theirs is in the checkout, and keeps compiled kernels.
_CACHE = Path(__file__).parents[1] / ".test-cache"
_USERS_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_USERS_CACHE / "huggingface"))
os.environ["XDG_CACHE_HOME"] = str(_CACHE)
os.environ["HF_MODULES_CACHE"] = str(Path(_HOME.name) / "modules")
os.environ["TRITON_HOME"] = str(_CACHE)

# Two tests run at once, so torch's idle threads must not spin. Dozens of servers start, so they reuse their bytecode.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
for _name in [name for name in os.environ if name.startswith("KOBENTO_") or name in ("MODEL_ID", "HF_REPO")]:
    del os.environ[_name]

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from benchmarks.models import SMOLLM2, hub_folder  # noqa: E402
from tests import support, tiny  # noqa: E402
from tests.server.process import Server, settings_file  # noqa: E402
from tests.shared_child import one_child_for_all_references  # noqa: E402, F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and would pass that on to the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Hides all that the tests import from the garbage collector, which would take a second whenever a model closes."""
    gc.freeze()


def pytest_unconfigure():
    """Lets Python free Triton's types at its exit, or else Triton lists them all as leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_model(tiny_folder):
    return support.load(tiny_folder)


@pytest.fixture(scope="session")
def smollm2():
    return support.load(hub_folder(SMOLLM2))


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A bare `bentoml serve` with real models, and one that can't be loaded."""
    folder = tmp_path_factory.mktemp("server")
    sources = {"smollm2": SMOLLM2, "juliagpt-demo": str(support.DEMO), "absent": "/secret/absent.jld2"}
    models = [{"name": name, "source": source} for name, source in sources.items()]
    with Server(folder, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        yield running
