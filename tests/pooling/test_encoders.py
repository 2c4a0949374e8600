"""The encoders past BERT, against sentence-transformers and transformers, and their passes over long texts."""

import itertools
import random
import string
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from kobento import LLM, ModelError
from kobento.engine.jobs import Ended
from kobento.engine.requests import PoolingRequest
from kobento.runners.base import RunnerOptions
from kobento.runners.loading.plan import plan_load
from kobento.runners.models import families
from kobento.runners.selection import parity
from tests import support
from tests.pooling.folders import TEXTS, embedder, transformer
from tests.pooling.test_models import assert_close, runner_of, scores

CONTEXT = 1400
BOTH_WAYS = {"use_bidirectional_attention": True, "sliding_window": 20}
FAMILIES = {"modernbert": {}, "nomic_bert": {}, "mpnet": {}, "distilbert": {}, "gemma3": BOTH_WAYS}


def words(count, seed=0):
    """Returns a text of about so many tokens for the encoders' tokenizer, and twice as many for the decoders'."""
    return " ".join(random.Random(seed).choices(string.ascii_letters, k=count))


def lengthened(folder):
    support.edit_json(folder / "tokenizer_config.json", model_max_length=CONTEXT - 2)
    return folder


def long_embedder(folder, family, pooling="mean"):
    config = FAMILIES.get(family, {}) | {"max_position_embeddings": CONTEXT}
    return lengthened(embedder(folder, family, pooling, after=[], config=config))


# Around the windows, past MPNet's last bucket, and on both sides of the length from which a pass is spread.
LENGTHS = [1, 8, 9, 10, 11, 20, 140, 510, 511, 690]


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_are_those_of_sentence_transformers(tmp_path, family):
    folder = long_embedder(tmp_path, family, ("cls", "mean", "max", "lasttoken"))
    texts = [TEXTS[0], *TEXTS[2:], *map(words, LENGTHS), words(600) + " [PAD] " + words(60)]
    with LLM(folder) as llm:
        assert runner_of(llm) == "fused"
        assert_close(llm.embed(texts), SentenceTransformer(str(folder)).encode(texts, batch_size=1))


HEADS = {
    **{family: (family, settings) for family, settings in FAMILIES.items()},
    "modernbert's mean": ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    "modernbert's biases": (
        "modernbert",
        {"classifier_bias": True, "norm_bias": True, "mlp_bias": True, "attention_bias": True},
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_scores_are_those_of_a_cross_encoder(tmp_path, head):
    family, settings = HEADS[head]
    folder = lengthened(transformer(tmp_path, family, labels=1, max_position_embeddings=CONTEXT, **settings))
    documents = [TEXTS[0], words(600), *TEXTS[2:], words(530, seed=1)]
    with LLM(folder) as llm:
        assert runner_of(llm) == "fused"
        expected = CrossEncoder(str(folder)).predict([("what is it", text) for text in documents], batch_size=1)
        assert_close(scores(llm, "what is it", documents), expected)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_the_check_finds_a_wrong_window_that_lies_past_its_text(tmp_path, monkeypatch, weights):
    def with_wider_windows(reader, usual=families.FAMILIES["modernbert"]):
        config = usual(reader)
        last = config.layers[-1]
        return replace(config, layers=(*config.layers[:-1], replace(last, mixer=replace(last.mixer, window=66))))

    monkeypatch.setitem(families.FAMILIES, "modernbert", with_wider_windows)
    selected = support.load(transformer(tmp_path, "modernbert", local_attention=128), weights).selected
    assert selected.runner.name == "plain"
    assert "past a window" in selected.reason


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_a_cut_window_that_rounding_throws_is_checked_in_float32(tmp_path, monkeypatch, weights):
    """The fault is put into the narrow runner's first comparison, which is that with the window cut short."""
    calls = itertools.count()
    usual = parity.runner_logits
    monkeypatch.setattr(parity, "runner_logits", lambda *given: usual(*given) + (next(calls) == 0) * 10)
    selected = support.load(transformer(tmp_path, "modernbert"), weights).selected
    assert (selected.runner.name, selected.precision, next(calls)) == ("fused", weights, 3)


def submit(model, *texts):
    job = model.processor.prepare(PoolingRequest("embedding", list(texts)))
    model.core.add(job)
    return job


def bits(events):
    assert events.pop() == Ended()
    return [delta.vector.tobytes() for delta in sorted(events, key=lambda delta: delta.choice)]


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        pytest.param("modernbert", "int8", marks=pytest.mark.every_cpu),
        pytest.param("mpnet", "float32", marks=pytest.mark.every_cpu),
        ("nomic_bert", "int4"),
        ("gemma3", "bfloat16"),
    ],
)
def test_a_text_has_the_same_bits_in_any_batch_and_however_its_pass_is_cut(tmp_path, monkeypatch, family, weights):
    folder = long_embedder(tmp_path, family)
    texts = [words(length, seed=length) for length in (690, 3, 40, 520, 200, 600, 17)]
    with monkeypatch.context() as patch:
        patch.setattr("kobento.runners.cpu.runner.LONGEST_WHOLE", CONTEXT)
        uncut = support.load(folder, weights)
    assert not uncut.selected.runner.limits.spreads(CONTEXT - 2)
    alone = []
    for text in texts:
        job = submit(uncut, text)
        alone += bits(support.drain(uncut)[job])

    model = support.load(folder, weights)
    assert model.selected.runner.name == "fused"
    jobs = [submit(model, *texts[:4])]
    for text in texts[4:]:
        model.core.step()
        jobs.append(submit(model, text))
    model.core.step()
    model.core.scheduler.preempt(model.core.scheduler.running[0])
    events = support.drain(model)
    assert [vector for job in jobs for vector in bits(events[job])] == alone
    assert model.core.scheduler.pool.available == model.core.scheduler.pool.count


