import anthropic
import openai
import pytest

from benchmarks.models import GRANITE
from tests import tiny
from tests.server.process import WITH_FAULTS, Server, settings_file


@pytest.fixture(scope="package")
def agents(tmp_path_factory):
    """Granite, and a random model that never stops thinking."""
    folder = tmp_path_factory.mktemp("agents")
    thinks = "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
    thinker = tiny.save(folder / "thinker", words=tiny.tokenizer(tiny.TEMPLATE + thinks))
    models = [
        {"name": "granite", "source": GRANITE, "defaults": {"temperature": 0}},
        {"name": "thinker", "source": str(thinker), "defaults": {"temperature": 0, "ignore_eos": True}},
    ]
    with Server(folder, WITH_FAULTS, KOBENTO_CONFIG=settings_file(folder, models), KOBENTO_API_KEY="key") as running:
        yield running


@pytest.fixture(scope="package")
def gpt(agents):
    return openai.OpenAI(base_url=f"{agents.url}/v1", api_key="key", max_retries=0)


@pytest.fixture(scope="package")
def claude(agents):
    return anthropic.Anthropic(base_url=agents.url, api_key="key", max_retries=0, timeout=180)
