"""`kobento check`, `import` and `batch`"""

import json
import os
import socket
import subprocess
import sys

import pytest
from openai.types import CreateEmbeddingResponse
from sentence_transformers.sentence_transformer import modules

from benchmarks.models import MINILM, hub_folder
from kobento import LLM
from kobento.converters import sources
from tests.pooling.folders import WIDTH, embedder, transformer


def test_check_tells_what_int8_does_to_real_vectors(kobento):
    status, printed = kobento("check", MINILM, "--weights", "int8", "--json")
    report = json.loads(printed)
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert (status, {finding["status"] for finding in findings.values()}) == (0, {"ok"})
    assert (report["kind"], report["dimensions"], report["pooling"], report["context"]) == (
        "embedding",
        384,
        "mean",
        256,
    )
    assert "at least 0.99" in findings["outputs"]["message"]
    assert report["weights_mb"] < 25
    assert "take 86.1 MB" in findings["quantising"]["message"]


@pytest.mark.parametrize(("labels", "words"), [(0, "no modules.json"), (1, "reranking"), (3, "get the same label")])
def test_check_knows_each_kind(kobento, tmp_path, labels, words):
    (tmp_path / "data.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    status, printed = kobento("check", transformer(tmp_path / "m", "bert", labels), "--data", tmp_path / "data.jsonl")
    assert status == 0
    assert all(part in " ".join(printed.split()) for part in (words, "On 2 texts"))


def test_an_import_keeps_every_module(imported, tmp_path):
    folder = embedder(tmp_path, after=[modules.Dense(WIDTH, 8), modules.Normalize()])
    imported(folder)
    assert sources.kind_of("bento:m") == "embedding"
    assert LLM("bento:m").embed("a") == LLM(folder).embed("a")


def test_the_kind_of_a_model_on_the_hub_is_found_without_its_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert sources.kind_of("cross-encoder/ms-marco-MiniLM-L6-v2") == "reranking"
    assert not list(tmp_path.rglob("*.*"))


def test_the_kind_of_a_cached_model_is_found_although_the_hub_hangs():
    hub_folder(MINILM)
    script = f"from kobento.converters import sources; print(sources.kind_of({MINILM!r}))"
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it accepts, and never answers
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=60)
    assert found == "embedding\n"


def test_a_batch_takes_each_kind_of_request(kobento, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/rerank": {"query": "a", "documents": ["b", "c"], "top_n": 1},
        "/classify": {"input": "a"},
        "/v1/completions": {"prompt": "a"},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    def responses(folder):
        assert not kobento("batch", folder, "--input", tmp_path / "in.jsonl", "--output", folder / "out.jsonl")[0]
        return [json.loads(line)["response"] for line in (folder / "out.jsonl").read_text().splitlines()]

    embedded, scored = responses(folder := embedder(tmp_path)), responses(transformer(tmp_path / "r", "bert", 1))
    assert [[each["status_code"] for each in run] for run in (embedded, scored)] == [
        [200, 400, 400, 400],
        [400, 200, 200, 400],
    ]
    assert [item.embedding for item in CreateEmbeddingResponse(**embedded[0]["body"]).data] == LLM(folder).embed(
        ["a", "b"]
    )
    assert (len(scored[1]["body"]["results"]), scored[2]["body"]["data"][0]["num_classes"]) == (1, 1)
