import pytest
import yaml
from openai import OpenAI

from benchmarks.models import SMOLLM2
from tests import tiny
from tests.server.process import WITH_FAULTS, Server
from tests.support import DEMO, ROOT

KEY = "sesame-123"


def settings_file(folder, models):
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models}))
    return folder / "models.yaml"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A bare `bentoml serve` with real models, and one that can't be loaded."""
    folder = tmp_path_factory.mktemp("server")
    sources = {"smollm2": SMOLLM2, "juliagpt-demo": str(DEMO), "absent": "/secret/absent.jld2"}
    models = [{"name": name, "source": source} for name, source in sources.items()]
    with Server(folder, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        yield running


@pytest.fixture(scope="session")
def openai(server):
    return OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="session")
def five(tmp_path_factory):
    """The example for all five servers, with a tiny model of each one's family."""
    folder = tmp_path_factory.mktemp("five")
    models = yaml.safe_load((ROOT / "examples/settings/all-five.yaml").read_text())["models"]
    for model, family in zip(models, ["llama", "gemma4", None, "gemma3", "gemma"], strict=True):
        model["source"] = str(tiny.save(folder / family, family, max_position_embeddings=2048) if family else DEMO)
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models)) as running:
        yield running


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """One JuliaGPT behind a key, with a short queue."""
    limits = {"KOBENTO_MAX_REQUESTS": 3, "KOBENTO_CORS_ORIGINS": "https://app.example"}
    with Server(tmp_path_factory.mktemp("guarded"), MODEL_ID=DEMO, KOBENTO_API_KEY=KEY, **limits) as running:
        yield running
