"""Writes variants of a real checkpoint in the other ways that JLD2 stores things."""

import h5py
import numpy as np

from kobento.converters.jld2 import open_jld2


def read_tree(file, key="model_state"):
    def convert(node):
        if node.shape is not None:
            return node.read()
        return {name: convert(child) for name, child in node.children.items()} or node._value

    with open_jld2(file) as root:
        return convert(root.children[key])


def write_tree(file, entries, *, by_reference=False, dtype=np.float32, **filters):
    """With `by_reference`, sub-layers are references, as when the whole struct is saved."""
    with h5py.File(file, "w", userblock_size=512) as out:

        def stored(value):
            name = f"_types/{len(out.require_group('_types'))}"  # JLD2 leaves these unnamed
            if callable(value):
                return value(out, name).ref
            if isinstance(value, np.ndarray) and value.shape:
                return out.create_dataset(name, data=value.astype(dtype), **filters).ref
            return out.create_dataset(name, data=value).ref

        def record(value):
            if not isinstance(value, dict):
                inline = isinstance(value, np.generic | int | float)
                return np.array(value) if inline else np.array(stored(value), h5py.ref_dtype)
            fields = {name: record(child) for name, child in value.items()}
            if by_reference:
                fields = {k: np.array(stored(v), h5py.ref_dtype) if v.dtype.names else v for k, v in fields.items()}
            result = np.empty((), [(name, field.dtype) for name, field in fields.items()])
            for name, field in fields.items():
                result[name] = field
            return result

        for key, value in entries.items():
            out[key] = record(value)
    with open(file, "r+b") as header:
        header.write(b"HDF5-based Julia Data Format, version 0.2.0\0")
    return file
