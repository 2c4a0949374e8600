"""This module says how the CPU back end holds each of a model's matrices."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from kobento.runners.models.config import MLP, Attention, Experts, Linear, ModelConfig
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import Weight, WeightSource

AS_STORED = "gguf"  # the precision of a GGUF file whose tensors each keep their own type
_FLOATS = {"F16": "float16", "BF16": "bfloat16"}
# The codings of the int4 precision, by their bits. Some weights get more than 4.
INT4_CODINGS = {bits: Coding(bits, 32, factor_bytes=1, rotated=True) for bits in (4, 5, 6)}


def storage_of(config: ModelConfig, source: WeightSource, dtype: str, precision: str) -> dict[Weight, Storage]:
    """Returns how each matrix is to be held. A weight that is not listed stays in `dtype`.

    `precision` is a name in DTYPES, int4 or AS_STORED.
    """
    weights = [config.embedding.table, *(linear.weight for linear in linears_in(config) if not linear.sensitive)]
    if precision == "int4":
        bits = dict(_more_bits(config))
        return {weight: INT4_CODINGS[bits.get(weight, 4)] for weight in weights}
    if precision != AS_STORED:
        return dict.fromkeys(weights, precision)
    storage = {weight: _as_stored(source, weight) for weight in weights}
    for layer in config.layers:
        if not isinstance(layer.mlp, Experts):
            continue
        for mlp in layer.mlp.experts:
            # An expert's gate and up projection are held as one matrix, so they need the same storage.
            if mlp.gate and storage[mlp.gate.weight] != storage[mlp.up.weight]:
                storage[mlp.gate.weight] = storage[mlp.up.weight] = "bfloat16"
    return storage


def _as_stored(source: WeightSource, weight: Weight) -> Storage:
    """Returns the storage that keeps a weight as its file has it, or bfloat16 if no coding holds its type."""
    tensor = source.tensors[weight.name]
    if tensor.decoder:
        return tensor.decoder.coding or "bfloat16"
    return _FLOATS.get(tensor.dtype, "float32")


def _more_bits(config: ModelConfig) -> Iterator[tuple[Weight, int]]:
    """Yields the weights that get more than 4 bits in int4, each with its number of bits.

    They are those in which a bit lowers the KL divergence most, as measured on SmolLM2.
    """
    yield config.embedding.table, 5
    for linear in linears_in(config.head):
        yield linear.weight, 5
    count = len(config.layers)
    for index, layer in enumerate(config.layers):
        is_middle_layer = count / 12 <= index < count * 5 / 6
        if not is_middle_layer:
            for linear in linears_in(layer.mlp):
                yield linear.weight, 5
        mlps = [layer.mlp] if isinstance(layer.mlp, MLP) else layer.mlp.experts
        for mlp in mlps:
            yield mlp.output.weight, 5
        if isinstance(layer.mixer, Attention):
            # The values get 6 bits, and so do the keys if they have fewer heads than the queries.
            keys_and_values = layer.mixer.qkv[1:]
            has_fewer_keys = layer.mixer.kv_heads < layer.mixer.heads
            favoured = keys_and_values if has_fewer_keys else keys_and_values[1:]
            for linear in favoured:
                yield linear.weight, 6


def linears_in(part: object, routed: bool = True) -> Iterator[Linear]:
    """Yields every Linear in a ModelConfig, or in a part of one.

    Without `routed`, it leaves out those of the experts that a router chooses among.
    """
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
