import pytest
import yaml
from openai import OpenAI

from tests import tiny
from tests.server.process import WITH_FAULTS, Server, settings_file
from tests.support import DEMO, ROOT

KEY = "sesame-123"
PUBLIC_HOST = "chat.example.com"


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
    hosts = f"https://{PUBLIC_HOST.upper()}:8443/, *.tunnel.example,desk"  # as people type them
    with Server(
        folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models), KOBENTO_ALLOWED_HOSTS=hosts
    ) as running:
        yield running


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """One JuliaGPT behind a key, with a short queue."""
    limits = {"KOBENTO_MAX_REQUESTS": 3, "KOBENTO_CORS_ORIGINS": "https://app.example"}
    with Server(tmp_path_factory.mktemp("guarded"), MODEL_ID=DEMO, KOBENTO_API_KEY=KEY, **limits) as running:
        yield running
