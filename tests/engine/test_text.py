"""The third law: the pieces add up to the whole text."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from kobento.engine.outputs.detokenizer import Detokenizer
from kobento.engine.outputs.template_parser import TemplateParser
from kobento.engine.requests import Delta
from kobento.engine.stop_filter import StopFilter
from tests import tiny

BYTES = tiny.tokenizer().backend_tokenizer


def sentencepiece():
    words = ["▁red", "▁fox", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def pieces(tokenizer, tokens, after=()):
    detokenizer = Detokenizer(tokenizer, list(after))
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(st.lists(st.integers(0, tiny.VOCAB - 1), max_size=30))
def test_any_tokens_add_up_to_their_decoding(tokens):
    assert "".join(pieces(BYTES, tokens)) == BYTES.decode(tokens)


def test_a_character_split_over_tokens_comes_whole(smollm2):
    flamingo, tokenizer = [10813, 116, 119], smollm2.inputs.tokenizer.backend_tokenizer
    assert pieces(tokenizer, flamingo) == ["", "", "🦩", ""]
    assert "".join(pieces(tokenizer, flamingo[:2])) == tokenizer.decode(flamingo[:2])


def test_spaces_between_words_are_kept_and_the_first_only_in_a_continuation():
    assert "".join(pieces(sentencepiece(), [0, 1])) == "red fox"
    assert "".join(pieces(sentencepiece(), [0, 1], after=[2])) == " red fox"


@pytest.mark.parametrize(("after", "text"), [([], "fox red"), ([2], " fox red")])
def test_so_are_they_by_the_parser_of_a_models_own_format(after, text):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentencepiece())
    template = {"start_anchor": "red", "fields": {"content": {"content": "text", "content_args": {"strip": False}}}}
    own = tokenizer.get_response_parser(template, prefix=[0], token_ids=True)
    parser, delta = TemplateParser(own, Detokenizer(tokenizer.backend_tokenizer, after), None), Delta(0)
    for token in (1, 0):
        parser.add(token, delta)
    parser.finish(delta)
    assert delta.text == text


def test_invalid_bytes_become_a_replacement_character_and_the_text_goes_on():
    assert re.fullmatch("red \ufffd+ fox red", "".join(pieces(sentencepiece(), [0, 3 + 0x20, 3 + 0xE2, 1, 0])))
    assert "".join(pieces(sentencepiece(), [0, 3 + 0x41, 3 + 0xE2, 1, 0])) == "redA\ufffd fox red"


@given(st.lists(st.text("abc", max_size=3), max_size=8), st.lists(st.text("abc", max_size=4), max_size=3))
def test_no_part_of_a_stop_string_gets_out(chunks, stops):
    stop_filter, seen, passed = StopFilter(stops), "", ""
    for chunk in chunks:
        seen += chunk
        passed += stop_filter.add(chunk)
        if found := [seen.index(stop) for stop in stops if stop and stop in seen]:
            assert (passed, passed + stop_filter.found + stop_filter.rest) == (seen[: min(found)], seen)
            return
    assert passed + stop_filter.add("", last=True) == seen


@pytest.mark.parametrize(("text", "passed"), [("four,", "fou"), ("for me", "for me")])
def test_only_what_may_become_a_stop_string_is_held_back(text, passed):
    assert StopFilter(["r, fi"]).add(text) == passed
