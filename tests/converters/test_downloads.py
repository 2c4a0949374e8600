"""What is fetched from the Hub, in which order, and how that shows and stops."""

import contextvars
import json
import os
import pty
import queue
import re
import signal
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from huggingface_hub import HfApi, constants, hf_hub_url

from kobento import load_progress
from kobento.converters import hub
from kobento.converters.conversion import ImportOptions
from kobento.converters.sources import find
from kobento.errors import ModelError
from tests import tiny
from tests.hub import mock_hub
from tests.server.process import Server, settings_file
from tests.support import DEMO, ROOT, edit_json

PATIENCE = 60  # seconds, after which a wait has failed
FETCH = (
    "import sys; from kobento.converters.sources import folder_to_serve; "
    "folder_to_serve('a/b', 'm'); print('torch' in sys.modules)"
)


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "repo"


@pytest.fixture
def may_finish():
    return threading.Event()


@pytest.fixture
def sent():
    return queue.SimpleQueue()


@pytest.fixture
def url(repo, may_finish, sent, tmp_path, monkeypatch):
    """Points this process, and those that it starts, at a mock of the Hub and an empty cache."""
    with mock_hub(repo, may_finish, sent=sent) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "list_repo_tree", HfApi(url).list_repo_tree)
        monkeypatch.setattr(hub, "model_info", HfApi(url).model_info)
        assert hf_hub_url("a/b", "config.json").startswith(url)  # no test may reach the real Hub
        yield url


def names_in(sent):
    return {sent.get() for _ in range(sent.qsize())}


def save_shards(repo):
    """Saves a model in a few shards, and returns their names."""
    tiny.tokenizer().save_pretrained(repo)
    model = tiny.model()
    model.save_pretrained(repo, max_shard_size=2 * model.num_parameters())
    shards = {file.name for file in repo.glob("*.safetensors")}
    assert 2 <= len(shards) <= 4
    return shards


def wait_until_begun(names, sent):
    waiting = set(names)
    while waiting:
        waiting.discard(sent.get(timeout=PATIENCE))


def quantised(**settings):
    return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "quantization_config": settings}


UNSERVABLE = [
    ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "T5ForConditionalGeneration, is no causal"),
    ({"model_type": "whisper", "architectures": ["WhisperModel"]}, "WhisperModel, .* an encoder and a decoder"),
    ({"model_type": "bart"}, "bart, .* an encoder and a decoder"),
    ({"model_type": "vit"}, "vit, is no causal"),
    ({"model_type": "bert", "architectures": ["BertForTokenClassification"]}, "It is a BertForTokenClassification"),
    ({"model_type": "novel", "architectures": ["NovelForCausalLM"]}, "NovelForCausalLM, is unknown"),
    ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "novel, runs Python .* --trust-remote-code"),
    ({"architecture": "resnet18", "pretrained_cfg": {}}, "resnet18, is no causal"),
    ({"architectures": ["Nameless"]}, "Nameless: .*model_type"),
    (quantised(quant_method="awq", bits=4), "LlamaForCausalLM.* in the AWQ format"),
    (quantised(quant_method="gptq", bits=4), "LlamaForCausalLM.* in the GPTQ format"),
    (quantised(quant_method="bitsandbytes", load_in_4bit=True), "LlamaForCausalLM.* in the bitsandbytes format"),
    (quantised(group_size=64, bits=4), "LlamaForCausalLM.* in the MLX format"),
    (None, "no config.json"),
]


@pytest.mark.parametrize("inside", ["", "checkpoint-5"])
@pytest.mark.parametrize(("config", "words"), UNSERVABLE, ids=[words for _, words in UNSERVABLE])
def test_a_model_is_refused_by_its_config_alone(config, words, inside, repo, url, may_finish, sent, tmp_path):
    (repo / inside).mkdir(parents=True)
    (repo / inside / "model.safetensors").write_text("weights")
    (repo / "tokenizer.json").write_text("{}")
    if config:
        (repo / inside / "config.json").write_text(json.dumps(config))
    may_finish.set()
    with pytest.raises(ModelError, match=f"a/b is refused before its weights are downloaded.*{words}"):
        find("a/b", ImportOptions())
    assert names_in(sent) <= {"config.json"}
    assert not list(tmp_path.glob("cache/*/refs/*"))


