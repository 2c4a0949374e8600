"""A tokenizer that is rebuilt from a GGUF file gives the ids of the original."""

import json

import pytest
import sentencepiece
from gguf import TokenType

from benchmarks.models import hub_folder
from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf.model import GGUFModel
from kobento.runners.gguf.tokenizer import StoredTokenizer
from kobento.runners.hf.tokenizer import load_tokenizer
from tests import tiny
from tests.gguf.stored import FILES

TEXTS = [
    "In 2024, 1234567 people paid $3.14159 or ½ of ²⁰.",
    "a  b   c    d" + " " * 40 + "e \n\n\n\tf\r\n   ",
    "  leading, and trailing ",
    "Café, naïve, Ångström, cafe\u0301 and ﬁ. I'M sure they'll say it's 東京 or नमस्ते.",
    "👩‍👩‍👧 🦙🇫🇷 ✅\ufe0f",
    "",
]


def as_converted(original, pre):
    """The metadata that llama.cpp's converter writes for a byte-level tokenizer."""
    added = original.backend_tokenizer.get_added_tokens_decoder()
    kinds = {i: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for i, token in added.items()}
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*original.convert_ids_to_tokens(range(len(original))), "[PAD]"],
        "token_type": [*(kinds.get(i, TokenType.NORMAL) for i in range(len(original))), TokenType.UNUSED],
        "merges": list(map(" ".join, json.loads(original.backend_tokenizer.to_str())["model"]["merges"])),
        "eos_token_id": original.eos_token_id or max(added),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("repo", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
        ("distilbert/distilgpt2", "gpt-2"),
    ],
)
def test_real_byte_level_tokenizers(repo, pre):
    """The original is tokenizer.json as it stands: transformers' class for SmolLM2 drops its rule for digits."""
    folder = hub_folder(repo, "tokenizer*.json")
    original = load_tokenizer(folder, class_name="TokenizersBackend")
    rebuilt = StoredTokenizer(as_converted(original, pre)).build()
    assert len(rebuilt) == len(original)
    for text in (*TEXTS, " a\n".join(original.get_added_vocab()), "".join(original.get_added_vocab())):
        assert (ids := rebuilt.encode(text)) == original.encode(text), text
        assert rebuilt.decode(ids) == text


def test_sentencepiece():
    original = sentencepiece.SentencePieceProcessor(str(FILES / "sentencepiece.model"))
    rebuilt = GGUFModel(FILES / "sentencepiece.gguf").tokenizer()
    for text in (*TEXTS, "The people who take the train should think there."):
        assert (ids := rebuilt.encode(text)) == original.encode(text, add_bos=True), text
        assert rebuilt.decode(ids[1:]) == text
    assert rebuilt.encode("the</s>then") == [1, *original.encode("the"), 2, *original.encode("then")]


def test_the_converters_own_file_has_the_template_and_the_special_tokens():
    rebuilt, original = GGUFModel(FILES / "llama.gguf").tokenizer(), tiny.tokenizer()
    chat = [{"role": "user", "content": " ".join(TEXTS)}]
    assert rebuilt.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert rebuilt.special_tokens_map == original.special_tokens_map


def test_named_templates_and_the_tokens_that_begin_and_end():
    metadata = as_converted(tiny.tokenizer(), "llama-bpe") | {
        "tokenizer.chat_template": "usual",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "with tools",
        "tokenizer.ggml.bos_token_id": tiny.BOS,
        "tokenizer.ggml.eot_token_id": tiny.END,
    }
    stored = StoredTokenizer(metadata)
    assert stored.build().chat_template == {"default": "usual", "tool_use": "with tools"}
    assert (stored.end_ids, stored.build().encode("")) == ([tiny.EOS, tiny.END], [tiny.BOS])
    assert StoredTokenizer(metadata | {"tokenizer.ggml.add_bos_token": False}).build().encode("") == []


def test_an_unknown_pre_tokenizer_is_refused_by_name():
    with pytest.raises(UnsuitableRunner, match="its pre-tokenizer 'viking' is unknown"):
        StoredTokenizer(as_converted(tiny.tokenizer(), "viking"))
