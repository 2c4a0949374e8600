"""Rebuilds the tokenizer that a GGUF file was written from. The file has its vocabulary, and a name for its rules."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kobento.runners.base import UnsuitableRunner

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _like_gpt4o(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Rules:
    """Of a byte-level BPE."""

    pattern: str | None = None  # that cuts text into words, if not GPT-2's
    single_digits: bool = False
    composes: bool = False  # with NFC
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # unless the file says


# By tokenizer.ggml.pre, which llama.cpp's converter gives to tokenizers that cut its test text alike.
_BYTE_LEVEL = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2 granite-docling": _Rules(),
        "mpt olmo": _Rules(composes=True),
        "smollm starcoder refact": _Rules(single_digits=True),
        "command-r": _Rules(single_digits=True, composes=True),
        "dbrx": _Rules(_like_gpt4(3)),
        "smaug-bpe": _Rules(_like_gpt4(3), whole_words=True),
        "llama3 llama-v3 llama-bpe": _Rules(_like_gpt4(3), whole_words=True, adds_bos=True),
        "lfm2": _Rules(_like_gpt4(3), whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": _Rules(_like_gpt4(1), composes=True),
        "qwen35": _Rules(_like_gpt4(1, r"\p{L}\p{M}"), composes=True),
        "gpt-4o": _Rules(_like_gpt4o(3, f"{_CONTRACTIONS}?")),
        "tekken pixtral": _Rules(_like_gpt4o(1), whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}
_ADDED = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class StoredTokenizer:
    """Raises UnsuitableRunner for one whose rules are unknown, since a guess would give other ids."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._keys = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}
        self._is_phi3 = metadata.get("general.architecture") == "phi3"
        self._kind = self._keys.get("model", "none")
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise UnsuitableRunner(f"its tokenizer is of the kind {self._kind!r:.40}")
        if self._kind == "gpt2" and (name := self._keys.get("pre", "default")) not in _BYTE_LEVEL:
            raise UnsuitableRunner(f"its pre-tokenizer {name!r:.40} is unknown")

    @property
    def end_ids(self) -> list[int]:
        return [self._keys[key] for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in self._keys]

    def build(self) -> Any:
        from transformers import TokenizersBackend  # slow to import

        tokens: list[str] = self._keys["tokens"]
        types = self._keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
        count = 1 + max(index for index, kind in enumerate(types) if kind != TokenType.UNUSED)  # the rest is padding
        vocabulary = {token: index for index, token in enumerate(tokens[:count])}
        ids = {name: self._keys.get(f"{key}_token_id", count) for name, key in _NAMED_TOKENS.items()}
        named = {name: tokens[index] for name, index in ids.items() if index < count}
        added = {token: kind for token, kind in zip(tokens, types, strict=True) if kind in _ADDED}
        if self._kind == "gpt2":
            backend, adds_bos = self._byte_level(vocabulary), _BYTE_LEVEL[self._keys["pre"]].adds_bos
        else:
            backend, adds_bos = self._sentencepiece(vocabulary, added, named.get("unk_token")), True
        backend.add_tokens([self._added_token(token, kind != TokenType.USER_DEFINED) for token, kind in added.items()])
        first = ["bos_token"] * (self._keys.get("add_bos_token", adds_bos) and "bos_token" in named)
        last = ["eos_token"] * (self._keys.get("add_eos_token", False) and "eos_token" in named)
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            special_tokens=[{"id": name, "ids": [ids[name]], "tokens": [named[name]]} for name in (*first, *last)],
        )
        return TokenizersBackend(tokenizer_object=backend, chat_template=self._templates(), **named)

    def _templates(self) -> str | dict[str, str] | None:
        others = {name: self._keys[f"chat_template.{name}"] for name in self._keys.get("chat_templates", ())}
        default: str | None = self._keys.get("chat_template")
        return ({"default": default} if default else {}) | others if others else default

    def _added_token(self, text: str, special: bool) -> AddedToken:
        """Phi-3's tags take the spaces that follow them, which the file can't say."""
        takes_spaces = self._is_phi3 and self._kind == "llama" and text not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(text, special=special, normalized=False, rstrip=takes_spaces)

    def _merges(self) -> list[tuple[str, str]]:
        """A pair's first token may begin with a space."""
        return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in self._keys.get("merges", ())]

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        rules = _BYTE_LEVEL[self._keys["pre"]]
        backend = Tokenizer(models.BPE(vocabulary, self._merges(), ignore_merges=rules.whole_words))
        if rules.composes:
            backend.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if rules.single_digits else []
        steps += [pre_tokenizers.Split(Regex(rules.pattern), "isolated")] if rules.pattern else []
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, vocabulary: dict[str, int], added: dict[str, int], unknown: str | None) -> Tokenizer:
        """Where the file lists no merges, two pieces merge in the order of the scores of what they make."""
        from transformers.tokenization_utils_base import generate_merges

        if not (merges := self._merges()):
            scores = {token: self._keys["scores"][index] for token, index in vocabulary.items()}
            merges = generate_merges(vocabulary, scores, skip_tokens=added)
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        adds_space = self._keys.get("add_space_prefix", self._kind == "llama")
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
        )
        to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(to_text + [decoders.Strip(" ", 1, 0)] * adds_space)
        return backend
