"""A rule's attributes as bytes for a state token, and back with their types. It runs no code."""

from collections import deque
from typing import Any

import numpy as np

from policyserve.wire.packing import pack, unpack

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {it.__name__: it for it in (list, tuple, set, frozenset)}


def encode(value: Any) -> bytes:
    """Raises TypeError or OverflowError for what would not come back as it is."""
    return pack(_tagged(value))


def decode(data: bytes) -> Any:
    return _untagged(unpack(data))


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_tagged, value)]
    if kind is dict:
        return ["dict", *(_tagged(part) for pair in value.items() for part in pair)]
    if kind is deque:
        return ["deque", value.maxlen, *map(_tagged, value)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return [value.dtype.str, value.shape if kind is np.ndarray else None, value.tobytes()]
    raise TypeError(kind.__name__)


def _untagged(value: Any) -> Any:
    if type(value) is not list:
        return value
    kind, *items = value
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(_untagged, items))
    if kind == "dict":
        return dict(zip(map(_untagged, items[::2]), map(_untagged, items[1::2]), strict=True))
    if kind == "deque":
        return deque(map(_untagged, items[1:]), items[0])
    shape, data = items
    numbers = np.frombuffer(data, kind).copy()  # NumPy makes no objects from bytes
    return numbers[0] if shape is None else numbers.reshape(shape)
