"""How the CPU back end holds each of a model's matrices."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from kobento.runners.models.config import MLP, Attention, Experts, Linear, ModelConfig
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import Weight, WeightSource

AS_STORED = "gguf"  # the precision of a GGUF file whose tensors each keep their own type
_FLOATS = {"F16": "float16", "BF16": "bfloat16"}
_INT4 = {bits: Coding(bits, 16 if bits == 6 else 32, factor_bytes=1, rotated=True) for bits in (4, 5, 6)}


def storage_of(config: ModelConfig, source: WeightSource, dtype: str, precision: str) -> dict[Weight, Storage]:
    """`precision` is a name in DTYPES, int4 or AS_STORED. A weight that is not listed stays in `dtype`."""
    weights = [config.embedding.table, *(linear.weight for linear in linears_in(config) if not linear.sensitive)]
    if precision == "int4":
        extra = dict(_more_bits(config))
        return {weight: _INT4[extra.get(weight, 4)] for weight in weights}
    if precision != AS_STORED:
        return dict.fromkeys(weights, precision)
    storage = {weight: _as_stored(source, weight) for weight in weights}
    for mlp in (mlp for layer in config.layers if isinstance(layer.mlp, Experts) for mlp in layer.mlp.experts):
        if mlp.gate and storage[mlp.gate.weight] != storage[mlp.up.weight]:  # they are one matrix
            storage[mlp.gate.weight] = storage[mlp.up.weight] = "bfloat16"
    return storage


def _as_stored(source: WeightSource, weight: Weight) -> Storage:
    tensor = source.tensors[weight.name]
    if tensor.decoder:
        return tensor.decoder.coding or "bfloat16"
    return _FLOATS.get(tensor.dtype, "float32")


def _more_bits(config: ModelConfig) -> Iterator[tuple[Weight, int]]:
    """Those in which a bit lowers the KL divergence most, as measured on SmolLM2."""
    yield from ((weight, 5) for weight in (config.embedding.table, *(end.weight for end in linears_in(config.head))))
    count = len(config.layers)
    for index, layer in enumerate(config.layers):
        mlps = [layer.mlp] if isinstance(layer.mlp, MLP) else layer.mlp.experts
        if not count / 12 <= index < count * 5 / 6:
            yield from ((linear.weight, 5) for linear in linears_in(layer.mlp))
        yield from ((mlp.output.weight, 5) for mlp in mlps)
        if isinstance(layer.mixer, Attention):
            are_keys_few = layer.mixer.kv_heads < layer.mixer.heads
            yield from ((linear.weight, 6) for linear in layer.mixer.qkv[1 if are_keys_few else 2 :])


def linears_in(part: object, routed: bool = True) -> Iterator[Linear]:
    """Without `routed`, it leaves out those of the experts that a router chooses among."""
    if isinstance(part, Linear):
        yield part
    elif isinstance(part, Experts) and not routed:
        yield from linears_in((part.router, part.shared))
    elif is_dataclass(part):
        for field in fields(part):
            yield from linears_in(getattr(part, field.name), routed)
    elif isinstance(part, tuple):
        for item in filter(is_dataclass, part):
            yield from linears_in(item, routed)
