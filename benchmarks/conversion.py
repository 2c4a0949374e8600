"""Measures the JLD2 converter, beside the least that it could do: copy the arrays to safetensors with h5py."""

import lzma
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from safetensors.numpy import save_file

from benchmarks.report import Figures, in_turns, print_figures
from kobento.converters.conversion import ImportOptions
from kobento.converters.juliagpt import convert
from tests.converters.rewrite import read_tree, write_tree


def _references(record: np.void) -> list[h5py.Reference]:
    """Returns the references to arrays that a record holds, at any depth."""
    references = []
    for name in record.dtype.names or ():
        value = record[name]
        if isinstance(value, h5py.Reference):
            references.append(value)
        else:
            references += _references(value)
    return references


def _copy_arrays(checkpoint: Path, folder: Path) -> None:
    with h5py.File(checkpoint) as file:
        arrays = {str(index): file[ref][()] for index, ref in enumerate(_references(file["model_state"][()]))}
    save_file(arrays, folder / "model.safetensors")


def _measure(work: Callable[[Path], object], _: int) -> Figures:
    """Runs the work twice, for its time and for its memory, because tracing the memory slows it."""
    with tempfile.TemporaryDirectory() as timed, tempfile.TemporaryDirectory() as traced:
        began = time.perf_counter()
        work(Path(timed))
        milliseconds = (time.perf_counter() - began) * 1e3
        tracemalloc.start()
        work(Path(traced))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {"ms": milliseconds, "peak MB": peak / 2**20}


def _widened(node: Any) -> Any:
    """Returns a tree of weights with the model's width grown from 384 to 942. Sizes below 384 stay."""
    if isinstance(node, dict):
        return {name: _widened(child) for name, child in node.items()}
    return np.resize(node, [size // 384 * 942 or size for size in node.shape]) if node.shape else node


def conversion(_: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        full = Path(scratch, "full.jld2")
        rng = np.random.default_rng(0)
        full.write_bytes(lzma.decompress(Path(__file__).with_name("full-size-zeros.jld2.xz").read_bytes()))
        with h5py.File(full, "r+") as file:
            for reference in _references(file["model_state"][()]):
                file[reference][...] = rng.normal(0, 0.02, file[reference].shape)
        tree = _widened(read_tree(full))
        tree["blocks"]["layers"] = {str(index + 1): tree["blocks"]["layers"]["1"] for index in range(10)}
        tenfold = write_tree(Path(scratch, "tenfold.jld2"), {"model_state": tree})
        contenders = {}
        for name, checkpoint in (("6 x 384", full), ("10 x 942", tenfold)):
            contenders[f"{name}, converted"] = partial(_measure, partial(convert, checkpoint, ImportOptions()))
            contenders[f"{name}, only copied"] = partial(_measure, partial(_copy_arrays, checkpoint))
        print_figures("Converting the full-size JuliaGPT", in_turns(contenders, rounds=5))
