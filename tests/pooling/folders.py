"""Tiny encoders and decoders, saved by transformers and by sentence-transformers.

The latter is imported where it is used, because `make gpu-check` runs without it.
"""

import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from tests import tiny

WIDTH = 36
LIMIT = 300  # tokens, which are more than a step has
TEXTS = ["A bento is a lunch in a box.", "", "Héllo  WORLD 😀", "a [PAD] b [SEP] c <pad>", "x", "many words " * 40]
_WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.ascii_letters, *(f"##{c}" for c in string.ascii_letters)]
_T5 = {"d_kv": 6, "d_ff": 50}
_BART = {"encoder_ffn_dim": 50, "decoder_ffn_dim": 50, "decoder_layers": 1, "decoder_attention_heads": 6}
_GEMMA = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "intermediate_size": 50,
    "head_dim": 6,
    "vocab_size": len(_WORDS),
}
HALVES = {  # the encoders of models that also have a decoder
    "umt5": _T5,
    "longt5": _T5,
    "t5gemma": {"encoder": _GEMMA | {"num_attention_heads": 4}, "decoder": _GEMMA | {"num_attention_heads": 4}},
    "m2m_100": _BART,
    "marian": _BART | {"decoder_start_token_id": 0},
    "pegasus": _BART,
}
ENCODERS = {
    "bert": {"type_vocab_size": 2},
    "xlm-roberta": {"type_vocab_size": 1},
    "electra": {"embedding_size": 20},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2, "local_attention": 20},
    "nomic_bert": {},
    "mpnet": {},
    "distilbert": {"hidden_dim": 50},
    "deberta-v2": {},
    "roformer": {},
    "t5": _T5,
    **HALVES,
}


def _wordpiece(has_types):
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(_WORDS)}))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ("[SEP]", 2), ("[CLS]", 0)
    backend.post_processor = (processors.BertProcessing if has_types else processors.RobertaProcessing)(*special)
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=LIMIT, model_input_names=inputs, **names)


def transformer(folder, family, labels=0, template=None, **changes):
    """With `labels`, it has a head for so many."""
    if family in ENCODERS:
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 50}
        sizes |= {"vocab_size": len(_WORDS), "pad_token_id": 1, "max_position_embeddings": LIMIT + 2}
        config = AutoConfig.for_model(family, **sizes | ENCODERS[family] | changes)
        words = _wordpiece(has_types=family in ("bert", "electra", "nomic_bert"))
    else:
        config, words = tiny.config(family, **changes), tiny.tokenizer(template)
        words.model_max_length = LIMIT
    config.num_labels = labels or 2
    torch.manual_seed(0)
    tiny.scramble((AutoModelForSequenceClassification if labels else AutoModel).from_config(config)).save_pretrained(
        folder
    )
    words.save_pretrained(folder)
    return folder


def embedder(
    folder, family="bert", pooling="mean", after=None, template=None, include_prompt=True, config=(), **settings
):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(transformer(folder / "body", family, template=template, **dict(config))))
    parts = [
        body,
        modules.Pooling(WIDTH, pooling, include_prompt),
        *([modules.Normalize()] if after is None else after),
    ]
    for part in parts[2:]:
        tiny.scramble(part)
    SentenceTransformer(modules=parts, **settings).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def cross_encoder(folder, source, **settings):
    from sentence_transformers import CrossEncoder

    CrossEncoder(str(source), **settings).save(str(folder / "model"), create_model_card=False)
    return folder / "model"
