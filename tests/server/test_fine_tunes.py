"""Adapters, reloading and watching, through `kobento serve`."""

import json
import shutil
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from kobento.cli.serve import split_adapters
from kobento.errors import SettingsError
from kobento.runners.base import CACHE_HOME
from kobento.server.process import watching
from kobento.settings import read_settings
from tests import adapters, tiny
from tests.server.process import Server, until

SERVE = (sys.executable, "-m", "kobento", "serve")
PROMPT = list(range(10, 60))
WEIGHTS = "adapter_model.safetensors"


def greedy(reference, tokens=6):
    """The log-probabilities of the likeliest tokens, by transformers or peft."""
    ids, logprobs = list(PROMPT), []
    for _ in range(tokens):
        best = reference(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
        ids.append(best.indices.item())
        logprobs.append(best.values.item())
    return pytest.approx(logprobs, abs=1e-3)


def body(model, tokens=6):
    return {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def served(server, model):
    return server.post("/v1/completions", **body(model)).json()["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A folder with a base and two adapters, what each should answer, and their server."""
    folder = tmp_path_factory.mktemp("lab")
    base = tiny.save(folder / "base")
    expected = {"base": greedy(tiny.model())}
    expected |= {name: greedy(adapters.save(folder / name, base, seed)) for seed, name in enumerate("ab")}
    tiny.save(folder / "whole", "qwen3")
    command = [*SERVE, "./base", "./whole", "--enable-lora", "--lora-modules", "a=./a", "team/b=./b"]
    with Server(folder, command, cwd=folder, KOBENTO_API_KEY="key", KOBENTO_SPECULATION="false") as server:
        yield folder, expected, server


def test_a_request_picks_its_adapter(lab):
    folder, expected, server = lab
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["base", "whole", "a", "team/b"]
    assert [served(server, name) for name in ("base", "a", "team/b")] == list(expected.values())
    assert "Loaded a, sharing its base" in server.log
    assert not list(folder.glob("home/models/*"))


def test_a_retrained_adapter_is_reloaded_while_a_stream_keeps_the_old_one(lab):
    folder, _, server = lab
    old = server.post("/v1/completions", **body("team/b", 580)).json()["choices"][0]["logprobs"]["token_logprobs"]
    new = greedy(adapters.save(folder / "b", folder / "base", seed=7, r=9))
    assert served(server, "team/b") == old[:6] != new
    with server.http.stream("POST", "/v1/completions", json=body("team/b", 580) | {"stream": True}) as stream:
        lines = stream.iter_lines()
        first = next(lines)
        assert server.post("/v1/models/team/b/reload").json()["id"] == "team/b"
        chunks = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    assert [value for c in chunks for value in (c["choices"][0]["logprobs"] or {}).get("token_logprobs", [])] == old
    assert served(server, "team/b") == new


def test_a_whole_model_is_reloaded(lab):
    folder, _, server = lab
    assert served(server, "whole") == greedy(tiny.model("qwen3"))
    tiny.save(folder / "whole", "mistral")
    assert server.post("/v1/models/whole/reload").status_code == 200
    assert served(server, "whole") == greedy(tiny.model("mistral"))


def diverge(file):
    tensors = {name: torch.full_like(tensor, torch.nan) for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize(("model", "file"), [("a", WEIGHTS), ("base", "model.safetensors")])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (diverge, "holds NaN or Inf"),
        (lambda file: file.write_bytes(file.read_bytes()[:-99]), "is cut off"),
        (lambda file: file.unlink(), "has no weights"),
    ],
)
def test_broken_weights_leave_the_old_ones_and_the_reply_says_why(model, file, spoil, reason, lab):
    folder, expected, server = lab
    served(server, model)
    sound = (folder / model / file).read_bytes()
    try:
        spoil(folder / model / file)
        reply = server.post(f"/v1/models/{model}/reload")
        assert (reply.status_code, reply.json()["error"]["code"]) == (422, "reload_failed")
        assert reason in reply.text and folder.name not in reply.text
        assert served(server, model) == expected[model]
    finally:
        (folder / model / file).write_bytes(sound)


def test_a_reload_needs_the_key_and_takes_only_a_configured_name(lab):
    folder, _, server = lab
    assert server.http.post("/v1/models/a/reload", headers={"authorization": ""}).status_code == 401
    assert [server.post(f"/v1/models/{name}/reload").status_code for name in (folder / "a", "default")] == [404, 404]
    assert server.http.post("/v1/models/a/reload", json={"path": str(folder / "b")}).status_code == 400
    assert server.http.post("/v1/models/a/reload").status_code == 200


@pytest.mark.slow
def test_watching_follows_a_training_run_and_takes_no_half_written_checkpoint(tiny_folder, tmp_path):
    def checkpoint(step):
        expected = greedy(adapters.save(tmp_path / f"saved-{step}", tiny_folder, step))
        shutil.copytree(tmp_path / f"saved-{step}", tmp_path / "run" / f"checkpoint-{step}")
        return expected, tmp_path / "run" / f"checkpoint-{step}"

    def rest():
        time.sleep(2 * watching.POLL_SECONDS * watching.QUIET_POLLS)

    first, folder = checkpoint(10)
    (folder / "trainer_state.json").write_text("{}")
    with Server(tmp_path, [*SERVE, tmp_path / "run", "--watch"]) as server:
        assert served(server, "run") == first
        second, folder = checkpoint(20)
        rest()
        assert served(server, "run") == first
        (folder / "trainer_state.json").write_text("{}")
        until(lambda: served(server, "run") == second)

        final = greedy(adapters.save(tmp_path / "final", tiny_folder, 30))
        whole = (tmp_path / "final" / WEIGHTS).read_bytes()
        shutil.copy(tmp_path / "final" / "adapter_config.json", tmp_path / "run")
        with (tmp_path / "run" / WEIGHTS).open("wb", buffering=0) as file:
            file.write(whole[:-500])
            until(lambda: "is cut off" in server.log)
            assert served(server, "run") == second
            file.write(whole[-500:])
        until(lambda: served(server, "run") == final)


@pytest.mark.usefixtures("tiny_model")  # which compiles the kernels
@pytest.mark.slow
def test_adapters_follow_a_watched_base_and_old_copies_are_removed(tmp_path):
    def retrain(seed):
        """The second adapter saves a norm, so it has to be merged."""
        base = tiny.save(tmp_path / "base", rms_norm_eps=10**-seed)
        shared = greedy(adapters.save(tmp_path / "saved", base))
        merged = greedy(adapters.save(tmp_path / "merged", base, seed, modules_to_save=["norm"]))
        return [shared, merged]

    expected = retrain(1)
    shutil.copytree(tmp_path / "saved", tmp_path / "shared")  # which is never saved again
    command = [*SERVE, *(tmp_path / name for name in ("base", "shared", "merged")), "--watch"]
    kernels = tmp_path / "cache" / "kobento" / "kernels"
    shutil.copytree(CACHE_HOME / "kernels", kernels)
    with Server(tmp_path, command, XDG_CACHE_HOME=tmp_path / "cache") as server:
        assert [served(server, "shared"), served(server, "merged")] == expected
        for seed in (2, 3):
            expected = retrain(seed)
            until(lambda: [served(server, "shared"), served(server, "merged")] == expected)  # noqa: B023
        assert len(list(tmp_path.glob("home/models/*/*/"))) == 1
        until(lambda: len(list(kernels.with_name("weights").iterdir())) == 2)


def test_the_forms_of_lora_modules():
    as_json = '{"name": "c", "path": "./c", "base_model_name": "owner/base"}'
    assert split_adapters(["owner/base", "b=/x=y", as_json], ["a=./a"]) == (
        ["owner/base"],
        {"a": "./a", "b": "/x=y", "c": "./c"},
    )
    assert split_adapters(["lr=3"], []) == (["lr=3"], {})
    for wrong in (["./a"], ["a="], ['{"name": "a"}'], ["a=./a", "a=./b"]):
        with pytest.raises(SettingsError, match="--lora-modules"):
            split_adapters([], wrong)
    named = read_settings(sources=["owner/base"], lora_modules={"a": "owner/a"}).models()
    assert [(spec.name, spec.base) for spec in named] == [("owner/base", None), ("a", "owner/base")]
    assert [(spec.name, spec.base) for spec in read_settings(lora_modules={"a": "owner/a"}).models()] == [("a", None)]
