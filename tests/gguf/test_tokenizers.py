"""A tokenizer that is rebuilt from a GGUF file gives the ids of the original."""

import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Tokenizer, decoders, models

from benchmarks.models import hub_folder
from kobento import LLM
from kobento.check.quantising import BUILT_IN_TEXT
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.requests import Request
from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf.file import read_file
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
EDGES = ["", " ", "  ", "\n", "the", " the", "1 "]  # what may stand on either side of a special token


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
    """The original is tokenizer.json, read by the library that wrote it. A folder and a GGUF file both follow it."""
    folder = hub_folder(repo, "tokenizer*.json", "*.jinja")
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = load_tokenizer(folder)
    template = {"tokenizer.chat_template": loaded.chat_template or tiny.TEMPLATE}
    rebuilt = StoredTokenizer(as_converted(loaded, pre) | template).build()
    assert len(rebuilt) == len(loaded)
    added = list(loaded.get_added_vocab())
    boundaries = [f"{before}{token}{after}" for token in added[:2] for before in EDGES for after in EDGES]
    for text in (*TEXTS, *boundaries, " a\n".join(added), "".join(added)):
        assert (ids := original.encode(text).ids) == rebuilt.encode(text) == loaded.encode(text), text
        assert rebuilt.decode(ids) == text
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, TEXTS[:5], strict=False)]
    if loaded.chat_template:
        text = loaded.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        for tokenizer in (loaded, rebuilt):
            assert ChatPrompter(tokenizer).encode(Request(chat)) == original.encode(text).ids


def test_sentencepiece():
    original = sentencepiece.SentencePieceProcessor(str(FILES / "sentencepiece.model"))
    rebuilt = GGUFModel(FILES / "sentencepiece.gguf").tokenizer()
    for text in (*TEXTS, "The people who take the train should think there."):
        assert (ids := rebuilt.encode(text)) == original.encode(text, add_bos=True), text
        assert rebuilt.decode(ids[1:]) == text
    assert rebuilt.encode("the</s>then") == [1, *original.encode("the"), 2, *original.encode("then")]


def sentencepiece_metadata():
    return read_file(FILES / "sentencepiece.gguf")[0]


def test_a_folder_follows_its_file_where_llamas_class_would_leave_spaces_out(tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(FILES / "sentencepiece.model"))
    StoredTokenizer(sentencepiece_metadata()).build().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    loaded = load_tokenizer(tmp_path)
    for before in EDGES:
        for after in EDGES:
            assert loaded.encode(f"{before}</s>{after}") == [1, *original.encode(before), 2, *original.encode(after)]