def test_a_query_goes_between_the_steps_of_a_long_text(tmp_path):
    model = support.load(long_embedder(tmp_path, "modernbert"))
    long_job = submit(model, words(1390))
    for _ in range(5):
        model.core.step()
        query = submit(model, "a b c")
        model.core.step()
        assert not query.unfinished
    assert long_job.unfinished


def test_a_bad_text_in_the_same_step_leaves_a_long_one_its_bits(tmp_path):
    model = support.load(long_embedder(tmp_path, "nomic_bert"))
    job = submit(model, words(600))
    expected = bits(support.drain(model)[job])
    job = submit(model, words(600))
    model.core.step()
    bad = submit(model, words(700))
    bad.unfinished[0].sequence.types[0] = 7
    events = support.drain(model)
    assert events[bad][-1].error
    assert bits(events[job]) == expected


def test_a_runners_buffers_dont_grow_with_its_context(tmp_path):
    folder = transformer(tmp_path, "modernbert", max_position_embeddings=8192)
    support.edit_json(folder / "tokenizer_config.json", model_max_length=8192)
    model = support.load(folder)
    assert (model.processor.context, model.selected.runner.limits.rows < 1024) == (8192, True)


NOMIC_AS_PUBLISHED = {
    "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    "activation_function": "swiglu",
    "n_positions": 1000,
    "n_head": 6,
    "prenorm": False,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_scaling_factor": None,
}


def test_nomics_folder_is_served_to_its_longer_limit_without_running_its_code(tmp_path):
    folder = embedder(tmp_path, "nomic_bert")
    support.edit_json(folder / "sentence_bert_config.json", max_seq_length=1000)
    support.edit_json(folder / "config.json", **NOMIC_AS_PUBLISHED)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    texts = [TEXTS[0], words(900)]
    with LLM(folder) as llm:
        assert runner_of(llm) == "fused"
        assert_close(llm.embed(texts), SentenceTransformer(str(folder)).encode(texts))
    assert not (tmp_path / "ran").exists()
    support.edit_json(folder / "config.json", rotary_emb_base=10000)
    with pytest.raises(ModelError, match="own code follows its setting rotary_emb_base=10000"):
        LLM(folder)


def test_nomic_under_the_names_that_transformers_holds_it_by(tmp_path):
    folder = embedder(tmp_path, "nomic_bert")
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    assert "layers.0.self_attn.q_proj.weight" in plan_load(folder, RunnerOptions()).description.weights.tensors
    with LLM(folder) as llm:
        assert_close(llm.embed(TEXTS[:3]), SentenceTransformer(str(folder)).encode(TEXTS[:3]))


def test_modernberts_settings_as_they_are_published(tmp_path):
    folder = embedder(tmp_path, "modernbert", config={"num_hidden_layers": 3})
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 30.0}
    support.edit_json(folder / "config.json", layer_types=None, rope_parameters=None, **older)
    with LLM(folder) as llm:
        assert runner_of(llm) == "fused"
        assert_close(llm.embed([words(70)]), SentenceTransformer(str(folder)).encode([words(70)]))


@pytest.mark.slow
def test_a_real_modernbert_stays_fused_and_close_in_int8():
    name = "answerdotai/ModernBERT-base"
    texts = [TEXTS[0], "The rice was cold, and so was the waiter. " * 70]
    expected = SentenceTransformer(name).encode(texts, normalize_embeddings=True)
    with LLM(name, weights="int8") as llm:
        assert runner_of(llm) == "fused"
        vectors = np.array(llm.embed(texts))
    assert ((vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min() > 0.99


@pytest.mark.slow
def test_a_real_distilbert_classifies_as_transformers_does():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["What a lovely lunch.", "The rice was cold, and so was the waiter.", "It is a box."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.softmax(1)
    with LLM(name) as llm:
        assert runner_of(llm) == "fused"
        assert_close([answer.probs for answer in llm.classify(texts)], np.array(expected))
