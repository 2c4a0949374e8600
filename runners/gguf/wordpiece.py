"""This module rebuilds BERT's WordPiece tokenizer from a GGUF file."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# For a file that doesn't name its special tokens, llama.cpp takes those of BERT's own vocabulary.
_USUAL_IDS = {"unknown": 100, "bos": 101, "seperator": 102}  # the format spells it so
_OTHER_MARKERS = {"[PAD]", "[MASK]"}  # early GGUF files have these as normal tokens


def wordpiece(keys: dict[str, Any], tokens: list[str], types: list[int]) -> Tokenizer:
    """Returns the tokenizer, given the file's keys without their prefixes, and its tokens with their types."""
    pieces = [_piece(token, kind) for token, kind in zip(tokens, types, strict=False)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    ids = {name: keys.get(f"{name}_token_id", usual) for name, usual in _USUAL_IDS.items()}
    ids["bos"] = keys.get("cls_token_id", ids["bos"])  # early GGUF files have this key
    special = {pieces[index] for index in ids.values()} | (vocabulary.keys() & _OTHER_MARKERS)

    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=pieces[ids["unknown"]]))
    lowercase = keys.get("normalizer.lowercase", True)
    strip_accents = keys.get("normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    for piece, kind in zip(pieces, types, strict=False):
        if piece in special or kind == TokenType.CONTROL:
            backend.add_special_tokens([AddedToken(piece, special=True, normalized=False)])
        elif kind == TokenType.USER_DEFINED:
            backend.add_tokens([piece])
    first = pieces[ids["bos"]], ids["bos"]
    last = pieces[ids["seperator"]], ids["seperator"]
    backend.post_processor = processors.BertProcessing(last, first)
    return backend


def _piece(token: str, kind: int) -> str:
    """Returns a token as WordPiece spells it. That marks the rest of a word, where the file marks a word's start."""
    if token.startswith("▁"):
        return token[1:]
    is_marker = kind == TokenType.CONTROL or (token.startswith("[") and token.endswith("]"))
    return token if is_marker else f"##{token}"
