"""This module rebuilds the tokenizer that a GGUF file was written from.

The file has its vocabulary, and a name for its rules.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf import markers
from kobento.runners.gguf.wordpiece import wordpiece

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
# Files from before that key, and some of Ollama's, don't name their rules. These vocabularies are
# then recognised by one token and its id.
_LANDMARKS = {"llama-bpe": (128009, "<|eot_id|>"), "qwen2": (151644, "<|im_start|>")}
_ADDED = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # for a file that doesn't say


class StoredTokenizer:
    """This is the tokenizer in a GGUF file's metadata.

    It raises UnsuitableRunner for one whose rules are unknown, since a guess would give other ids.
    """

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._keys = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}
        architecture = str(metadata.get("general.architecture"))
        self._is_gemma = architecture.startswith("gemma")
        # Phi-3 is also published with Llama's architecture.
        self._is_phi3 = bool(re.search("phi[- ]?3", f"{architecture} {metadata.get('general.name')}", re.IGNORECASE))
        self._kind = self._keys.get("model", "none")
        if self._kind not in ("gpt2", "llama", "gemma4", "bert"):
            raise UnsuitableRunner(f"its tokenizer is of the kind {self._kind!r:.40}")
        if self._kind == "gpt2":
            self._rules = self._byte_level_rules()
        if self._kind == "llama":
            self._keys = _SENTENCEPIECE_IDS | self._keys
        elif self._kind != "bert" and self._lacks_merges():
            raise UnsuitableRunner("its tokenizer has no merges")
        ids = {name: self._keys.get(f"{key}_token_id", -1) for name, key in _NAMED_TOKENS.items()}
        self._named_ids = {name: index for name, index in ids.items() if 0 <= index < len(self._keys["tokens"])}
        self._types = markers.token_types(self._keys, list(self._named_ids.values()), self._is_gemma)
        self.end_ids = markers.end_ids(self._keys, self._types)
        self.suppressed_ids = [int(index) for index in self._keys.get("suppress_tokens", ())]

    def _lacks_merges(self) -> bool:
        """Whether the file lists no merges, though it has tokens that only merging can make."""
        return "merges" not in self._keys and any(len(token) > 1 for token in self._normal_tokens())

    def _normal_tokens(self) -> Iterator[str]:
        """Yields the tokens that the file types as normal."""
        for token, kind in zip(self._keys["tokens"], self._keys.get("token_type", ()), strict=False):
            if kind == TokenType.NORMAL:
                yield token

    def _byte_level_rules(self) -> _Rules:
        name = self._keys.get("pre") or "default"
        if name == "default":
            for known, (index, token) in _LANDMARKS.items():
                if self._keys["tokens"][index : index + 1] == [token]:
                    name = known
        if name not in _BYTE_LEVEL:
            raise UnsuitableRunner(f"its pre-tokenizer {name!r:.40} is unknown")
        return _BYTE_LEVEL[name]

    def build(self) -> Any:
        """Returns it as a tokenizer of transformers."""
        from transformers import TokenizersBackend  # slow to import

        tokens = self._tokens()
        if self._kind == "bert":
            return TokenizersBackend(tokenizer_object=wordpiece(self._keys, tokens, self._types))
        vocabulary = {token: index for index, token in enumerate(tokens)}
        added = {token: kind for token, kind in zip(tokens, self._types, strict=False) if kind in _ADDED}
        ids = {name: index for name, index in self._named_ids.items() if index < len(tokens)}
        # Naming a token makes it special. A file may name a plain one, such as a comma, for want of a better.
        named = {name: tokens[index] for name, index in ids.items() if tokens[index] in added}
        if self._kind == "gpt2":
            backend = self._byte_level(vocabulary)
        else:
            backend = self._sentencepiece(vocabulary, added, named.get("unk_token"))
        backend.add_tokens(
            [self._added_token(token, special=kind != TokenType.USER_DEFINED) for token, kind in added.items()]
        )
        first = ["bos_token"] if self._adds_bos() and "bos_token" in ids else []
        last = ["eos_token"] if self._keys.get("add_eos_token", False) and "eos_token" in ids else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            special_tokens=[{"id": name, "ids": [ids[name]], "tokens": [tokens[ids[name]]]} for name in first + last],
        )
        return TokenizersBackend(tokenizer_object=backend, chat_template=self._templates(), **named)

    def _tokens(self) -> list[str]:
        """Returns the tokens without the padding after the last.

        A run of spaces that SentencePiece takes whole is matched before the text's spaces are replaced, so it gets
        real ones, as it has in llama.cpp's newer files.
        """
        count = 1 + max(index for index, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        tokens: list[str] = self._keys["tokens"][:count]
        if self._kind == "llama":
            for index, token in enumerate(tokens):
                if token.startswith("▁▁") and not token.strip("▁") and self._types[index] == TokenType.USER_DEFINED:
                    tokens[index] = " " * len(token)
        return tokens

    def _adds_bos(self) -> bool:
        if self._kind == "gemma4":  # the first files say no, but the model writes nonsense without it
            return True
        return bool(self._keys.get("add_bos_token", self._kind == "llama" or self._rules.adds_bos))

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

    def _normalizers(self, composes: bool = False) -> list[Any]:
        """Returns the steps that newer files list. `composes` is the default for NFC."""
        steps: list[Any] = []
        if self._keys.get("normalizer.nfc", composes):
            steps.append(normalizers.NFC())
        if self._keys.get("normalizer.strip_accents"):
            steps += [normalizers.NFD(), normalizers.StripAccents()]
        if self._keys.get("normalizer.lowercase"):
            steps.append(normalizers.Lowercase())
        return steps

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        rules = self._rules
        backend = Tokenizer(models.BPE(vocabulary, self._merges(), ignore_merges=rules.whole_words))
        backend.normalizer = normalizers.Sequence(self._normalizers(composes=rules.composes))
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
        elif self._kind == "llama":  # these come from tokenizer.json, and may make tokens that are taken whole here
            pieces = vocabulary.keys() - added.keys()
            merges = [(left, right) for left, right in merges if {left, right, left + right} <= pieces]
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        from_text = [*self._normalizers(), normalizers.Replace(" ", "▁")]
        to_text: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        scheme = self._space_scheme(added)
        if scheme == "legacy":
            from_text.append(normalizers.Prepend("▁"))
        elif scheme != "never":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        if scheme != "never":
            to_text.append(decoders.Strip(" ", 1, 0))  # one from the start, and none from the end
        backend.normalizer = normalizers.Sequence(from_text)
        backend.decoder = decoders.Sequence(to_text)
        return backend

    def _space_scheme(self, added: dict[str, int]) -> str:
        """Returns where a space is put before a text.

        With "legacy", the start gets one, and so does the text after each added token. The other values are those of
        `Metaspace`, which puts no space before another. llama.cpp has only "legacy" and "never".
        """
        if not self._keys.get("add_space_prefix", self._kind == "llama" and not self._is_gemma):
            return "never"
        is_mistral = added.get("[INST]") == TokenType.CONTROL  # its templates write the space after that tag themselves
        return str(self._keys.get("metaspace.prepend_scheme", "first" if is_mistral else "legacy"))
