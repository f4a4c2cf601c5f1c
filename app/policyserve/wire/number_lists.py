"""Nested lists of numbers as arrays, at a cost that the expected shape bounds.

`np.asarray` alone has no such bound: one long string among numbers widens them all to its length.
"""

from collections.abc import Sequence
from itertools import chain
from operator import indexOf
from typing import Any

import numpy as np

from policyserve.nests import Array

Shape = tuple[int, ...]

_LISTS = frozenset((list, tuple))
_NUMBERS = frozenset((int, float, bool))
_NEVER_NUMBERS = frozenset((str, bytes, dict, type(None)))
_MAX_DIMENSIONS = 64


class NotNumbersError(Exception):
    """Its argument is the first item that is no number of up to 64 bits."""


def to_array(value: Any, shape: Shape) -> tuple[Array | None, Shape]:
    """The array, if the value has this shape, and the shape that it has.

    Raises NotNumbersError, or whatever NumPy raises for what is not regular.
    """
    if type(value) is np.ndarray:
        array = value
    else:
        outer, items, kinds = _flatten(value, shape)
        is_flat = kinds <= _NUMBERS
        if not is_flat:
            _check_mixed(items, kinds, shape[len(outer) :])
        found = outer if is_flat else (*outer, *np.shape(items[0]))
        if found != shape:
            return None, found
        array = np.array(items).reshape(shape)
        if array.dtype.kind not in "fiub":
            raise NotNumbersError(max(items, key=abs) if is_flat else items[0])
    if array.dtype.kind not in "fiub":
        raise NotNumbersError(value)
    return array if array.shape == shape else None, array.shape


def stack_numbers(rows: Sequence[Any], shape: Shape, as_floats: bool) -> Array | None:
    """Rows of this shape as one array, unless one row would change the type of another."""
    shape = (len(rows), *shape)
    try:
        outer, items, kinds = _flatten(rows, shape)
    except ValueError:
        return None
    if kinds == {np.ndarray} and len(outer) == 1:
        alike = len({item.dtype for item in items}) == 1
        return np.array(items) if alike and {it.shape for it in items} == {shape[1:]} else None
    if outer != shape or not kinds <= _NUMBERS:
        return None
    array = np.array(items).reshape(shape)
    if kinds == {bool} or (bool not in kinds and (as_floats or array.dtype.kind == "i")):
        return array
    return None


def _flatten(value: Any, expected: Shape) -> tuple[Shape, Sequence[Any], set[type]]:
    """The shape of the outer levels that are all lists, the items below them, and their types."""
    shape: Shape = ()
    items: Sequence[Any] = [value]
    while (kinds := set(map(type, items))) and kinds <= _LISTS:
        sizes = set(map(len, items))
        if len(sizes) > 1 or len(shape) == _MAX_DIMENSIONS:
            raise ValueError("not regular")
        shape = (*shape, *sizes)
        if shape != expected[: len(shape)]:  # then one branch is enough to name the shape
            items = items[0][:1]
        else:
            items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return shape, items, kinds


def _check_mixed(items: Sequence[Any], kinds: set[type], shape: Shape) -> None:
    """Arrays, tensors and NumPy's scalars may stand in for lists and numbers."""
    if wrong := kinds & _NEVER_NUMBERS:
        raise NotNumbersError(items[min(indexOf(map(type, items), kind) for kind in wrong)])
    if kinds & _LISTS:
        lists = [item for item in items if type(item) in _LISTS]
        if to_array(lists, (len(lists), *shape))[0] is None:
            raise ValueError("not regular")
