"""The GGUF files of embedding models, against sentence-transformers' vectors for the models that they were made of."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from kobento import LLM, ModelError
from kobento.converters import hub, sources
from tests.gguf.published import rewrite
from tests.gguf.stored import EMBEDDED_TEXTS, FILES
from tests.pooling.test_models import assert_close, runner_of

EXPECTED = np.load(FILES / "vectors.npz")


def vectors_of(file):
    with LLM(file) as llm:
        assert runner_of(llm) == "fused"
        return np.array(llm.embed(EMBEDDED_TEXTS))


@pytest.mark.parametrize("name", ["bert", "nomic-bert", "gemma-embedding"])
def test_a_file_gives_the_vectors_of_its_original(name):
    assert sources.kind_of(str(FILES / f"{name}.gguf")) == "embedding"
    assert_close(vectors_of(FILES / f"{name}.gguf"), EXPECTED[name])


def test_so_does_one_of_the_first_files_which_type_no_marker(tmp_path):
    keys = {"token_type": None, "bos_token_id": None, "cls_token_id": 0, "padding_token_id": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.ggml.normalizer.lowercase": None
    }
    assert_close(vectors_of(rewrite(tmp_path / "m.gguf", "nomic-bert", keys)), EXPECTED["nomic-bert"])


def test_and_an_embedding_gemma_in_ollamas_layout(tmp_path):
    keys = {"general.architecture": "gemma3"}
    for key, field in gguf.GGUFReader(FILES / "gemma-embedding.gguf").fields.items():
        if key.startswith("gemma-embedding."):
            keys |= {key: None, key.replace("gemma-embedding", "gemma3"): field.contents()}
    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    assert_close(vectors_of(rewrite(tmp_path / "m.gguf", "gemma-embedding", keys, names)), EXPECTED["gemma-embedding"])


def test_a_file_may_say_that_it_is_not_normalised(tmp_path):
    vectors = vectors_of(rewrite(tmp_path / "m.gguf", "bert", {"bert.normalize_embeddings": False}))
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    assert lengths.min() > 2
    assert_close(vectors / lengths, EXPECTED["bert"])


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("bert", {"bert.pooling_type": None}, "doesn't say how its tokens are pooled"),
        ("bert", {"bert.pooling_type": 4}, "it is a reranker or a classifier"),
        ("bert", {"bert.attention.causal": True}, "its setting bert.attention.causal = True"),
        ("qwen3", {"qwen3.pooling_type": 3}, "it is an embedding model, and none of bert, "),
    ],
)
def test_what_cant_be_followed_is_refused(tmp_path, name, keys, words):
    with pytest.raises(ModelError, match=words):
        LLM(rewrite(tmp_path / "m.gguf", name, keys))


@pytest.mark.parametrize(("architecture", "kind"), [("nomic-bert", "embedding"), ("llama", "generation")])
def test_the_kind_of_a_file_on_the_hub_comes_from_its_summary(monkeypatch, architecture, kind):
    monkeypatch.setattr(hub, "model_info", lambda *_, **__: SimpleNamespace(gguf={"architecture": architecture}))
    assert sources.kind_of("some/model-GGUF:Q8_0") == kind
