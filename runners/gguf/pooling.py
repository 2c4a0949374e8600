"""This module reads how an embedding model's GGUF file makes one vector of a text's rows."""

from gguf import PoolingType

from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf.keys import Keys
from kobento.runners.pooling.pipeline import Dense, Pipeline, Step, identity, normalised
from kobento.runners.weights.floats import widened
from kobento.runners.weights.source import Weight, WeightSource

ENCODERS = ("bert", "gemma-embedding", "nomic-bert")  # by general.architecture

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_DENSE_MODULES = ("dense_2", "dense_3")  # EmbeddingGemma's, in order


def take_pipeline(keys: Keys) -> Pipeline:
    """Returns the file's pipeline, and takes its tensors out from among the transformer's.

    Only Ollama's files say whether to normalise. llama-server does so for every model, and that is the default here.
    """
    pooling = keys.get("pooling_type")
    if pooling == PoolingType.RANK or any(name.startswith("cls.") for name in keys.tensors):
        raise UnsuitableRunner("it is a reranker or a classifier")
    if pooling not in _MODES:
        raise UnsuitableRunner("it doesn't say how its tokens are pooled")
    modules = ["Transformer", "Pooling"]
    steps: list[Step] = []
    for module in _DENSE_MODULES:
        for size in ("in", "out"):
            keys.get(f"{module}_feat_{size}")  # only marks the key as taken, since the tensor shows the size
        name = f"{module}.weight"
        if name in keys.tensors:
            source = WeightSource({name: keys.tensors.pop(name)})
            weight = Weight(name, source.tensors[name].shape)
            if problem := source.mismatch(weight):
                raise UnsuitableRunner(problem)
            modules.append("Dense")
            steps.append(Dense(widened(source[weight]), bias=0, activation=identity))
    if keys.get("normalize_embeddings", True):
        modules.append("Normalize")
        steps.append(normalised)
    return Pipeline(modules=tuple(modules), pooling=(_MODES[pooling],), steps=tuple(steps))
