"""Observations and actions as Arrow columns, and back."""

import io
import math
from typing import Any

import numpy as np
import pyarrow as pa

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.rollouts.datasets.arrow import to_arrow
from policyserve.spaces import Space

LARGE_ARRAY = 4096
"""From this many numbers on, an array is held as the bytes of an `.npy` file. Parquet and Arrow
handle a list number by number, which for an image takes thirty times as long."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def to_column(nest: Nest) -> pa.Array:
    return to_arrow(_encode_leaf, nest)


def _encode_leaf(leaf: Array) -> pa.Array:
    """A small array is a flat list: a tensor type could not be null, as most final ones are."""
    if leaf.ndim == 1:
        return pa.array(leaf)
    if (size := math.prod(leaf.shape[1:])) < LARGE_ARRAY:
        return pa.LargeListArray.from_arrays(np.arange(len(leaf) + 1) * size, leaf.reshape(-1))
    sink, offsets = io.BytesIO(), [0]
    for row in leaf:
        np.save(sink, row, allow_pickle=False)
        offsets.append(sink.tell())
    buffers = [None, pa.py_buffer(np.array(offsets, np.int64)), pa.py_buffer(sink.getvalue())]
    return pa.Array.from_buffers(pa.large_binary(), len(leaf), buffers)


def from_column(column: pa.Array | pa.ChunkedArray, space: Space) -> Nest:
    """The inverse, for a column with no nulls. It also takes a large array as a flat list."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return _shaped(column, spaces.structure(space))


def _shaped(column: pa.Array, structure: Nest) -> Nest:
    if isinstance(structure, dict):
        return {key: _shaped(column.field(str(key)), part) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple(_shaped(column.field(str(i)), part) for i, part in enumerate(structure))
    if pa.types.is_large_binary(column.type):
        values = np.array([np.load(io.BytesIO(row.as_py())) for row in column])
    else:
        flat = column.flatten() if pa.types.is_large_list(column.type) else column
        values = flat.to_numpy(zero_copy_only=False)
    return values.reshape(len(column), *structure.shape)


def spread(values: pa.Array, present: Array) -> pa.Array:
    """The values in turn where `present` holds, and null elsewhere."""
    if present.all():
        return values
    return values.take(pa.array(present.cumsum() - 1, mask=~present))


def digests(column: pa.ChunkedArray, space: Space) -> pa.Array:
    """A number for each member, or null. Equal ones have the same, whatever their dtype was."""
    if not (count := len(column) - column.null_count):
        return pa.nulls(len(column), pa.uint64())
    parts = nests.leaves(spaces.structure(space))
    leaves = nests.leaves(from_column(column.drop_null(), space))
    rows = [
        it.astype(part.dtype).reshape(count, -1) for part, it in zip(parts, leaves, strict=True)
    ]
    bits = (np.concatenate(rows, axis=1, dtype=np.float64) + 0.0).view(np.uint64)  # -0.0 is 0.0
    bits += np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * _MIXER
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * _MIXER
    return spread(pa.array(bits.sum(axis=1)), np.asarray(column.is_valid()))


def array_sizes(space: Space) -> list[int]:
    """How many numbers each array of a member has."""
    return [math.prod(leaf.shape or ()) for leaf in nests.leaves(spaces.structure(space))]


def plain_rows(column: pa.ChunkedArray, space: Space) -> list[Any]:
    """Observations or actions as `plain` gives them, and None for null."""
    nest, present = from_column(column.drop_null(), space), np.asarray(column.is_valid())
    return [
        plain(nests.take(nest, row)) if is_there else None
        for is_there, row in zip(present, present.cumsum() - 1, strict=True)
    ]


def plain(member: Nest) -> Any:
    """Ready for JSON, but a large array stays one: as lists, an image is thirty times as big."""
    if isinstance(member, dict):
        return {str(key): plain(part) for key, part in member.items()}
    if isinstance(member, list | tuple):
        return [plain(part) for part in member]
    return member if np.size(member) >= LARGE_ARRAY else nests.to_plain(member)
