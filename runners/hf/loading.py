"""Loads a folder into its transformers class."""

import dataclasses
import importlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, PreTrainedConfig, modeling_utils
from transformers.quantizers import AutoHfQuantizer

from kobento.errors import ModelError
from kobento.runners.files.json_files import read_config_json
from kobento.runners.hf.tokenizer import loading, loading_lock
from kobento.runners.pooling.kinds import AUTO_CLASSES, Output, purpose_of
from kobento.runners.weights.floats import widened
from kobento.runners.weights.names import (
    TEXT_MODELS,
    TIED_BY_THE_WHOLE,
    holds_lora,
    is_for_text,
    model_names,
    quantised_format,
    unwrapped,
)
from kobento.runners.weights.source import FLOATS, HEAD_BIAS, StoredTensor, WeightSource

UNSTATED_CONTEXT = 8192  # for recurrent and ALiBi models, whose configs give no limit

_MLX_ADVICE = "The weights are in MLX's layout. Use the Hugging Face model that they were made from."
# What an encoder was pretrained with. A model that is pooled may have them or not, and never runs them.
_TRAINING_HEADS = re.compile(r"\b(pooler|cls|lm_head|vocab_\w+|(position|token_type)_ids)\b")
# Of an encoder and a decoder, sentence-transformers keeps only the encoder. These are its classes, by model_type.
_ENCODER_HALVES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
    "t5gemma": "T5GemmaEncoderModel",
    "m2m_100": "M2M100Encoder",
    "marian": "MarianEncoder",
    "pegasus": "PegasusEncoder",
}
_QUANTISERS = {method.lower(): method for method in ("AWQ", "GPTQ", "EXL2", "EXL3", "HQQ", "AQLM", "FP8")}


class AsTrained(NamedTuple):
    """This says how an adapter's training loaded its base, which may have been with another head."""

    output: Output
    settings: dict[str, Any]  # of the config, such as the labels
    supplied: Collection[str]  # the parameters that the adapter has whole, so that the base may lack them
    with_tower: bool = False  # it is a multimodal model's whole class


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """Returns the model's config. Raises ModelError if the model would generate as only a half of itself.

    For Whisper, BART and their like, transformers has a causal class that is the decoder without its encoder.
    """
    architecture = _architecture(folder)
    with loading("config.json", architecture):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if getattr(config, "is_encoder_decoder", False) and purpose_of(folder).output == "logits":
        raise ModelError(
            f"Its architecture, {architecture}, is no causal language model: it has an encoder and a decoder. "
            "Kobento generates only with models that are a decoder alone."
        )
    return config


def _architecture(folder: Path) -> str:
    """Returns what config.json calls the model's architecture, for a message. timm has a key of its own for it."""
    config = read_config_json(folder, required=False)
    names = [*(config.get("architectures") or ()), config.get("model_type"), config.get("architecture")]
    return next((str(name)[:80] for name in names if name), "")


def served_part(config: Any) -> Any:
    """Returns the config of a multimodal model's text model, and any other config as it is.

    No class generates with Qwen3-VL's text model alone. For text it computes what a Qwen3 does, so it becomes one.
    """
    if config.model_type not in TEXT_MODELS:
        return config
    text = config.get_text_config()
    if config.model_type == "qwen3_vl":
        settings = {field.name: getattr(text, field.name) for field in dataclasses.fields(text)}
        rope = {key: value for key, value in text.rope_parameters.items() if not key.startswith("mrope_")}
        text = AutoConfig.for_model("qwen3", **settings | {"rope_parameters": rope})
    if config.model_type in TIED_BY_THE_WHOLE:
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def context_of(config: Any) -> int:
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return int(stated) if stated and stated > 0 else UNSTATED_CONTEXT


def count_parameters(folder: Path, trust_remote_code: bool = False) -> int:
    """Counts the parameters that a load would read, from the config alone."""
    config = read_config(folder, trust_remote_code)
    with loading("config.json", _architecture(folder)), torch.device("meta"):
        model_class = _model_class(purpose_of(folder).output, config)
        if issubclass(model_class, transformers.PreTrainedModel):
            shell = model_class(config)
        else:
            shell = model_class.from_config(served_part(config), trust_remote_code=trust_remote_code)
    return sum(weight.numel() for weight in shell.parameters())


