"""Nests of arrays as Arrow columns. Each format says how it holds a single array."""

from collections.abc import Callable

import pyarrow as pa

from policyserve.nests import Array, Nest


def to_arrow(encode_leaf: Callable[..., pa.Array], nest: Nest, *others: Nest) -> pa.Array:
    """Dicts and tuples become structs; a tuple's fields are named by position.

    `encode_leaf` is given each leaf of `nest`, and the same leaf of each of `others`.
    """
    if not isinstance(nest, dict | tuple | list):
        return encode_leaf(nest, *others)
    keys = list(nest if isinstance(nest, dict) else range(len(nest)))
    arrays = [to_arrow(encode_leaf, nest[key], *(it[key] for it in others)) for key in keys]
    return pa.StructArray.from_arrays(arrays, [str(key) for key in keys])


def flat_lists(leaf: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(leaf.reshape(-1), leaf[0].size)
