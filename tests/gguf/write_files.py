"""Writes files/ with llama.cpp's own converter and quantiser, and the logits that transformers gives the originals.

usage: python -m tests.gguf.write_files DIR, where DIR is from benchmarks/build_peers.sh
"""

import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import sentencepiece
import torch

from kobento.runners.selection.reference import hf_logits
from tests import tiny
from tests.gguf.stored import CASES, FILES, PROBE, QUANTISED

ROOT = Path(__file__).parents[2]
OLDER_KEYS = {"gpt2": {"n_ctx": 640}, "gpt_neox": {"rotary_pct": 0.25}, "granite4": {"layer_types": ["attention"] * 2}}


def convert(folder, target, *flags, own_vocabulary=False):
    """The converter knows a tokenizer by a hash of its output, and for some families takes only SentencePiece's."""
    import convert_hf_to_gguf
    from conversion import TextModel

    def set_vocab(model):
        model.get_vocab_base_pre = lambda _: "gpt-2"
        with patch("transformers.AutoTokenizer.from_pretrained", return_value=tiny.tokenizer()):
            model._set_vocab_gpt2()

    def prepare_metadata(model, *arguments, usual=TextModel.prepare_metadata, **options):
        if not own_vocabulary:
            model.set_vocab = partial(set_vocab, model)
        usual(model, *arguments, **options)

    arguments = ["convert", str(folder), "--outtype", "bf16", "--outfile", str(target), *flags]
    as_saved = patch("conversion.base.AutoConfig.from_pretrained", side_effect=OSError)  # it would rename older keys
    with as_saved, patch("sys.argv", arguments), patch.object(TextModel, "prepare_metadata", prepare_metadata):
        convert_hf_to_gguf.main()


def save(folder, family, **changes):
    """With the older keys that the converter reads. Gives the model in float32."""
    model = tiny.model(family, **changes)
    for tensor in (*model.parameters(), *(b for name, b in model.named_buffers() if name.endswith("layer_scalar"))):
        tensor.data = tensor.data.to(torch.bfloat16).float()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    older = OLDER_KEYS.get(family, {})
    (folder / "config.json").write_text(json.dumps(settings | older))
    model.set_attn_implementation("eager")
    return model


def with_sentencepiece(folder):
    save(folder, "llama", vocab_size=400, bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text("{}")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "kobento/check/mixed_text.txt").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        split_digits=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    for file in (folder / "tokenizer.model", FILES / "sentencepiece.model"):
        file.write_bytes(trained.getvalue())
    convert(folder, FILES / "sentencepiece.gguf", own_vocabulary=True)


def main(peers, only):
    source = next(peers.glob("llama_cpp_python-*/vendor/llama.cpp"))
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    logits = dict(np.load(FILES / "logits.npz")) if only else {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (family, changes, flags) in (CASES | QUANTISED).items():
            if only and name not in only:
                continue
            model = save(folder := Path(scratch, name), family, **changes)
            logits[name] = hf_logits(model, PROBE)
            np.savez(FILES / "logits.npz", **logits)
            no_drafts = ["--no-mtp"] * family.startswith("qwen3_5")
            if name in CASES:
                convert(folder, FILES / f"{name}.gguf", *flags, *no_drafts)
                continue
            convert(folder, folder / "whole.gguf", *no_drafts)
            command = [peers / "build/bin/llama-quantize", *flags[:-1], folder / "whole.gguf", FILES / f"{name}.gguf"]
            subprocess.run([*command, flags[-1]], check=True)
        if not only or "sentencepiece" in only:
            with_sentencepiece(Path(scratch, "sentencepiece"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
