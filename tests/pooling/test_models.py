"""Vectors and scores, against sentence-transformers and transformers' pipeline."""

import json
import string

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from benchmarks.models import MINILM
from kobento import LLM, BadRequestError, ModelError
from kobento.engine.errors import ContextExceeded
from kobento.engine.inputs.framing import Cuts, Prompt, SpecialTokens
from kobento.engine.jobs import Ended
from kobento.engine.requests import PoolingRequest
from kobento.runners.pooling.pipeline import POOLING_MODES, Pipeline
from tests import support, tiny
from tests.pooling.folders import ENCODERS, LIMIT, TEXTS, WIDTH, cross_encoder, embedder, transformer

PROMPTS = {"query": "find this: ", "document": "passage: "}
PAIR_TEMPLATE = tiny.TEMPLATE + "<start>judge\n"
SOME = TEXTS[:1] + TEXTS[2:]  # a decoder's tokenizer gives the empty text no token


def runner_of(llm):
    return llm._engine.model.selected.runner.name


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    assert np.abs(np.array(ours) - theirs).max() < 1e-4


def scores(llm, query, documents, **options):
    return [each.score for each in sorted(llm.rerank(query, documents, **options), key=lambda each: each.index)]


@pytest.mark.parametrize("pooling", ["cls", "mean", "lasttoken", tuple(POOLING_MODES)], ids=str)
@pytest.mark.parametrize(
    ("family", "runner"),
    {"bert": "fused", "xlm-roberta": "fused", "qwen3": "fused", "electra": "plain", "starcoder2": "plain"}.items(),
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, family, runner, pooling):
    folder = embedder(tmp_path, family, pooling)
    texts = SOME if family in ("qwen3", "starcoder2") else TEXTS
    with LLM(folder) as llm:
        assert runner_of(llm) == runner
        assert_close(llm.embed(texts, truncate=True), SentenceTransformer(str(folder)).encode(texts))


@pytest.mark.parametrize("family", ["t5", "deberta-v2", "gemma3", "gpt2", "granite", "opt-350m", "lfm2", "qwen3_moe"])
def test_so_are_those_of_other_families(tmp_path, family):
    folder = embedder(tmp_path, family)
    with LLM(folder) as llm:
        assert runner_of(llm) == ("plain" if family in ENCODERS else "fused")
        assert_close(llm.embed(SOME, truncate=True), SentenceTransformer(str(folder)).encode(SOME, batch_size=1))


def test_a_decoder_that_was_made_to_look_both_ways_goes_to_transformers(tmp_path):
    folder = embedder(tmp_path, "qwen3", config={"is_causal": False})
    with LLM(folder) as llm:
        assert runner_of(llm) == "plain"
        assert_close(llm.embed(SOME, truncate=True), SentenceTransformer(str(folder)).encode(SOME, batch_size=1))


def test_an_empty_text_without_tokens_is_pooled_as_zeros(tmp_path):
    folder = embedder(tmp_path, "qwen3", "lasttoken", [modules.Dense(WIDTH, 8)])
    with LLM(folder) as llm:
        assert_close(llm.embed(["", "a"]), SentenceTransformer(str(folder)).encode(["", "a"]))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_prompt_is_followed(tmp_path, include_prompt):
    activations = [torch.nn.GELU(), torch.nn.ReLU(), torch.nn.SiLU(), torch.nn.Sigmoid(), None]
    after = [modules.Dense(3 * WIDTH, 20, use_residual=True), modules.LayerNorm(20), modules.Dropout(0.5)]
    after += [*(modules.Dense(20, 20, not a, a, use_residual=True) for a in activations), modules.Normalize()]
    settings = {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 12}
    folder = embedder(tmp_path, "bert", ("weightedmean", "cls", "max"), after, None, include_prompt, **settings)
    support.edit_json(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=40)
    theirs = SentenceTransformer(str(folder))
    with LLM(folder) as llm:
        assert_close(llm.embed(TEXTS, truncate=True), theirs.encode(TEXTS))
        assert_close(llm.embed(TEXTS, truncate=True, prompt_name="query"), theirs.encode_query(TEXTS))
        assert_close(llm.embed("a", dimensions=5), theirs.encode(["a"], truncate_dim=5, normalize_embeddings=True))
        for options, words in [({"dimensions": 13}, "model's 12"), ({"prompt_name": "x"}, "query, document")]:
            with pytest.raises(BadRequestError, match=words):
                llm.embed("a", **options)


