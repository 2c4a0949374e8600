"""This module converts a Flux checkpoint to a transformers folder."""

from functools import partial
from pathlib import Path

from safetensors.numpy import save_file

from kobento.converters.conversion import Conversion, ImportOptions, Report, digest_of, write_json
from kobento.converters.flux import HEAD_BIAS, FluxGPT
from kobento.converters.jld2 import open_jld2
from kobento.converters.signatures import require_jld2
from kobento.converters.vocabulary import choose_tokenizer, lower_case_if_needed, read_vocabulary, vocabulary_files
from kobento.runners.files.file_names import HEAD_BIAS_FILE
from kobento.runners.files.versions import begin_reading


def from_checkpoint(source: str, checkpoint: Path, options: ImportOptions) -> Conversion:
    for file in (checkpoint, *vocabulary_files(checkpoint, options.vocab)):
        begin_reading(file)
    require_jld2(checkpoint)

    def digest() -> str:
        vocabularies = [read_vocabulary(file) for file in vocabulary_files(checkpoint, options.vocab)]
        chosen = options.key, options.activation, options.layernorm_epsilon, options.rope_base, options.context
        return digest_of([checkpoint], vocabularies, chosen)

    return Conversion("juliagpt", source, digest=digest, write=partial(convert, checkpoint, options))


def convert(checkpoint: Path, options: ImportOptions, folder: Path) -> Report:
    """Writes the checkpoint's weights, config and tokenizer into `folder`, and reports what was found or assumed."""
    report = Report()
    with open_jld2(checkpoint) as root:
        model = FluxGPT(root, options, report)
        tokenizer, origin = choose_tokenizer(vocabulary_files(checkpoint, options.vocab), model.vocab_size)
        tensors = model.tensors()
    lowercase = lower_case_if_needed(tokenizer)
    casing = "Prompts are lower-cased" if lowercase else "Prompts keep their capitals"
    report.notes.insert(1, f"Vocabulary: {model.vocab_size} entries, {origin}. {casing}.")

    if HEAD_BIAS in tensors:
        save_file({"bias": tensors.pop(HEAD_BIAS)}, folder / HEAD_BIAS_FILE)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = model.config | {"juliagpt": {"lowercase": lowercase, "parameters": model.parameters}}
    write_json(folder / "config.json", config)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return report
