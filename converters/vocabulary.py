"""A JuliaGPT's vocabulary, as a `tokenizers` tokenizer."""

import json
import string
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers

from kobento.converters.signatures import first_bytes
from kobento.errors import ModelError

BUILT_IN = " !\"'(),-.:;?" + string.ascii_lowercase
FILE_NAMES = ("vocab.json", "tokenizer.json")
MAX_FILE_BYTES = 64 << 20


def vocabulary_files(checkpoint: Path, chosen: Path | None) -> list[Path]:
    return [chosen] if chosen else [file for name in FILE_NAMES if (file := checkpoint.with_name(name)).exists()]


def read_vocabulary(file: Path) -> Any:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MB for a vocabulary.")
    first_bytes(file)
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not JSON in UTF-8 ({error}). Save it again, or pass --vocab.") from error


def choose_tokenizer(files: list[Path], size: int) -> tuple[Tokenizer, str]:
    """The first of the files that has `size` entries, and where it came from."""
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
    problems = problems or [
        f"The model has a vocabulary of {size}, and there is no vocab.json or tokenizer.json beside it."
    ]
    raise ModelError(f"{' '.join(problems)} Pass the one that it was trained with as --vocab.")


def lower_case_if_needed(tokenizer: Tokenizer) -> bool:
    """A vocabulary without capitals gets a normalizer for them, so that it works the same outside Kobento."""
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
        if not isinstance(entry, str) or len(entry) != 1 or 0xD800 <= ord(entry) <= 0xDFFF:
            raise ModelError(f"Entry {index} of {file} is {entry!r:.40}, not a single character.")
    if repeated := [character for character, count in Counter(content).items() if count > 1]:
        raise ModelError(f"{file} lists {repeated[0]!r} more than once.")
    return _of_characters(content)


def _of_characters(characters: list[str]) -> Tokenizer:
    """BPE with no merges and no unknown token: one id for each character, and none for a strange one."""
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