def test_a_model_that_was_saved_with_a_chat_template_gets_its_texts_through_it(tmp_path):
    folder = embedder(tmp_path, "qwen3", "lasttoken", template=tiny.TEMPLATE, prompts=PROMPTS)
    theirs = SentenceTransformer(str(folder))
    texts = [*TEXTS[:3], TEXTS[-1]]
    with LLM(folder) as llm:
        assert_close(llm.embed(texts, truncate=True), theirs.encode(texts))
        assert_close(llm.embed(texts, truncate=True, prompt_name="query"), theirs.encode_query(texts))


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()], ids=str)
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "electra", "qwen3"])
def test_scores_are_those_of_a_cross_encoder(tmp_path, family, activation):
    folder = transformer(tmp_path / "body", family, labels=1)
    folder = cross_encoder(tmp_path, folder, activation_fn=activation) if activation else folder
    with LLM(folder) as llm:
        for query in ("what is it", "long query " * 30):
            expected = CrossEncoder(str(folder)).predict([(query, text) for text in TEXTS])
            assert_close(scores(llm, query, TEXTS, truncate=True), expected)


def test_a_language_model_that_was_saved_as_a_cross_encoder_scores_by_two_logits(tmp_path):
    source = tiny.save(
        tmp_path / "body", "qwen3", words=tiny.tokenizer(PAIR_TEMPLATE, extra=["yes", "no"]), vocab_size=263
    )
    folder = cross_encoder(tmp_path, source, max_length=LIMIT)
    texts = [*TEXTS[:3], TEXTS[-1]]
    with LLM(folder) as llm:
        assert runner_of(llm) == "fused"
        assert_close(
            scores(llm, "q", texts, truncate=True), CrossEncoder(str(folder)).predict([("q", t) for t in texts])
        )
        assert scores(llm, "q", ["abcdef"], max_tokens_per_doc=3) == scores(llm, "q", ["abc"])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ModelError, match="leaves out a text"):
        LLM(folder)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "electra", "llama"])
def test_probabilities_are_those_of_transformers_pipeline(tmp_path, family, problem):
    folder = transformer(tmp_path, family, labels=3, problem_type=problem)
    support.edit_json(folder / "config.json", id2label=dict(enumerate("cab")), label2id=None)
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, truncation=True)
    with LLM(folder) as llm:
        for inputs in (SOME, [("a premise", "its hypothesis")]):
            for ours, text in zip(llm.classify(inputs, truncate=True), inputs, strict=True):
                (theirs,) = pipeline([text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}])
                assert (ours.label, ours.labels) == (theirs[0]["label"], list("cab"))
                assert_close(sorted(ours.probs, reverse=True), [each["score"] for each in theirs])


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("qwen3", "mean"), ("qwen3_5", "lasttoken")])
def test_a_vector_has_the_same_bits_in_any_batch_and_in_a_cramped_cache(tmp_path, family, pooling, weights):
    folder = embedder(tmp_path, family, pooling, [modules.Dense(WIDTH, 24), modules.Normalize()])
    texts = [*SOME, *("shared start " * 3 + "ab " * count for count in range(0, 70, 3))]

    def vectors(model, *batches):
        jobs = [model.processor.prepare(PoolingRequest("embedding", batch, truncate=True)) for batch in batches]
        for job in jobs:
            model.core.add(job)
        events = support.drain(model)
        assert all(events[job].pop() == Ended() for job in jobs)
        assert model.core.scheduler.pool.available == model.core.scheduler.pool.count
        return [delta.vector.tobytes() for job in jobs for delta in sorted(events[job], key=lambda d: d.choice)]

    model = support.load(folder, weights)
    assert model.selected.runner.name == "fused"
    alone = [vectors(model, [text])[0] for text in texts]
    assert vectors(model, texts[:9], texts[9:11], texts[11:]) == alone
    room = model.selected.runner.kv_bytes_per_token * (LIMIT + 60 + 16 * model.selected.runner.state_blocks)
    assert vectors(support.load(folder, weights, kv_bytes=room), texts[::-1]) == alone[::-1]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = transformer(tmp_path_factory.mktemp("words"), "bert")
    return [transformers.AutoTokenizer.from_pretrained(folder) for _ in range(2)]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=2), st.integers(5, 40), st.sampled_from(["left", "right"]))
