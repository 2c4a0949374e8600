"""Filling in the middle. tests/server/agents has a real model do it."""

import pytest

from kobento.engine.errors import ContextExceeded, InvalidRequest
from kobento.engine.requests import Infill, Request
from tests import tiny
from tests.engine.test_tool_calls import scripted
from tests.support import load

# As in Qwen's vocabulary, these are added tokens that aren't special.
TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    words = tiny.tokenizer(adds_bos=True)
    words.add_tokens(TOKENS)
    return load(tiny.save(tmp_path_factory.mktemp("coder"), words=words, vocab_size=len(words)))


def prompt_ids(model, prefix, infill):
    (choice,) = model.inputs.prepare(Request(prompts=[prefix], infill=infill)).unfinished
    return choice.sequence.tokens


@pytest.mark.parametrize(
    ("files", "before"),
    [([], ""), ([("a.py", "x = 1\n")], "<|repo_name|>project\n<|file_sep|>a.py\nx = 1\n<|file_sep|>untitled\n")],
)
def test_the_prompt_is_in_the_format_that_qwen_documents(files, before, coder):
    wanted = coder.inputs.tokenizer.encode(before + "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>")
    assert prompt_ids(coder, "def f(", Infill("):", files)) == wanted


def test_a_control_tokens_name_in_the_code_stays_text(coder):
    code = "<|fim_middle|><end><|file_sep|>"
    ids = prompt_ids(coder, code, Infill(code, [(code, code)]))
    tokens = coder.inputs.tokenizer.convert_tokens_to_ids(["<|fim_middle|>", "<end>", "<|file_sep|>"])
    assert [ids.count(token) for token in tokens] == [1, 0, 2]
    assert coder.inputs.detokenize(ids).count(code) == 4


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>"])
def test_the_middle_ends_where_padding_or_another_file_would_begin(end, coder, monkeypatch):
    reply = scripted(coder, Request(prompts=["f("], infill=Infill(")")), f"x{end}more", monkeypatch)
    assert (reply.text, reply.finish_reason) == ("x", "stop")


@pytest.mark.parametrize(
    ("infill", "error"),
    [
        (Infill("x" * 700), ContextExceeded),
        (Infill("x" * 300_000), ContextExceeded),
        (Infill("", [("", "")] * 257), InvalidRequest),
    ],
)
def test_a_suffix_and_other_files_have_limits(infill, error, coder):
    with pytest.raises(error, match=r"limit|maximum"):
        prompt_ids(coder, "a", infill)
