"""Arrays nested in dicts and tuples, as observations and actions are.

Leaves are ordered as RLlib orders them: by sorted key. dm-tree does the same, but its checks cost
more than a small network's forward pass, and these run on the path of every action.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Nest: TypeAlias = Any

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def leaves(nest: Nest) -> list[Any]:
    if type(nest) is np.ndarray:
        return [nest]
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    elif not isinstance(nest, list | tuple):
        return [nest]
    return [leaf for part in nest for leaf in leaves(part)]


def named_leaves(nest: Nest, prefix: str) -> dict[str, Any]:
    """The leaves under dotted names, such as `observation.sensors.0`."""
    if not isinstance(nest, dict | list | tuple):
        return {prefix: nest}
    named: dict[str, Any] = {}
    for key in sorted(nest) if isinstance(nest, dict) else range(len(nest)):
        named |= named_leaves(nest[key], f"{prefix}.{key}")
    return named


def rebuild(template: Nest, flat: Sequence[Any]) -> Nest:
    """The inverse of `leaves`."""
    remaining = iter(flat)
    return map_leaves(lambda _: next(remaining), template)


def map_leaves(function: Callable[..., Any], *nests: Nest) -> Nest:
    first = nests[0]
    if isinstance(first, dict):
        mapped = {key: map_leaves(function, *[n[key] for n in nests]) for key in sorted(first)}
        return {key: mapped[key] for key in first}
    if isinstance(first, list | tuple):
        parts = [map_leaves(function, *group) for group in zip(*nests, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    return function(*nests)


def take(nest: Nest, rows: int | slice | Array) -> Nest:
    return nest[rows] if type(nest) is np.ndarray else map_leaves(lambda leaf: leaf[rows], nest)


def row_of(values: Nest, row: int) -> Any:
    """One row, with Python numbers where it holds scalars."""
    if type(values) is np.ndarray:
        return values.item(row) if values.ndim == 1 else values[row]
    return map_leaves(lambda leaf: row_of(np.asarray(leaf), row), values)


def stack(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.array(parts), *nests)


def as_objects(rows: Sequence[Any]) -> Array:
    """A batch of rows that differ in size."""
    return np.fromiter(rows, object, len(rows))


def concatenate(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.concatenate(parts), *nests)


def all_true(flags: Array) -> bool:
    """`all()` of booleans, without the microseconds that NumPy takes to set up a reduction."""
    return 0 not in flags.tobytes()


def integer_key(key: str) -> int | str:
    """The integer that JSON made this key of, if it can have been one."""
    return int(key) if _INTEGER.fullmatch(key) else key


def to_plain(nest: Nest) -> Any:
    """Lists, dicts and Python numbers, ready for JSON."""
    if isinstance(nest, np.ndarray | np.generic):
        return to_plain(nest.tolist()) if nest.dtype.hasobject else nest.tolist()
    if isinstance(nest, dict):
        return {str(key): to_plain(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [to_plain(value) for value in nest]
    return nest