def test_a_cut_is_the_tokenizers_own(tokenizers, lengths, limit, side):
    texts = tuple(string.ascii_letters[start:][:length] for start, length in enumerate(lengths))
    tokenizers[1].truncation_side = side
    (ours,) = SpecialTokens(tokenizers[0], Pipeline()).frame([texts], Prompt(), Cuts(limit, from_left=side == "left"))
    theirs = tokenizers[1](*texts, truncation=True, max_length=limit)
    assert ours == (theirs["input_ids"], theirs["token_type_ids"], sum(lengths) + 1 + len(lengths))


def test_a_long_list_is_answered_in_order_and_its_bad_item_is_named(tmp_path):
    with LLM(embedder(tmp_path)) as llm:
        texts = ["a", "b", "c"] * 700
        assert llm.embed(texts) == llm.embed(texts[:3]) * 700
        assert llm.embed([]) == []
        with pytest.raises(BadRequestError, match=r"input\[2100\] has 302 tokens, past this model's limit of 300"):
            llm.embed([*texts, "a " * 300])
        with pytest.raises(TypeError, match="truncate"):
            llm.embed("a", truncated=True)
        for call in (llm.generate, llm.score, llm.classify):
            with pytest.raises(BadRequestError, match="It is an embedding model, for /v1/embeddings"):
                call("a")


def test_a_text_of_too_many_characters_is_named_among_token_ids(tmp_path):
    processor = support.load(embedder(tmp_path)).processor
    with pytest.raises(ContextExceeded, match=r"input\[2\] has 300,000 characters.*--truncate") as refusal:
        processor.prepare(PoolingRequest("embedding", [[0, 5, 2], "a", "b" * 300_000]))
    assert refusal.value.field == "input[2]"


def test_the_settings_may_truncate_unless_the_request_forbids_it(tmp_path):
    folder = embedder(tmp_path)
    texts = ["a " * 400, "b " * 150_000]
    with LLM(folder, truncate=True) as llm:
        assert_close(llm.embed(texts), SentenceTransformer(str(folder)).encode(texts))
        with pytest.raises(BadRequestError, match=r"402 tokens.*model's settings, or serve with --truncate"):
            llm.embed(texts[0], truncate=False)


def test_the_settings_add_and_replace_prompts(tmp_path):
    folder = embedder(tmp_path, include_prompt=False, prompts=PROMPTS, default_prompt_name="query")
    prompts = {"query": "query: ", "title": "title: "}
    theirs = SentenceTransformer(str(folder), prompts=prompts)
    with LLM(folder, prompts=prompts) as llm:
        for name in (None, "query", "document", "title"):
            assert_close(llm.embed(TEXTS[:3], prompt_name=name), theirs.encode(TEXTS[:3], prompt_name=name))
        with pytest.raises(BadRequestError, match=r"prompt_name is for texts, and input\[0\] is token ids"):
            llm.embed([[0, 5, 2]], prompt_name="title")
    with LLM(folder, prompts={"default": "any: "}) as llm:
        assert_close(llm.embed(TEXTS[:3]), theirs.encode(TEXTS[:3], prompt="any: "))


