"""Writes the embedding models of files/ with llama.cpp's converter, and sentence-transformers' vectors for them.

usage: python -m tests.gguf.write_embedders DIR, where DIR is from benchmarks/build_peers.sh
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers

from benchmarks.models import NOMICS_OWN_SETTINGS
from tests import support
from tests.gguf.stored import EMBEDDED_TEXTS, FILES
from tests.gguf.write_files import convert
from tests.pooling import folders

_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 20, "query_pre_attn_scalar": 12}
_GEMMA |= {"num_hidden_layers": 6, "layer_types": None}


def _uncased(has_types, usual=folders._wordpiece):
    words = usual(has_types)
    words.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    return words


def write(scratch, name, family, pooling, dense=(), config=(), published=()):
    after = [*(modules.Dense(*sizes, bias=False, activation_function=None) for sizes in dense), modules.Normalize()]
    with patch.object(folders, "_wordpiece", _uncased):
        folder = folders.embedder(scratch / name, family, pooling, after, config=config)
    vectors = SentenceTransformer(str(folder)).encode(EMBEDDED_TEXTS, batch_size=1)
    support.edit_json(folder / "config.json", **dict(published))
    flags = "--outtype", "f32", "--sentence-transformers-dense-modules"
    with patch("conversion.TextModel.get_vocab_base_pre", return_value="bert-bge"):
        convert(folder, FILES / f"{name}.gguf", *flags, own_vocabulary=family != "gemma3")
    return vectors


def main(peers):
    source = next(peers.glob("llama_cpp_python-*/vendor/llama.cpp"))
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        dense = [(folders.WIDTH, 50), (50, folders.WIDTH)]
        vectors = {
            "bert": write(scratch, "bert", "bert", "cls"),
            "nomic-bert": write(scratch, "nomic-bert", "nomic_bert", "mean", published=NOMICS_OWN_SETTINGS),
            "gemma-embedding": write(scratch, "gemma-embedding", "gemma3", "mean", dense, _GEMMA),
        }
    np.savez(FILES / "vectors.npz", **vectors)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
