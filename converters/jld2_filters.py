"""This module reads the arrays that JLD2 has compressed in a way that HDF5 itself doesn't know.

HDF5 cuts such an array into chunks of one shape, and passes each through a list of filters. It hands the stored chunks
out as they are, so the filters can be undone here, with no plugin.
"""

import bz2
import math
import sys
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from kobento.errors import ModelError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# By the numbers that the HDF Group has given these filters.
_DECOMPRESSORS: dict[int, Any] = {307: bz2.BZ2Decompressor, 32015: zstd.ZstdDecompressor}
_FIRST_PLUGIN = 256  # lower numbers are for HDF5's own filters, such as deflate and shuffle


class _Filter(NamedTuple):
    number: int
    flags: int
    parameters: tuple[int, ...]
    name: bytes


def values_of(dataset: h5py.Dataset) -> Any:
    """Returns all of a dataset's values. Raises ValueError or one of h5py's errors if they are damaged."""
    properties = dataset.id.get_create_plist()
    filters = [_Filter(*properties.get_filter(index)) for index in range(properties.get_nfilters())]
    if not dataset.size or all(each.number < _FIRST_PLUGIN for each in filters):
        return dataset[()]
    values = np.empty(dataset.shape, dataset.dtype)
    for place in dataset.iter_chunks():
        chunk = _read_chunk(dataset, tuple(span.start for span in place), filters)
        inside = tuple(slice(span.stop - span.start) for span in place)  # a chunk at an edge is stored whole
        values[place] = chunk[inside]
    return values


def _read_chunk(dataset: h5py.Dataset, corner: tuple[int, ...], filters: list[_Filter]) -> NDArray[Any]:
    value_bytes = dataset.dtype.itemsize
    skipped, content = dataset.id.read_direct_chunk(corner)  # `skipped` has a bit for each filter
    for index, applied in reversed(list(enumerate(filters))):
        if skipped & (1 << index):
            continue
        if applied.number == h5py.h5z.FILTER_SHUFFLE:  # it stores every value's first byte, then every second, ...
            content = np.frombuffer(content, np.uint8).reshape(value_bytes, -1).T.tobytes()
        else:
            content = _decompressed(content, applied, size=math.prod(dataset.chunks) * value_bytes)
    return np.frombuffer(content, dataset.dtype).reshape(dataset.chunks)


def _decompressed(content: bytes, applied: _Filter, size: int) -> bytes:
    """Returns the `size` bytes that the content stands for. It stops early at content that stands for more."""
    if applied.number not in _DECOMPRESSORS:
        name = applied.name.decode(errors="replace")
        raise ModelError(
            f"The checkpoint is compressed with HDF5's filter {applied.number} ({name!r:.40}), which Kobento doesn't "
            "read. Save it with zstd, deflate or bzip2, or without compression."
        )
    decompressor = _DECOMPRESSORS[applied.number]()
    try:
        content = decompressor.decompress(content, max_length=size + 1)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error
    if len(content) != size or not decompressor.eof:
        raise ValueError("a compressed array is not of its declared size")
    return content
