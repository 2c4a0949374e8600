"""This module turns a JuliaGPT's vocabulary into a `tokenizers` tokenizer."""

import json
import string
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers

from kobento.converters.signatures import first_bytes
from kobento.errors import ModelError

# The characters of a JuliaGPT that comes without a vocabulary file, in the order of their ids.
BUILT_IN = " !\"'(),-.:;?" + string.ascii_lowercase
FILE_NAMES = ("vocab.json", "tokenizer.json")
MAX_FILE_BYTES = 64 << 20
_SURROGATES = range(0xD800, 0xE000)  # halves of UTF-16 pairs, which are no characters


def vocabulary_files(checkpoint: Path, chosen: Path | None) -> list[Path]:
    """Returns the chosen file, or else the vocabulary files that lie beside the checkpoint."""
    if chosen:
        return [chosen]
    beside = [checkpoint.with_name(name) for name in FILE_NAMES]
    return [file for file in beside if file.exists()]


def read_vocabulary(file: Path) -> Any:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MB for a vocabulary.")
    first_bytes(file)
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not JSON in UTF-8 ({error}). Save it again, or pass --vocab.") from error


def choose_tokenizer(files: list[Path], size: int) -> tuple[Tokenizer, str]:
    """Returns the tokenizer of the first file that has `size` entries, and a phrase that says where it came from."""
    if not files and size == len(BUILT_IN):
        return _of_characters(list(BUILT_IN)), "built in, as there is no vocab.json"
    problems = []
    for file in files:
        try:
            tokenizer = _from_file(file)
        except ModelError as error:
            problems.append(str(error))
            continue
        if sorted(tokenizer.get_vocab().values()) == list(range(size)):
            return tokenizer, f"from {file.name}"
        problems.append(f"The vocabulary in {file} has {tokenizer.get_vocab_size()} entries, but the model has {size}.")
    if not problems:
        problems = [f"The model has a vocabulary of {size}, and there is no vocab.json or tokenizer.json beside it."]
    raise ModelError(f"{' '.join(problems)} Pass the one that it was trained with as --vocab.")


def lower_case_if_needed(tokenizer: Tokenizer) -> bool:
    """Makes the tokenizer lower-case its input if its vocabulary has no capitals, and returns whether it did.

    That is done by a normaliser in the tokenizer, so that it works the same outside Kobento.
    """
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    if any(text != text.lower() for text in texts):
        return False
    steps = filter(None, [tokenizer.normalizer, normalizers.Lowercase()])
    tokenizer.normalizer = normalizers.Sequence(list(steps))
    return True


def _from_file(file: Path) -> Tokenizer:
    content = read_vocabulary(file)
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        try:
            return Tokenizer.from_str(json.dumps(content))
        except Exception as error:  # tokenizers raises a bare Exception
            raise ModelError(f"{file} is not a valid tokenizer.json ({error}).") from error
    if not isinstance(content, list):
        raise ModelError(f'{file} must be a JSON list of characters in id order, like [" ", "a", "b"].')
    for index, entry in enumerate(content):
        if not isinstance(entry, str) or len(entry) != 1 or ord(entry) in _SURROGATES:
            raise ModelError(f"Entry {index} of {file} is {entry!r:.40}, not a single character.")
    if repeated := [character for character, count in Counter(content).items() if count > 1]:
        raise ModelError(f"{file} lists {repeated[0]!r} more than once.")
    return _of_characters(content)


def _of_characters(characters: list[str]) -> Tokenizer:
    """Returns a tokenizer that gives one id for each of these characters, and none for any other.

    It is BPE with no merges and no unknown token.
    """
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
