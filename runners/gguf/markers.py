"""This module tells which tokens of a GGUF file are markers, and which of those end an answer.

A file has a type for each token and room for only a few end tokens, and converters often get both wrong. So markers
are also known by their text, as in llama.cpp.
"""

import re
from typing import Any

from gguf import TokenType

# llama.cpp also has `</s>` here, but that is a tag of HTML in Qwen's and Gemma's vocabularies.
_END_TEXTS = {
    # These end a turn, or hand it to a tool.
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>"),
    *("<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<EOT>", "▁<EOT>", "[EOT]"),
    # These end a text.
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),
    # These follow the code that is filled into the middle of a file.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>", "<REPO>"),
}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# No vocabulary has learned a token of these shapes from text.
_CONTROL = re.compile(r"<\|\w+\|>|<(start|end)_of_\w+>|<fim[-_]\w+>|<unused\d+>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


def token_types(keys: dict[str, Any], named_ids: list[int], is_gemma: bool) -> list[int]:
    """Returns the type of each token, with those markers mended that the file has as normal tokens.

    `keys` are the tokenizer's, and `named_ids` are those of the tokens that it names, such as BOS.
    """
    tokens: list[str] = keys["tokens"]
    types: list[int] = list(keys.get("token_type") or [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(types)} types for {len(tokens)} tokens")
    if is_gemma and keys["model"] == "llama" and TokenType.BYTE in types:
        _mend_gemmas_symbols(tokens, types)
    for index, token in enumerate(tokens):
        if token in _END_TEXTS:
            if types[index] != TokenType.UNUSED:
                types[index] = TokenType.CONTROL
        elif token.startswith("<") and types[index] == TokenType.NORMAL and _CONTROL.fullmatch(token):
            types[index] = TokenType.CONTROL
    for index in named_ids:
        if types[index] == TokenType.NORMAL and _BRACKETED.fullmatch(tokens[index]):
            types[index] = TokenType.CONTROL
    return types


def _mend_gemmas_symbols(tokens: list[str], types: list[int]) -> None:
    """Mends the types of the symbols that Gemma's tokenizer takes whole. Ollama's and early files call them normal.

    They are all that come before the bytes, such as HTML's tags and runs of spaces, and the runs of tabs.
    """
    first_byte = types.index(TokenType.BYTE)
    for index, token in enumerate(tokens):
        if (index < first_byte or not token.strip("\t")) and types[index] == TokenType.NORMAL:
            types[index] = TokenType.CONTROL if _CONTROL.fullmatch(token) else TokenType.USER_DEFINED


def end_ids(keys: dict[str, Any], types: list[int]) -> list[int]:
    """Returns the ids of the tokens that end an answer, by the tokenizer's keys and by their text."""
    tokens: list[str] = keys["tokens"]
    by_text = {token: index for index, token in enumerate(tokens) if token in _END_TEXTS or token == "</s>"}
    if "<|call|>" in by_text or "<|calls|>" in by_text:  # in those formats, an answer has several messages
        by_text.pop("<|end|>", None)
    ids = {index for index in by_text.values() if types[index] == TokenType.CONTROL}
    ids.update(keys[f"{name}_token_id"] for name in _END_KEYS if f"{name}_token_id" in keys)
    ids.update(keys.get("eos_token_ids", ()))
    return sorted(index for index in ids if 0 <= index < len(tokens))
