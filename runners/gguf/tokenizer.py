"""This module rebuilds the tokenizer that a GGUF file was written from.

The file has its vocabulary, and a name for its rules.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kobento.runners.base import UnsuitableRunner

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> str:
    """Returns a pattern that cuts text into words as GPT-4's does, with at most `digits` digits in a word."""
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _like_gpt4o(digits: int, ending: str = "") -> str:
    """Returns a pattern that cuts text into words as GPT-4o's does. `ending` may follow a word's letters."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Rules:
    """These are the rules of a byte-level BPE, which the file gives only by name."""

    pattern: str | None = None  # it cuts text into words; None stands for GPT-2's
    single_digits: bool = False
    composes: bool = False  # text is normalised to NFC
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # the default, for a file that doesn't say


_LLAMA3 = _Rules(_like_gpt4(digits=3), whole_words=True, adds_bos=True)
_QWEN2 = _Rules(_like_gpt4(digits=1), composes=True)
_TEKKEN = _Rules(_like_gpt4o(digits=1), whole_words=True, adds_bos=True)
# By tokenizer.ggml.pre, which llama.cpp's converter gives to tokenizers that cut its test text alike.
_BYTE_LEVEL = {
    "gpt-2": _Rules(),
    "phi-2": _Rules(),
    "granite-docling": _Rules(),
    "mpt": _Rules(composes=True),
    "olmo": _Rules(composes=True),
    "smollm": _Rules(single_digits=True),
    "starcoder": _Rules(single_digits=True),
    "refact": _Rules(single_digits=True),
    "command-r": _Rules(single_digits=True, composes=True),
    "dbrx": _Rules(_like_gpt4(digits=3)),
    "smaug-bpe": _Rules(_like_gpt4(digits=3), whole_words=True),
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "lfm2": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _Rules(_like_gpt4(digits=1, letters=r"\p{L}\p{M}"), composes=True),
    "gpt-4o": _Rules(_like_gpt4o(digits=3, ending=f"{_CONTRACTIONS}?")),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
}
_ADDED = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class StoredTokenizer:
    """This is the tokenizer in a GGUF file's metadata.

    It raises UnsuitableRunner for one whose rules are unknown, since a guess would give other ids.
    """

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
        return [self._keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in self._keys]

    def build(self) -> Any:
        """Returns it as a tokenizer of transformers."""
        from transformers import TokenizersBackend  # slow to import

        tokens: list[str] = self._keys["tokens"]
        types = self._keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
        count = 1 + max(index for index, kind in enumerate(types) if kind != TokenType.UNUSED)  # the rest is padding
        vocabulary = {token: index for index, token in enumerate(tokens[:count])}
        ids = {name: self._keys.get(f"{key}_token_id", count) for name, key in _NAMED_TOKENS.items()}
        named = {name: tokens[index] for name, index in ids.items() if index < count}
        added = {token: kind for token, kind in zip(tokens, types, strict=True) if kind in _ADDED}
        if self._kind == "gpt2":
            backend = self._byte_level(vocabulary)
            adds_bos = _BYTE_LEVEL[self._keys["pre"]].adds_bos
        else:
            backend = self._sentencepiece(vocabulary, added, named.get("unk_token"))
            adds_bos = True
        backend.add_tokens([self._added_token(token, kind != TokenType.USER_DEFINED) for token, kind in added.items()])
        first = ["bos_token"] if self._keys.get("add_bos_token", adds_bos) and "bos_token" in named else []
        last = ["eos_token"] if self._keys.get("add_eos_token", False) and "eos_token" in named else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            special_tokens=[{"id": name, "ids": [ids[name]], "tokens": [named[name]]} for name in first + last],
        )
        return TokenizersBackend(tokenizer_object=backend, chat_template=self._templates(), **named)

    def _templates(self) -> str | dict[str, str] | None:
        """Returns the chat template, or all of them by name if the file has named ones."""
        others = {name: self._keys[f"chat_template.{name}"] for name in self._keys.get("chat_templates", ())}
        default: str | None = self._keys.get("chat_template")
        if not others:
            return default
        return {"default": default} | others if default else others

    def _added_token(self, text: str, special: bool) -> AddedToken:
        """Returns an added token. Phi-3's tags take the spaces that follow them, which the file can't say."""
        takes_spaces = self._is_phi3 and self._kind == "llama" and text not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(text, special=special, normalized=False, rstrip=takes_spaces)

    def _merges(self) -> list[tuple[str, str]]:
        """Returns the pairs of tokens that merge. The file has each as one string, with a space between the two."""
        pairs = []
        for merge in self._keys.get("merges", ()):
            cut = merge.index(" ", 1)  # the first token may itself begin with a space
            pairs.append((merge[:cut], merge[cut + 1 :]))
        return pairs

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        rules = _BYTE_LEVEL[self._keys["pre"]]
        backend = Tokenizer(models.BPE(vocabulary, self._merges(), ignore_merges=rules.whole_words))
        if rules.composes:
            backend.normalizer = normalizers.NFC()
        steps: list[Any] = []
        if rules.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if rules.pattern:
            steps.append(pre_tokenizers.Split(Regex(rules.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, vocabulary: dict[str, int], added: dict[str, int], unknown: str | None) -> Tokenizer:
        """Returns a BPE in SentencePiece's style.

        Where the file lists no merges, two pieces merge in the order of the scores of what they make.
        """
        from transformers.tokenization_utils_base import generate_merges

        merges = self._merges()
        if not merges:
            scores = {token: self._keys["scores"][index] for token, index in vocabulary.items()}
            merges = generate_merges(vocabulary, scores, skip_tokens=added)
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        from_text: list[Any] = [normalizers.Replace(" ", "▁")]
        to_text: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", self._kind == "llama"):
            from_text.insert(0, normalizers.Prepend("▁"))
            to_text.append(decoders.Strip(" ", 1, 0))  # one from the start, and none from the end
        backend.normalizer = normalizers.Sequence(from_text)
        backend.decoder = decoders.Sequence(to_text)
        return backend
