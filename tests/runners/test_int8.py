"""The rotation before int8 and int4 products, and the integer arithmetic at its extremes."""

import numpy as np
import pytest
import torch

from kobento.runners.base import Chunk, StepLimits
from kobento.runners.batch import TOKENS, BatchBuffer
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.ops.hadamard import padded, rotated_weights
from kobento.runners.cpu.packing.fitting import fitted
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.cpu.tiles.quantising import GROUP, WEIGHT_ZERO
from kobento.runners.models.config import Linear
from kobento.runners.models.storage import INT4_CODINGS
from kobento.runners.native.narrow import HAS_INT8_DOT
from kobento.runners.weights.source import Weight, WeightSource
from tests.runners.dequantising import levels_of

WIDTHS = [7, 64, 576, 1536, 2432]


def extremes(width):
    """Rows that are, once rotated, as long as can be in each way that a sum could overflow."""
    index = torch.arange(width)
    runs = [(index // length % 2 * 2 - 1) for length in (1, 2, 4, 16, width)]
    lone = [index < count for count in (1, 2, 4, 8, 16)] + [(index < 16) & (index % 4 < 2), index % 4 == 0]
    rows = torch.stack([row.float() for row in runs + lone])
    return torch.cat([rows, -rows, torch.randn(5, width, generator=torch.Generator().manual_seed(0))])


@pytest.mark.parametrize("width", WIDTHS)
def test_the_rotation_keeps_products_and_undoes_itself(width):
    rows = extremes(padded(width))
    rotated = torch.tensor(rotated_weights(rows.numpy()))
    torch.testing.assert_close(rotated @ rotated.T, rows @ rows.T, rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(torch.tensor(rotated_weights(rotated.numpy())), rows, rtol=0, atol=1e-4)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.every_cpu
def test_int8_products_never_overflow_and_equal_integer_arithmetic(width):
    count = padded(width)
    rows = torch.tensor(rotated_weights(extremes(count).numpy())[:, :width])
    weight, buffer = Weight("w", tuple(rows.shape)), BatchBuffer(StepLimits(), 1, 64, 4)
    build = Builder(WeightSource.of_arrays({"w": rows.numpy()}), "float32", {weight: "int8"}, None, buffer, 64, 1)
    source = build.buffer("source", width)
    source.as_array()[: len(rows)] = rows
    target, operations = build.project(source, [Linear(weight)]).rows, build.operations()
    buffer.fill([Chunk(sequence_id=0, tokens=[0] * len(rows), start=0, blocks=[0, 1, 2, 3], outputs=0)])
    ThreadPool(1).run(AssembledProgram(operations, buffer.batch))

    def taken(buffer_rows):
        return buffer_rows.data.reshape(-1, buffer_rows.stride)[: buffer.batch.counts[TOKENS]]

    product = operations[-1][0]
    encoded, (words, scales, panels, lines, *_) = taken(product.source), product.matrix
    places = np.arange(count) + (0 if HAS_INT8_DOT else np.arange(count) // GROUP * 4)  # past each group's offsets
    inputs = encoded.view(np.int8)[:, places].astype(np.int64)
    weights = words.reshape(2 * panels, lines, -1).transpose(0, 2, 1).copy().view(np.uint8).reshape(-1, count)
    exact = inputs @ (weights.astype(np.int64) - WEIGHT_ZERO).T * encoded[:, count, None] * scales
    got, lengths = taken(target)[:, : len(rows)], rows.norm(dim=1).numpy()
    assert (np.abs(got - exact[:, : len(rows)]) <= 1e-5 * np.outer(lengths, lengths)).all()
    assert (np.abs(got - (rows @ rows.T).numpy()) <= 0.02 * np.outer(lengths, lengths)).all()


def awkward_weights(width):
    """Returns 64 rows: the extremes, a row of zeros, and Gaussian ones that are shifted further and further from 0."""
    noise = np.random.default_rng(0).standard_normal((34, width))
    return np.vstack([extremes(width), np.zeros(width), noise + np.linspace(-8, 8, 34)[:, None]]).astype(np.float32)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_int4_levels_keep_the_limits_of_int8_and_follow_any_values(bits):
    values = awkward_weights(576)
    units, scales = fitted(values, bits)
    levels = levels_of(units, bits)
    assert np.abs(levels).max() <= 127
    assert np.square(levels).reshape(-1, 4, 2, 2).sum(axis=(1, 3)).max() < 2**15
    errors = np.sqrt(np.square(levels * scales[:, None] - values).mean(axis=1))
    half_steps = np.abs(values).max(axis=1) / (2**bits - 1)  # of one grid over the whole row, around zero
    assert (errors <= half_steps).all()


@pytest.mark.parametrize("width", [64, 1216])  # less than a line of grids, and more than one unpacked block
@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.every_cpu
def test_int4_products_equal_integer_arithmetic_however_many_rows_there_are(bits, width):
    weights = rotated_weights(awkward_weights(width))
    weight, buffer = Weight("w", weights.shape), BatchBuffer(StepLimits(), 1, 64, 4)
    storage = {weight: INT4_CODINGS[bits]}
    build = Builder(WeightSource.of_arrays({"w": weights}), "float32", storage, None, buffer, 64, 1)
    source = build.buffer("source", width)
    source.as_array()[:256] = np.resize(weights[:-1], (256, width))
    target, operations = build.project(source, [Linear(weight)]).as_array(), build.operations()
    program, pool = AssembledProgram(operations, buffer.batch), ThreadPool(1)

    def products(rows):
        target[:] = np.nan
        buffer.batch.counts[TOKENS] = rows
        pool.run(program)
        assert np.isnan(target[rows:]).all()
        return target[:rows].copy()

    got = products(256)
    for rows in (*range(1, 20), 37, 128, 129, 133):
        assert np.array_equal(products(rows), got[:rows])

    encoded = operations[-1][0].source
    encoded = encoded.data.reshape(-1, encoded.stride)[:256]
    places = np.arange(width) + (0 if HAS_INT8_DOT else np.arange(width) // GROUP * 4)
    units, scales = fitted(rotated_weights(weights), bits)
    exact = encoded.view(np.int8)[:, places] @ levels_of(units, bits).T * encoded[:, width, None] * scales
    lengths = np.linalg.norm(weights, axis=1)
    assert (np.abs(got - exact) <= 1e-5 * np.outer(np.resize(lengths[:-1], 256), lengths)).all()
