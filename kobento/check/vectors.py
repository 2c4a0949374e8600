"""This module compares an embedding model, a reranker or a classifier with transformers in float32."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from kobento.check.findings import Checkup, Finding
from kobento.check.quantising import BUILT_IN_TEXT
from kobento.check.training_data import Example
from kobento.engine.errors import RequestError
from kobento.engine.inputs.texts import TextProcessor
from kobento.engine.models.model import Model, load_model
from kobento.engine.offline import Answer, OfflineEngine
from kobento.engine.requests import PoolingRequest, TextInput
from kobento.engine.specs import ModelSpec
from kobento.runners.base import Chunk, RunnerOptions
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.hf.whole import WholeRunner
from kobento.runners.loading.plan import QUANTISED, plan_load
from kobento.runners.selection import parity
from kobento.runners.selection.streamed import hf_model_of
from kobento.runners.weights.floats import Array

MOST_TEXTS = 64
_QUERY = "What is this text about?"


def examine_vectors(model: Model, checkup: Checkup, examples: list[Example], unquantised: RunnerOptions) -> None:
    """Adds a pooled model's facts and findings to the checkup, from the examples' texts or else the built-in ones."""
    pipeline = model.plan.checkpoint.pipeline
    assert pipeline
    texts = list(_texts(examples))[:MOST_TEXTS]
    inputs: list[TextInput] = [(_QUERY, text) if model.kind == "reranking" else text for text in texts]
    request = PoolingRequest(model.kind, inputs, truncate=True)
    expected = _from_transformers(model, request)
    vectors, speed = _timed(model, request)
    about: dict[str, Any] = {"modules": ", ".join(pipeline.modules), "prompts": ", ".join(pipeline.prompts)}
    if model.kind == "embedding":
        about |= {"pooling": ", ".join(pipeline.pooling), "dimensions": vectors.shape[1]}
    elif model.kind == "classification":
        about["labels"] = ", ".join(pipeline.labels)
    checkup.facts |= {name: value for name, value in about.items() if value} | {"texts_per_second": speed}

    error = parity.relative_error(vectors, expected)
    tolerance = parity.TOLERANCES[model.selected.precision]
    message = f"On {len(texts)} texts, they differ from plain transformers in float32 by {error:.1e}"
    message += f" (allowed: {tolerance:g}). {_agreement(model, vectors, expected)}"
    checkup.findings.append(Finding("outputs", "ok" if error <= tolerance else "problem", message.strip()))
    checkup.findings += [Finding("pooling", "warning", note) for note in model.plan.notes]
    if model.plan.options.weights in QUANTISED:
        checkup.findings.append(_without_quantising(model, request, unquantised))


def _texts(examples: list[Example]) -> Iterator[str]:
    for example in examples:
        yield "\n".join(message["content"] for message in example.chat.messages) if example.chat else example.text
    if not examples:
        yield from filter(str.strip, BUILT_IN_TEXT.read_text(encoding="utf-8").split("\n\n"))


def _from_transformers(model: Model, request: PoolingRequest) -> Array:
    if model.plan.checkpoint.gguf:
        hf_model = hf_model_of(model.plan, streamed=False, dtype="float32")
    else:
        hf_model = load_hf_model(model.plan.path, "float32", model.plan.options.trust_remote_code)
    runner = WholeRunner(hf_model, model.processor.context, "cpu")
    vectors = []
    assert isinstance(model.processor, TextProcessor)
    for text in model.processor.prepare(request).unfinished:
        tokens = text.sequence.tokens
        chunk = Chunk(sequence_id=0, tokens=tokens, start=0, blocks=[], outputs=len(tokens), types=text.sequence.types)
        vectors.append(text.pool(runner.forward([chunk])))
    return np.array(vectors)


def _timed(model: Model, request: PoolingRequest) -> tuple[Array, float]:
    """Returns the vectors and the texts per second of a second run, as the first also reads weights from disk."""
    with closing(OfflineEngine(model)) as engine:
        list(engine.run([(0, request)]))
        model.engine.call(model.core.forget_prefixes)
        start = time.perf_counter()
        events = list(engine.run([(0, request)]))
    _, answer = events[-1]
    if isinstance(answer, RequestError):
        raise answer
    assert isinstance(answer, Answer)
    speed = round(len(answer.choices) / (time.perf_counter() - start), 1)
    return np.array([choice.vector for choice in answer.choices]), speed


def _agreement(model: Model, vectors: Array, expected: Array) -> str:
    """Returns a sentence on how close embeddings are or how many labels agree, and none for a single score."""
    if model.kind == "embedding":
        lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
        cosines = (vectors * expected).sum(axis=1) / lengths
        return f"Their cosine with those is {cosines.mean():.5f} on average, and at least {cosines.min():.5f}."
    same = (vectors.argmax(axis=1) == expected.argmax(axis=1)).mean()
    return f"{same:.1%} get the same label." if vectors.shape[1] > 1 else ""


def _without_quantising(model: Model, request: PoolingRequest, options: RunnerOptions) -> Finding:
    """Returns a finding with the model's size and speed when it is not quantised."""
    if model.selected.precision not in QUANTISED:
        message = f"It is served in {model.facts()['dtype']}. Only the fused runner on a CPU quantises."
        return Finding("quantising", "warning", message)
    plan = plan_load(model.plan.path, options)
    _, speed = _timed(load_model(plan, ModelSpec("model", "")), request)
    megabytes = plan.weight_bytes() / 2**20
    message = f"Without it, the weights take {megabytes:.1f} MB, and it computes {speed} texts a second."
    return Finding("quantising", "ok", message)
