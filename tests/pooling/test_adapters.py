"""An adapter for embeddings or scores is merged, and gives what it gave in training."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer

from kobento import LLM
from kobento.converters import sources
from tests import support
from tests.pooling.folders import TEXTS, embedder, transformer
from tests.pooling.test_models import assert_close, runner_of

SOME = [TEXTS[0], TEXTS[2]]


def trained(model):
    """Moves every weight that training would, and returns the model."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
    return model.eval()


def lora(task):
    return LoraConfig(task_type=task, r=2, target_modules="all-linear")


def classifier_adapter(folder, base, labels):
    """Saves an adapter with a new head, and returns its probabilities for SOME."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, ignore_mismatched_sizes=True
    )
    model = trained(get_peft_model(model, lora("SEQ_CLS")))
    model.save_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(base)
    logits = torch.cat([model(**words(text, return_tensors="pt")).logits for text in SOME]).detach()
    return (logits.softmax(1) if labels > 1 else logits.sigmoid()).numpy()


@pytest.mark.parametrize(
    ("family", "base_labels", "labels"), [("distilbert", 0, 3), ("modernbert", 2, 3), ("bert", 0, 1), ("qwen3", 0, 2)]
)
def test_a_classifiers_adapter_brings_its_own_head(tmp_path, imported, family, base_labels, labels):
    base = transformer(tmp_path / "base", family, labels=base_labels)
    expected = classifier_adapter(tmp_path / "adapter", base, labels)
    assert sources.kind_of(str(tmp_path / "adapter")) == ("reranking" if labels == 1 else "classification")
    with LLM(tmp_path / "adapter") as llm:
        assert runner_of(llm) == "fused"
        assert_close([answer.probs for answer in llm.classify(SOME)], expected)


def test_its_labels_are_named_by_a_config_beside_it_and_an_embedding_bases_modules_are_left(tmp_path, imported):
    expected = classifier_adapter(tmp_path / "adapter", embedder(tmp_path), labels=3)
    (tmp_path / "adapter/config.json").write_text("{}")
    support.edit_json(tmp_path / "adapter/config.json", id2label=dict(enumerate("cab")))
    with LLM(tmp_path / "adapter") as llm:
        answers = llm.classify(SOME)
    assert answers[0].labels == list("cab")
    assert_close([answer.probs for answer in answers], expected)


def test_a_head_that_neither_the_adapter_nor_its_base_has_is_refused(tmp_path, refused):
    classifier_adapter(tmp_path / "adapter", transformer(tmp_path / "base", "modernbert"), labels=2)
    assert "missing the weights head.dense.weight" in refused(tmp_path / "adapter")


@pytest.mark.parametrize("family", ["nomic_bert", "qwen3"])
def test_an_adapter_that_sentence_transformers_saved(tmp_path, imported, family):
    base = embedder(tmp_path, family, "lasttoken")
    model = SentenceTransformer(str(base), prompts={"query": "find: "})
    model.add_adapter(lora("FEATURE_EXTRACTION"))
    trained(model).save(str(tmp_path / "adapter"), create_model_card=False)
    assert sources.kind_of(str(tmp_path / "adapter")) == "embedding"
    with LLM(tmp_path / "adapter") as llm:
        assert_close(llm.embed(SOME, prompt_name="query"), model.encode_query(SOME, batch_size=1))


def test_an_adapter_that_peft_saved_is_pooled_as_its_base_is(tmp_path, imported):
    model = SentenceTransformer(str(embedder(tmp_path, "mpnet", "cls")))
    trained(get_peft_model(model[0].auto_model, lora(None))).save_pretrained(tmp_path / "adapter")
    assert sources.kind_of(str(tmp_path / "adapter")) == "embedding"
    with LLM(tmp_path / "adapter") as llm:
        assert_close(llm.embed(SOME), model.encode(SOME))


@pytest.mark.parametrize(("task", "words"), [("FEATURE_EXTRACTION", "are pooled"), ("TOKEN_CLS", "for TOKEN_CLS")])
def test_an_adapter_that_cant_be_served_is_refused_with_the_cause(tmp_path, refused, task, words):
    base = transformers.AutoModel.from_pretrained(transformer(tmp_path / "base", "qwen3"))
    get_peft_model(base, lora(None)).save_pretrained(tmp_path / "adapter")
    support.edit_json(tmp_path / "adapter/adapter_config.json", task_type=task)
    assert words in refused(tmp_path / "adapter")