def refuse_unloadable_config(folder: Path) -> None:
    """Raises ModelError if transformers has no class for this config, or lacks the means to read its quantised format.

    It reads no weights, and runs none of the model's own code.
    """
    count_parameters(folder)  # builds the class, and so raises if there is none
    config = served_part(read_config(folder))
    if not (settings := getattr(config, "quantization_config", None)):
        return
    with loading("config.json"):
        try:
            if AutoHfQuantizer.supports_quant_method(settings):
                quantiser = AutoHfQuantizer.from_config(settings, pre_quantized=True)
                quantiser.validate_environment(device_map=None, weights_only=True)
            return
        except (ImportError, RuntimeError, ValueError):
            method = settings.get("quant_method") or ("MLX" if "group_size" in settings else "unnamed")
    advice = _quantised_advice(_QUANTISERS.get(method, method))
    raise ModelError(f"Its architecture is {_architecture(folder)}. {advice}")


def load_hf_model(
    folder: Path,
    dtype: str | torch.dtype,
    trust_remote_code: bool = False,
    *,
    mapped: bool = False,
    as_trained: AsTrained | None = None,
) -> Any:
    """Returns the model on the CPU. Its weights are in memory of its own, unless they may be `mapped`."""
    with nullcontext() if mapped else _without_mappings():
        model, _ = _from_pretrained(folder, trust_remote_code, as_trained, dtype=dtype)
    return model


def inspect_hf_model(folder: Path, trust_remote_code: bool = False) -> tuple[Any, list[str]]:
    """Returns the model without its weights' values, and the names of the stored tensors that it doesn't use."""
    return _from_pretrained(folder, trust_remote_code, device_map="meta")


def options_for_experts(config: Any) -> dict[str, str]:
    """Returns the options that let transformers run this model's experts.

    By default experts go through torch's grouped product, which takes only rows of a multiple of 16 bytes.
    """
    widths = [getattr(config, name, 0) for name in ("hidden_size", "intermediate_size", "moe_intermediate_size")]
    if any(isinstance(width, int) and width % 8 != 0 for width in widths):
        return {"experts_implementation": "eager"}
    return {}


def is_renamed(folder: Path) -> bool:
    """Tells whether any stored tensor gets another name when it is loaded.

    If so, transformers' original format is the one with the stored names, which a text-only config doesn't fit.
    """
    model_type = PreTrainedConfig.get_config_dict(folder)[0].get("model_type", "")
    return any(name != key for name, key in model_names(WeightSource.of_folder(folder).tensors, model_type).items())


def _from_pretrained(
    folder: Path, trust_remote_code: bool, as_trained: AsTrained | None = None, **options: Any
) -> tuple[Any, list[str]]:
    """Returns the model, and the names of the stored tensors that it doesn't use.

    Some quantised formats load, because transformers widens them or has their library. So the load is tried first, and
    the format is blamed only if it fails.
    """
    config = read_config(folder, trust_remote_code)
    with loading("weights"):
        stored = WeightSource.of_folder(folder).tensors
    names = model_names(stored, config.model_type)
    tensors = {name: stored[key] for name, key in names.items()}
    if as_trained and as_trained.with_tower:
        names = {unwrapped(key): key for key in stored}
    options["key_mapping"] = {f"^{re.escape(key)}$": name for name, key in names.items() if name != key} or None
    try:
        model, unused = _load(folder, config, trust_remote_code, options, as_trained)
        _refuse_unscaled(tensors, unused)
    except ModelError as error:
        if cause := _unreadable_form(folder, config, tensors):
            raise ModelError(cause) from error
        raise
    if hasattr(config, "juliagpt") and HEAD_BIAS in stored:
        head = model.get_output_embeddings()
        bias = torch.tensor(widened(stored[HEAD_BIAS].read())).to(head.weight)
        head.bias = torch.nn.Parameter(bias, requires_grad=False)
    if config.model_type in TEXT_MODELS:
        return model, []
    return model, [name for name in unused if is_for_text(name)]


def _load(
    folder: Path, config: Any, trust_remote_code: bool, options: dict[str, Any], as_trained: AsTrained | None
) -> tuple[Any, list[str]]:
    """Calls transformers' loader, and refuses missing or misshapen weights. Returns the model and the unused names."""
    output, settings, supplied, with_tower = as_trained or AsTrained(purpose_of(folder).output, {}, ())
    config = config if with_tower else served_part(config)
    model_class = transformers.AutoModelForImageTextToText if with_tower else _model_class(output, config)
    config.update(settings)
    text = config.get_text_config()
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    options |= options_for_experts(text)
    options["use_kernels"] = False  # by default, transformers may fetch and run kernels from the Hub
    options |= {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with loading("weights", _architecture(folder)):
        model, report = model_class.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, **options
        )
    missing = sorted(name for name in report["missing_keys"] if name not in supplied)
    unused = sorted(report["unexpected_keys"])
    if output != "logits":
        unused = [name for name in unused if not _TRAINING_HEADS.search(name)]
    if output not in ("logits", "labels"):
        missing = [name for name in missing if not _TRAINING_HEADS.search(name)]
    _refuse_incomplete(missing, sorted(entry for entry in report["mismatched_keys"] if entry[0] not in supplied))
    return model.eval().requires_grad_(False), unused