@pytest.mark.parametrize("says_so", [True, False])
def test_mistrals_vocabulary_has_a_space_only_at_the_start(says_so):
    original = sentencepiece.SentencePieceProcessor(str(FILES / "sentencepiece.model"))
    metadata = sentencepiece_metadata()
    metadata["tokenizer.ggml.tokens"].append("[INST]" if not says_so else "[TURN]")
    metadata["tokenizer.ggml.token_type"].append(TokenType.CONTROL)
    metadata["tokenizer.ggml.scores"].append(0.0)
    if says_so:
        metadata["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    rebuilt, tag = StoredTokenizer(metadata).build(), metadata["tokenizer.ggml.tokens"][-1]
    words = original.encode("the train")
    assert rebuilt.encode(f"the train{tag} the train</s>{tag}") == [1, *words, 400, *words, 2, 400]
    assert rebuilt.encode(f"{tag}e") == [1, 400, original.piece_to_id("e")]


@pytest.mark.parametrize("symbols_type", [TokenType.USER_DEFINED, TokenType.NORMAL])
def test_gemmas_symbols_are_taken_whole_however_the_file_types_them(symbols_type):
    """The oldest files and Ollama's also don't say that Gemma puts no space before a text."""
    symbols = ["<start_of_turn>", "<end_of_turn>", "<table>", "</s>", "\n", "\n\n", "▁▁", "▁▁▁"]
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(BUILT_IN_TEXT.read_text().splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        eos_piece="<eos>",
        user_defined_symbols=symbols,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [symbols_type] * len(symbols)
    types += [TokenType.BYTE if original.is_byte(index) else TokenType.NORMAL for index in range(len(types), 500)]
    keys = {
        "model": "llama",
        "tokens": [original.id_to_piece(index) for index in range(500)],
        "scores": [original.get_score(index) for index in range(500)],
        "token_type": types,
    }
    stored = StoredTokenizer({"general.architecture": "gemma3"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    rebuilt = stored.build()
    boundaries = [f"{before}{symbol}{after}" for symbol in symbols[:5] for before in EDGES for after in EDGES]
    for text in (*TEXTS, *boundaries):
        assert (ids := rebuilt.encode(text)) == original.encode(text, add_bos=True), text
        assert rebuilt.decode(ids[1:]) == text
    assert rebuilt.convert_ids_to_tokens(stored.end_ids) == ["<eos>", "<end_of_turn>"]


def with_tokens(metadata, tokens, kind=TokenType.NORMAL):
    """Puts the tokens in the place of the padding."""
    return metadata | {
        "tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"][:-1] + tokens,
        "tokenizer.ggml.token_type": metadata["tokenizer.ggml.token_type"][:-1] + [kind] * len(tokens),
    }


def test_plain_text_stays_plain_where_llama_cpp_takes_it_for_a_marker():
    """Qwen has learned `</s>` as a tag of HTML. A converter that knows no BOS or padding may name any token."""
    plain = tiny.tokenizer()
    comma = plain.convert_tokens_to_ids(",")
    named = {"tokenizer.ggml.bos_token_id": comma, "tokenizer.ggml.padding_token_id": comma}
    stored = StoredTokenizer(with_tokens(as_converted(plain, "qwen2"), ["</s>"]) | named)
    rebuilt, text = stored.build(), "<s>a, b</s>"
    assert stored.end_ids == [tiny.EOS]
    assert rebuilt.encode(text) == plain.encode(text)
    assert rebuilt.decode(plain.encode(text), skip_special_tokens=True) == text


def test_the_markers_that_open_a_turn_or_a_gap_are_whole_however_the_file_types_them():
    markers = ["<|im_start|>", "<|start_header_id|>", "<|fim_prefix|>", "<fim_suffix>"]
    stored = StoredTokenizer(with_tokens(as_converted(tiny.tokenizer(), "qwen2"), markers))
    assert stored.build().encode("".join(markers)) == [261, 262, 263, 264]
    assert stored.end_ids == [tiny.EOS]


def test_llama_3s_vocabulary_is_known_in_a_file_that_doesnt_name_its_rules():
    filler = [f"filler{number}" for number in range(128009 - tiny.VOCAB)]
    metadata = with_tokens(as_converted(tiny.tokenizer(), "default"), [*filler, "<|eot_id|>"])
    rebuilt = StoredTokenizer(metadata | {"tokenizer.ggml.bos_token_id": tiny.BOS}).build()
    words = rebuilt.backend_tokenizer.pre_tokenizer.pre_tokenize_str("12345")
    assert ([word for word, _ in words], rebuilt.encode("")) == (["123", "45"], [tiny.BOS])


def test_the_files_own_normalisers_count():
    plain = tiny.tokenizer()
    asked = {"tokenizer.ggml.normalizer.nfc": True, "tokenizer.ggml.normalizer.lowercase": True}
    assert StoredTokenizer(as_converted(plain, "gpt-2") | asked).build().encode("CAFE\u0301") == plain.encode("café")


@pytest.mark.parametrize("family", ["Qwen2", "Llama", "Gemma", "GPT2", "Bert", "XLMRoberta"])
def test_a_folder_with_no_vocabulary_is_refused(family, tmp_path):
    added = {"5": {"content": "<tool_call>", "special": False}}
    settings = {"tokenizer_class": f"{family}Tokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=r"turns 'the cat sat on the hill' into .* Put the model's tokenizer.json"):
        load_tokenizer(tmp_path)


def test_a_vocabulary_without_its_merges_is_refused(tmp_path):
    folder = hub_folder("distilbert/distilgpt2", "tokenizer*.json")
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(ModelError, match="merges"):
        load_tokenizer(tmp_path)
    metadata = as_converted(load_tokenizer(folder), "gpt-2")
    del metadata["tokenizer.ggml.merges"]
    with pytest.raises(UnsuitableRunner, match="its tokenizer has no merges"):
        StoredTokenizer(metadata)


def test_a_tokenizer_that_mangles_its_text_is_refused(tmp_path):
    broken = tiny.tokenizer()
    broken.backend_tokenizer.decoder = decoders.Fuse()
    broken.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="into 'theĠcatĠsat"):
        load_tokenizer(tmp_path)


def test_a_vocabulary_of_another_script_need_not_spell_english(tmp_path):
    greek = Tokenizer(models.BPE({letter: index for index, letter in enumerate(" λόγος")}, []))
    greek.decoder = decoders.Fuse()
    greek.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path, class_name="TokenizersBackend").encode("λόγος") == [1, 2, 3, 4, 5]


def test_a_qwen_folder_without_tokenizer_json_is_not_served(tmp_path):
    """transformers' class for Qwen3.5 doesn't read vocab.json, and keeps only the added tokens."""
    tiny.model("qwen3_5").save_pretrained(tmp_path)
    tiny.tokenizer().backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen3_5Tokenizer"}')
    with pytest.raises(ModelError, match="turns 'the cat sat on the hill' into ''"), LLM(str(tmp_path)) as llm:
        llm.generate("Hello", max_tokens=1)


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
