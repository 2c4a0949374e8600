"""This module stores an adapter as it is, beside its base's entry.

The entry is an ordinary peft folder, whose config names that entry as its base.
"""

from pathlib import Path

from kobento.converters import bases, huggingface
from kobento.converters.conversion import Conversion, Report, digest_of, write_json
from kobento.converters.weights import check_finite
from kobento.runners.files import file_names
from kobento.runners.files.json_files import read_json

# A load also reads these in an adapter's folder, with or without a vocabulary, for their end tokens.
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


def unmerged(found: Conversion, base: str) -> Conversion:
    """Returns a conversion that copies the adapter of `found` without merging it, and names `base` as its base."""
    assert found.adapter
    folder = found.adapter.folder
    names = file_names.names_in(folder)
    files = {name: folder / name for name in file_names.weight_files(names) + file_names.matching(names, *_SETTINGS)}
    if found.adapter.tokenizer:
        files |= huggingface.tokenizer_in(min(file.parent for file in found.adapter.tokenizer))
    config = read_json(folder / file_names.ADAPTER_CONFIG) | {"base_model_name_or_path": base, "revision": None}

    def digest() -> str:
        return digest_of((files[name] for name in sorted(files)), sorted(files), config)

    def write(target: Path) -> Report:
        for file in files.values():
            check_finite(file)
        huggingface.copy(files, target)
        write_json(target / file_names.ADAPTER_CONFIG, config)
        return Report([f"An adapter on {base}."])

    return Conversion("adapter", found.source, digest=digest, write=write)


def base_named_in(entry: Path) -> str | None:
    """Returns the source of a stored adapter's base, or None if the entry is a whole model."""
    return bases.base_of(entry).source if (entry / file_names.ADAPTER_CONFIG).exists() else None