def test_the_log_says_once_that_a_model_has_no_prompts(tmp_path, caplog):
    with LLM(embedder(tmp_path)) as llm:
        assert llm.embed("a", prompt_name="query") == llm.embed("a", prompt_name="document") == llm.embed("a")
    assert caplog.text.count("give `prompts` in its settings") == 1


def test_a_text_that_is_not_finite_fails_only_its_own_request(tmp_path):
    folder = transformer(tmp_path, "bert")
    broken = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    broken.embeddings.position_embeddings.weight[50] = torch.nan
    broken.save_pretrained(folder)
    model = support.load(folder)
    jobs = [model.processor.prepare(PoolingRequest("embedding", [text])) for text in ("a " * 60, "a", "b " * 60, "b")]
    for job in jobs:
        model.core.add(job)
    events = support.drain(model)
    assert [bool(events[job][-1].error) for job in jobs] == [True, False, True, False]


EARLIER_LAYER = {"method": "forward", "method_output_name": ["hidden_states", -2]}


def with_settings(**settings):
    return lambda folder: support.edit_json(folder / "sentence_bert_config.json", **settings)


def with_module(name, path="2_Normalize"):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*listed[:2], {"type": name, "path": path}]))

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_module("sentence_transformers.models.CNN"), "module 2 is sentence_transformers.models.CNN"),
        (with_module("custom.Normalize"), "module 2 is custom.Normalize"),
        (with_module("sentence_transformers.models.Dense", "../body"), "no folder of its own"),
        (lambda f: (f / "1_Pooling/config.json").unlink(), "1_Pooling/config.json is missing"),
        (lambda f: (f / "2_Dense/model.safetensors").unlink(), "weights in 2_Dense are missing"),
        (lambda f: support.edit_json(f / "1_Pooling/config.json", pooling_mode="median"), "pooling mode is median"),
        (lambda f: support.edit_json(f / "2_Dense/config.json", activation_function="torch.nn.Mish"), "torch.nn.Mish"),
        (lambda f: support.edit_json(f / "2_Dense/config.json", module_input_name="token_embeddings"), "other than"),
        (lambda f: support.edit_json(f / "sentence_bert_config.json", query_length=8), "setting query_length"),
        (with_settings(tokenizer_args={"do_lower_case": False}), "setting tokenizer_args.do_lower_case"),
        (with_settings(processing_kwargs={"text": {"add_special_tokens": False}}), "setting add_special_tokens"),
        (with_settings(modality_config={"text": EARLIER_LAYER}), "hidden_states"),
        (lambda f: support.edit_json(f / "2_Dense/config.json", module_output_name="scores"), "module gives scores"),
        (lambda f: (f / "modules.json").write_text("{}"), "modules.json must hold a JSON array"),
        (lambda f: (f / "modules.json").write_text("[]"), "no Transformer module"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, refused, change, words):
    change(folder := embedder(tmp_path, after=[modules.Dense(WIDTH, 8)]))
    assert words in refused(folder)
    with pytest.raises(ModelError, match=words):
        LLM(folder)


def test_so_are_other_heads(tmp_path, refused):
    folder = transformer(tmp_path / "base", "bert", labels=2)
    support.edit_json(folder / "config.json", architectures=["BertForTokenClassification"])
    assert "It is a BertForTokenClassification" in refused(folder)


@pytest.mark.parametrize("name", [MINILM, "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"])
@pytest.mark.slow
def test_real_embedding_models(name):
    with LLM(name) as llm:
        assert runner_of(llm) == "fused"
        texts = [*TEXTS, "word " * 600]
        assert_close(llm.embed(texts, truncate=True), SentenceTransformer(name).encode(texts))