def test_so_is_an_adapters_base_but_a_config_beside_the_adapter_does_not_count(repo, url, may_finish, sent, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (tiny.save(repo) / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b"}))
    (repo / "model.safetensors").write_text("weights")
    (repo / "config.json").write_text(json.dumps({"model_type": "vit"}))
    may_finish.set()
    with pytest.raises(ModelError, match=r"base can't be used.*vit, is no causal"):
        find(str(adapter), ImportOptions())
    assert names_in(sent) == {"config.json", "tokenizer_config.json", "chat_template.jinja"}

    (repo / "model.safetensors").unlink()
    for file in adapter.iterdir():
        file.rename(repo / file.name)
    assert find("a/b", ImportOptions(base=str(tiny.save(tmp_path / "base")))).adapter


@pytest.mark.parametrize(
    ("changes", "files", "trusted"),
    [
        ({"model_type": "olmo"}, {}, False),
        ({"model_type": "olmo", "auto_map": {"AutoConfig": "olmo.Config"}}, {}, False),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, {}, True),
        ({"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]}, {}, False),
        ({"model_type": "t5", "architectures": ["T5ForSequenceClassification"]}, {}, False),
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, {"modules.json": "[]"}, False),
        (quantised(quant_method="fp8", weight_block_size=[2, 128]), {}, False),
        ({"model_type": "bart", "architectures": ["BartForCausalLM"], "is_encoder_decoder": False}, {}, False),
    ],
    ids=[
        "another decoder",
        "code not needed",
        "trusted code",
        "encoder",
        "classifier",
        "T5 embeds",
        "FP8",
        "BART half",
    ],
)
def test_what_might_be_served_is_downloaded(changes, files, trusted, repo, url, may_finish):
    (tiny.save(repo) / "config.json").write_text(json.dumps(changes))
    for name, content in files.items():
        (repo / name).write_text(content)
    may_finish.set()
    assert (find("a/b", ImportOptions(trust_remote_code=trusted)).in_place / "model.safetensors").exists()


def test_an_update_that_is_refused_leaves_the_cached_copy_in_use(repo, url, may_finish, caplog):
    tiny.save(repo)
    may_finish.set()
    old = find("a/b", ImportOptions()).in_place
    edit_json(repo / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    assert find("a/b", ImportOptions()).in_place == old
    assert re.search("may be out of date.*NovelForCausalLM", caplog.text)


def test_shards_come_at_once_and_their_progress_adds_up(repo, url, may_finish, sent, tmp_path):
    shards, progress, context = save_shards(repo), load_progress.LoadProgress(), contextvars.copy_context()
    context.run(load_progress.current.set, progress)
    fetched_first = ("config.json", "tokenizer_config.json", "chat_template.jinja")
    size = sum(file.stat().st_size for file in repo.iterdir() if file.name not in fetched_first)
    with ThreadPoolExecutor() as pool:
        found = pool.submit(context.run, find, "a/b", ImportOptions())
        try:
            wait_until_begun(shards, sent)
            assert (progress.stage, progress.total) == ("downloading it", size)
            assert progress.done < size
            assert not list(tmp_path.glob("cache/*/refs/*"))
        finally:
            may_finish.set()
    assert progress.done == progress.total == size
    for file in repo.iterdir():
        assert (found.result().in_place / file.name).read_bytes() == file.read_bytes()


def test_a_terminal_gets_one_bar_and_a_fused_family_needs_no_torch(repo, url, may_finish):
    save_shards(repo)
    may_finish.set()
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    printed = subprocess.check_output([sys.executable, "-c", FETCH], cwd=ROOT, stderr=terminal, text=True)
    os.close(terminal)
    with open(screen, "rb") as stream:
        shown = stream.read1().decode()
    assert printed == "False\n"
    assert shown.count("\n") == 1
    assert all(state.startswith("a/b: ") for state in shown.strip().split("\r"))
    assert "a/b: 100%" in shown


def test_ctrl_c_waits_for_no_file_and_leaves_no_part_of_one(repo, url, sent, tmp_path):
    shards = save_shards(repo)
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {FETCH}"
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.DEVNULL)
    try:
        wait_until_begun([file.name for file in repo.iterdir()], sent)
        assert len(list(tmp_path.glob("cache/*/blobs/*.incomplete"))) >= len(shards)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
    finally:
        process.kill()
    assert not list(tmp_path.glob("cache/*/blobs/*.incomplete"))
    assert not list(tmp_path.glob("cache/*/refs/*"))


@pytest.mark.slow
def test_nor_does_a_servers_shutdown(repo, url, sent, tmp_path):
    shards = save_shards(repo)
    settings = settings_file(tmp_path, [{"name": "julia", "source": str(DEMO)}, {"name": "far", "source": "a/b"}])
    with Server(tmp_path, KOBENTO_CONFIG=settings) as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/generate", json={"prompt": "a", "model": "far"}, timeout=1)
        wait_until_begun([file.name for file in repo.iterdir()], sent)
        assert len(list(tmp_path.glob("cache/*/blobs/*.incomplete"))) >= len(shards)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not list(tmp_path.glob("cache/*/blobs/*.incomplete"))
