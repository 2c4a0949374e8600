"""This module recognises, by their files' names, weights that are saved in a form that Kobento doesn't read."""

from collections.abc import Collection
from fnmatch import fnmatch

from kobento.errors import ModelError

_USE_THE_ORIGINAL = "Use the full-precision Hugging Face model that they were made from."

# Each entry has the form's name in a message, the patterns of its files, and the advice for the user.
_FORMS = (
    (
        "an MLX adapter",
        ("adapters.safetensors", "*_adapters.safetensors", "adapters.npz"),
        "Merge it with `mlx_lm.fuse --dequantize`, and serve the folder that this writes.",
    ),
    ("in MLX's format", ("weights.npz", "weights.*safetensors"), _USE_THE_ORIGINAL),
    ("in the GPTQ format", ("gptq_model*", "quantize_config.json"), _USE_THE_ORIGINAL),
    ("in the AWQ format", ("awq_model*", "quant_config.json"), _USE_THE_ORIGINAL),
    ("in the EXL2 format", ("output.safetensors", "output-*.safetensors"), _USE_THE_ORIGINAL),
    ("in the HQQ format", ("qmodel.pt",), _USE_THE_ORIGINAL),
    ("in the ONNX or OpenVINO format", ("*.onnx", "openvino_model.bin"), _USE_THE_ORIGINAL),
    ("FSDP's shards", ("*.distcp",), "Join them with `accelerate merge-weights`."),
    ("DeepSpeed's shards", ("*_model_states.pt",), "Join them with the zero_to_fp32.py beside them."),
)


def refuse_foreign_weights(names: Collection[str]) -> None:
    """Raises ModelError, with advice, if one of these files holds weights in a known foreign form.

    It is for a folder or repo that has no weights that can be read.
    """
    for form, patterns, advice in _FORMS:
        for name in sorted(names):
            if any(fnmatch(name.rpartition("/")[2], pattern) for pattern in patterns):
                raise ModelError(f"The weights are {form} ({name}), which Kobento doesn't read. {advice}")
