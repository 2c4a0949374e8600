"""Models as they were published, by old releases and by none, against sentence-transformers."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from kobento import LLM, BadRequestError, ModelError
from kobento.converters import layout, sources
from kobento.runners.files.file_names import names_in
from tests import support, tiny
from tests.hub import mock_hub
from tests.pooling.folders import HALVES, LIMIT, TEXTS, WIDTH, embedder, transformer
from tests.pooling.test_models import PROMPTS, SOME, assert_close, scores

FLAT_PAIR = (
    "{% for m in messages %}{% if m.role == 'query' %}Q: {{ m.content }}\n{% endif %}"
    "{% if m.role == 'document' %}D: {{ m.content }}\n{% endif %}{% endfor %}<start>judge"
)
STRUCTURED_PAIR = FLAT_PAIR.replace("m.content", "m.content[0].text")
# As Qwen3's, it drops any other role.
CHAT = "{% for m in messages if m.role in ('system', 'user', 'assistant') %}<start>{{ m.content }}<end>{% endfor %}"
DOCUMENTS = [*TEXTS[:3], TEXTS[-1]]


def language_model(folder, template, extra=("yes", "no")):
    words = tiny.tokenizer(template, extra=extra)
    words.model_max_length = 2 * LIMIT
    return tiny.save(folder, "qwen3", words=words, vocab_size=263)


def assert_same_vectors(folder, texts=SOME):
    with LLM(folder, truncate=True) as llm:
        assert_close(llm.embed(texts), SentenceTransformer(str(folder)).encode(texts, batch_size=1))


@pytest.mark.parametrize("template", [FLAT_PAIR, STRUCTURED_PAIR], ids=["flat", "structured"])
def test_a_language_model_with_a_template_for_pairs_is_a_reranker(tmp_path, template):
    folder = language_model(tmp_path, template)
    documents = [*DOCUMENTS, "long " * 150]
    expected = CrossEncoder(str(folder)).predict([("q", text) for text in documents])
    assert sources.kind_of(str(folder)) == "reranking"
    with LLM(folder, truncate=True) as llm:
        assert_close(scores(llm, "q", documents), expected)
        assert_close(llm.classify([("q", documents[0])])[0].probs, expected[:1])
        with pytest.raises(BadRequestError, match="Given a single text, the model's chat template leaves out a text"):
            llm.classify("alone")


def test_it_needs_the_tokens_that_it_is_scored_by(tmp_path):
    with pytest.raises(ModelError, match="lacks the tokens `yes` and `no`"):
        LLM(language_model(tmp_path, FLAT_PAIR, extra=()))


def test_a_chat_template_that_also_takes_documents_is_a_language_models(tmp_path):
    assert sources.kind_of(str(language_model(tmp_path, CHAT + FLAT_PAIR))) == "generation"


def score_by_qwens_model_card(folder, instruction, query, document):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([words.encode(text)])).logits
    return logits[0, -1, words.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()


def test_qwen3_rerankers_first_form_gets_its_prompt(tmp_path, imported, kobento):
    folder = language_model(tmp_path / "Qwen3-Reranker-0.6B", CHAT)
    support.edit_json(folder / "tokenizer_config.json", chat_template=CHAT)
    (folder / "chat_template.jinja").unlink()
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    expected = [score_by_qwens_model_card(folder, usual, "q", text) for text in TEXTS[:2]]
    with LLM(folder, prompts={"code": "Find code"}) as llm:
        assert_close(scores(llm, "q", TEXTS[:2]), expected)
        assert_close(
            scores(llm, "q", "d", prompt_name="code"), [score_by_qwens_model_card(folder, "Find code", "q", "d")]
        )
    assert kobento("check", folder)[0] == 0
    stored, _ = imported(folder)
    assert sources.kind_of("bento:m") == "reranking"
    assert_close(CrossEncoder(str(stored)).predict([("q", text) for text in TEXTS[:2]]), expected)


def test_a_copy_of_it_with_a_score_head_gets_no_prompt(tmp_path):
    folder = transformer(tmp_path / "Qwen3-Reranker-0.6B-seq-cls", "qwen3", labels=1)
    with LLM(folder) as llm:
        assert_close(scores(llm, "q", "d"), CrossEncoder(str(folder)).predict([("q", "d")]))


@pytest.mark.parametrize(
    ("place", "card", "kind"),
    [
        ("qwen3-reranker-4b", "", "reranking"),
        ("models--Qwen--Qwen3-Reranker-0.6B/snapshots/0123", "", "reranking"),
        ("model", "---\nlicense: apache-2.0\n---\n# Qwen3-Reranker-0.6B\n", "reranking"),
        ("model", "# Qwen3-0.6B\nSee also Qwen3-Reranker.", "generation"),
        ("qwen3-reranker-trials/writer", "", "generation"),
    ],
)
def test_it_is_known_by_its_name(tmp_path, place, card, kind):
    folder = language_model(tmp_path / place, CHAT)
    (folder / "README.md").write_text(card)
    assert sources.kind_of(str(folder)) == kind


@pytest.mark.parametrize(
    ("repo", "template", "kind"),
    [("any/Qwen3-Reranker-0.6B", CHAT, "reranking"), ("any/a", FLAT_PAIR, "reranking"), ("any/a", CHAT, "generation")],
    ids=["by name", "by template", "neither"],
)
def test_a_reranker_is_known_on_the_hub_too(tmp_path, repo, template, kind):
    script = f"from kobento.converters import sources; print(sources.kind_of({repo!r}))"
    with mock_hub(language_model(tmp_path / "repo", template)) as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{kind}\n"


@pytest.mark.parametrize("template", [FLAT_PAIR, tiny.TEMPLATE], ids=["for pairs", "for any role"])
def test_a_bare_score_head_reranks_through_its_template_and_classifies_without(tmp_path, template):
    folder = transformer(tmp_path, "qwen3", labels=1, template=template)
    (theirs,) = transformers.pipeline("text-classification", str(folder))("a text")
    with LLM(folder, truncate=True) as llm:
        assert_close(scores(llm, "q", DOCUMENTS), CrossEncoder(str(folder)).predict([("q", t) for t in DOCUMENTS]))
        assert_close(llm.classify("a text")[0].probs, [theirs["score"]])


def test_a_cross_encoder_that_pools_has_one_label(tmp_path):
    body = modules.Transformer(str(transformer(tmp_path / "body", "bert")))
    head = tiny.scramble(modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores"))
    theirs = CrossEncoder(modules=[body, modules.Pooling(WIDTH, "cls"), head])
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    with LLM(tmp_path / "model") as llm:
        assert_close(scores(llm, "q", "d"), theirs.predict([("q", "d")]))
        assert_close(llm.classify([("q", "d")])[0].probs, theirs.predict([("q", "d")]))


def test_a_transformer_in_a_subfolder_is_followed_as_an_early_release_saved_it(tmp_path, imported):
    folder = embedder(tmp_path, after=[modules.Dense(WIDTH, 8)])
    inner = folder / "0_Transformer"
    inner.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(inner / name)
    (folder / "sentence_bert_config.json").unlink()
    (folder / "config_sentence_transformers.json").unlink()
    (folder / "config.json").write_text('{"__version__": "0.4.1"}')
    (inner / "sentence_roberta_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    (inner / "sentence_albert_config.json").write_text('{"max_seq_length": 9}')
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling | {"pooling_mode_cls_token": False}))
    listed = [
        {"idx": index, "name": str(index), "path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(["Transformer", "Pooling", "Dense", "Normalize"])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))

    assert sources.kind_of(str(folder)) == "embedding"
    assert_same_vectors(folder)
    imported(folder)
    assert LLM("bento:m").embed("a") == LLM(folder).embed("a")
    names = sorted(names_in(folder))
    assert layout.needed_files([*names, "onnx/model.onnx", "README.md"], with_code=False) == names


def test_a_model_that_starts_with_another_module_is_refused_by_its_name(tmp_path, refused):
    words = transformers.AutoTokenizer.from_pretrained(transformer(tmp_path / "body", "bert"))
    static = modules.StaticEmbedding(words, embedding_dim=8)
    SentenceTransformer(modules=[static]).save(str(tmp_path / "model"), create_model_card=False)
    message = refused(tmp_path / "model")
    assert "its module 0 is" in message
    assert "StaticEmbedding" in message


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 20}}),
        ("sentence_bert_config.json", {"model_args": {"trust_remote_code": True}, "config_args": {}}),
        ("sentence_bert_config.json", {"max_seq_length": 9, "processing_kwargs": {"text": {"max_length": 20}}}),
        ("config_sentence_transformers.json", {"prompts": {}, "default_prompt_name": "query"}),
        ("tokenizer_config.json", {"truncation_side": "left", "model_max_length": 12}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
    ],
    ids=str,
)
def test_rarer_settings_are_followed(tmp_path, file, settings):
    folder = embedder(tmp_path)
    support.edit_json(folder / file, **settings)
    assert_same_vectors(folder)


def test_a_request_may_choose_the_side_that_is_cut(tmp_path):
    with LLM(embedder(tmp_path)) as llm:
        for side, kept in [("left", "c d"), ("right", "a b")]:
            inputs = ["a b c d"], [[0, 4, 5, 6, 7, 2]]
            cut = [llm.embed(given, truncate_prompt_tokens=4, truncation_side=side) for given in inputs]
            assert cut == [llm.embed(kept)] * 2


@pytest.mark.parametrize(
    ("options", "side"),
    [({}, "right"), ({}, "left"), ({"restore_suffix": False}, "right"), ({"max_length": 70}, "right")],
)
def test_a_template_gets_its_task_and_is_cut_as_it_asks(tmp_path, options, side):
    template = (
        "{{ task }}: {% for m in messages | reverse %}<start>{{ m.content }}<end>{% endfor %}"  # the prompt is last
    )
    folder = embedder(tmp_path, "qwen3", "lasttoken", template=template, prompts=PROMPTS)
    support.edit_json(folder / "sentence_bert_config.json", processing_kwargs={"chat_template": options})
    support.edit_json(folder / "tokenizer_config.json", truncation_side=side)
    theirs = SentenceTransformer(str(folder))
    with LLM(folder, truncate=True) as llm:
        assert_close(llm.embed(DOCUMENTS), theirs.encode(DOCUMENTS))
        assert_close(llm.embed(DOCUMENTS, prompt_name="query"), theirs.encode_query(DOCUMENTS))
        assert_close(llm.embed(DOCUMENTS, prompt_name="document"), theirs.encode_document(DOCUMENTS))


@pytest.mark.parametrize("family", HALVES)
def test_an_encoder_that_was_saved_without_its_decoder_embeds(tmp_path, family):
    assert_same_vectors(embedder(tmp_path, family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {"architectures": ["T5EncoderModel"]}),
        ("roformer", {"architectures": ["RoFormerForMaskedLM"]}),
        ("qwen3", {"is_causal": False}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
)
def test_a_bare_model_that_looks_both_ways_embeds(tmp_path, family, settings):
    folder = transformer(tmp_path, family, template=tiny.TEMPLATE)
    support.edit_json(folder / "config.json", **settings)
    assert_same_vectors(folder)