@contextmanager
def _without_mappings() -> Iterator[None]:
    """Has transformers read each tensor, where it would map the files and keep them mapped.

    Its own option for that, `disable_mmap`, holds each file in memory twice, and leaves a .bin file mapped.
    """
    with loading_lock:
        usual = modeling_utils.safe_open, modeling_utils.is_zipfile
        modeling_utils.safe_open = lambda *given, **options: safe_open(*given, **options | {"backend": "pread"})
        modeling_utils.is_zipfile = lambda _: False  # it maps only the .bin files that are archives
        try:
            yield
        finally:
            modeling_utils.safe_open, modeling_utils.is_zipfile = usual


def _model_class(output: Output, config: Any) -> Any:
    """Returns the automatic class for this output, or the class of an encoder that was saved without its decoder."""
    family = config.model_type
    if output == "hidden" and family in _ENCODER_HALVES:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        return getattr(module, _ENCODER_HALVES[family])
    return getattr(transformers, AUTO_CLASSES[output])


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)


def use_attention(hf_model: Any, name: str) -> None:
    """Switches the model to the attention of this name. A model whose attention can't be replaced keeps its own."""
    with loading("attention"):
        hf_model.set_attn_implementation(name)


def rope_boundary(config: Any) -> int | None:
    """Returns the length past which LongRoPE takes other frequencies, or None for any other model."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return settings["original_max_position_embeddings"] if settings.get("rope_type") == "longrope" else None


def _refuse_incomplete(missing: list[str], mismatched: list[tuple[str, Any, Any]]) -> None:
    """Raises if a weight is missing or has the wrong shape. transformers would fill it with random numbers."""
    if missing:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ModelError(f"The checkpoint is missing the weights {', '.join(missing[:3])}{more}. Save it again, whole.")
    if mismatched:
        name, stored, expected = mismatched[0]
        raise ModelError(
            f"The weight {name} has the shape {tuple(stored)}, but config.json implies {tuple(expected)}. "
            "Use the config that was saved with these weights."
        )


def _refuse_unscaled(tensors: dict[str, StoredTensor], unused: list[str]) -> None:
    """Raises if a quantised weight's scales went unused. transformers would take its codes for the weight itself."""
    codes = {name for name, tensor in tensors.items() if tensor.dtype not in FLOATS}.difference(unused)
    for name in unused:
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight in codes and quantised_format([name]):
            raise ModelError(f"The weight {weight} needs {name}, which transformers doesn't read.")


def _unreadable_form(folder: Path, config: Any, tensors: dict[str, StoredTensor]) -> str | None:
    """Says how the form in which these weights are stored keeps them from loading, and what to do about it."""
    if holds_lora(tensors):
        return (
            "The checkpoint is a whole peft model, whose LoRA isn't merged and whose scale isn't saved. "
            "Save the adapter with peft's `save_pretrained`, or the model after `merge_and_unload`."
        )
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "")
    form = _QUANTISERS.get(method, method) or quantised_format(tensors)
    if not form:
        return _MLX_ADVICE if _is_from_mlx(folder) else None
    if not quantised_format(tensors) and all(tensor.dtype in FLOATS for tensor in tensors.values()):
        return f"config.json calls the weights {form}, but they aren't quantised. Take its `quantization_config` out."
    return _quantised_advice(form)


def _quantised_advice(form: str) -> str:
    return (
        f"The weights are quantised in the {form} format, which Kobento doesn't read. Use the full-precision model "
        "that they were made from, or save a fine-tune as an adapter or merged in 16 bits. "
        "`--quantization int8` then makes it small."
    )


def _is_from_mlx(folder: Path) -> bool:
    """Tells whether MLX saved the weights.

    Most of its unquantised models load. Those with experts or convolutions have other names or shapes.
    """
    with loading("weights"):
        files = folder.glob("model*.safetensors")
        headers = [safe_open(file, "numpy", backend="pread").metadata() or {} for file in files]
    return any(header.get("format") == "mlx" for header in headers)
