"""A Bento is the server that was tried: each kind of source goes through serve, build, export, import and serve."""

import re
import shutil
import sys

import bentoml
import pytest
import torch

from tests import adapters, tiny
from tests.gguf.stored import FILES
from tests.pooling.folders import embedder
from tests.server.process import BENTOML_SERVE, Server, settings_file, until
from tests.server.test_shipping import BENTOML, call
from tests.support import CHECKPOINTS, edit_json, user

pytestmark = pytest.mark.slow

KOBENTO = (sys.executable, "-m", "kobento")
KEY = "never-in-a-bento"


def behaviour(server):
    """All that tells one server from another: its ready lines, its models' cards, and their exact answers."""
    until(lambda: "Try:" in server.log)
    lines = re.search("Kobento is ready.*Try:\n.*?\n", server.log, re.DOTALL)[0]
    seen = {"ready": lines.replace(server.url, "URL")}
    with bentoml.SyncHTTPClient(server.url, token=KEY, timeout=300) as client:
        for name in [card["id"] for card in client.list_models()]:
            if name == "vectors":
                seen[name] = client.embed(input=["A lunch in a box."], model=name)["data"]
                continue
            options = {"model": name, "temperature": 0, "ignore_eos": True}
            reply = client.complete("the box", **options)
            assert "".join(client.chat([user("the box")], **options)) == reply["text"]
            # BentoML's methods give no logprobs.
            chat = server.post("/v1/chat/completions", messages=[user("the box")], logprobs=True, **options).json()
            logprobs = [token["logprob"] for token in chat["choices"][0]["logprobs"]["content"]]
            assert logprobs
            seen[name] = reply | {"logprobs": logprobs}
        seen["cards"] = {card["id"]: card | {"created": None} for card in client.list_models()}
    return seen


def tried_and_shipped(tmp_path, arguments, **variables):
    """Serves and builds one command line in work/, and imports the Bento into another home with all else gone.

    Returns the behaviour of the server, what the build printed, and the Bento's tag.
    """
    work = tmp_path / "work"
    with Server(work, [*KOBENTO, "serve", *arguments], cwd=work, **variables) as server:
        tried = behaviour(server)
    printed = call(*KOBENTO, "build", *arguments, cwd=work, BENTOML_HOME=work / "home", **variables)
    tag = re.search(r"bentoml serve (\S+) --host 127.0.0.1", printed)[1]
    call(*BENTOML, "export", tag, "shipped.bento", cwd=tmp_path, BENTOML_HOME=work / "home")
    shutil.rmtree(work)
    call(*BENTOML, "import", "shipped.bento", cwd=tmp_path, BENTOML_HOME=tmp_path / "home")
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file())
    return tried, printed, tag


def bento_server(tmp_path, tag, **variables):
    return Server(tmp_path, [*BENTOML_SERVE, tag], cwd=tmp_path, HF_HUB_OFFLINE=1, **variables)


def test_every_kind_of_source_in_a_settings_file(tmp_path):
    work = tmp_path / "work"
    base = tiny.save(work / "base", dtype=torch.bfloat16)
    adapters.save(work / "a", base)
    adapters.save(work / "b", base, seed=1, added=["<rice>"])
    edit_json(work / "b/adapter_config.json", base_model_name_or_path="./base")  # as if it was trained in work/
    adapters.save(work / "merged", base, modules_to_save=["input_layernorm"])
    adapters.save(work / "on-gguf", tiny.save(work / "original"))
    shutil.copy(FILES / "llama.gguf", work)
    shutil.copy(FILES / "k-quants.gguf", work)
    shutil.copytree(CHECKPOINTS / "upstream", work / "julia")
    embedder(work / "vectors")
    (work / "chat.jinja").write_text("{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}")
    models = [
        {"name": "folder", "source": "./base", "aliases": ["gpt"], "weights": "float32", "context": 200},
        {"name": "a", "source": "./a", "chat_template": "chat.jinja", "system_prompt": "Be brief."},
        {"name": "b", "source": "./b", "weights": "auto"},
        {"name": "merged", "source": "./merged"},
        {"name": "gguf", "source": "./k-quants.gguf"},
        {"name": "on-gguf", "source": "./on-gguf", "base": "./llama.gguf"},
        {"name": "julia", "source": "./julia/best_model.jld2", "weights": "auto"},
        {"name": "vectors", "source": "./vectors/model"},
    ]
    for model in models[:-1]:
        model["defaults"] = {"max_tokens": 6, "stop": ["§"], "logit_bias": {5: 1.5}}
    settings_file(work, models).rename(work / "mine.yaml")

    tried, printed, tag = tried_and_shipped(tmp_path, [], KOBENTO_CONFIG="mine.yaml", KOBENTO_WEIGHTS="int8")
    precisions = ["float32", "int8", "bfloat16", "int8", "Q4_K_M", "int8", "float32", "int8"]
    assert [card["dtype"].partition(".")[2] for card in tried["cards"].values()] == precisions
    for model, precision in zip(models, precisions, strict=True):
        assert re.search(rf"^{model['name']} +{precision} +\d+\.\d MB", printed, re.MULTILINE), printed
    assert printed.count("adapter on folder:") == 2
    with bento_server(tmp_path, tag) as server:
        assert behaviour(server) == tried
        assert server.post("/complete", prompt="a", model="gpt").json()["model"] == "folder"


def test_a_vllm_command_line_and_the_variables_that_still_win(tmp_path):
    work = tmp_path / "work"
    base = tiny.save(work / "base", dtype=torch.bfloat16)
    for seed, name in enumerate("ab"):
        adapters.save(work / name, base, seed)
    (work / "chat.jinja").write_text("Q: {{ messages[0].content }}")
    arguments = ["./base", "--lora-modules", "legal=./a", "sales=./b", "-q", "int4", "--max-model-len", "48"]
    arguments += ["--served-model-name", "main", "--chat-template", "chat.jinja", "--enable-auto-tool-choice"]

    tried, printed, tag = tried_and_shipped(tmp_path, [*arguments, "--api-key", KEY], KOBENTO_API_KEY=KEY)
    assert "--enable-auto-tool-choice is not needed" in printed
    assert "set them where it runs: KOBENTO_API_KEY" in printed
    assert len(list(tmp_path.glob("home/models/*/*/model.safetensors"))) == 1
    cards = [(name, card["dtype"], card["max_model_len"]) for name, card in tried["cards"].items()]
    assert cards == [(name, "torch.int4", 48) for name in ("main", "legal", "sales")]
    assert tried["main"]["logprobs"] != tried["legal"]["logprobs"] != tried["sales"]["logprobs"]
    with bento_server(tmp_path, tag, KOBENTO_API_KEY=KEY) as server:
        assert behaviour(server) == tried
    with bento_server(tmp_path, tag, KOBENTO_WEIGHTS="float32", KOBENTO_OVERRIDES='{"context": 64}') as server:
        card = server.http.get("/v1/models").json()["data"][0]
        assert (card["id"], card["dtype"], card["max_model_len"]) == ("main", "torch.float32", 64)
