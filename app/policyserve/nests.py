"""Arrays nested in dicts and tuples, as observations and actions are.

Leaves are ordered as RLlib orders them: by sorted key. Most nests are one bare array and sit on
the path of every action, so that case never reaches dm-tree.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tree
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Nest: TypeAlias = Any


def leaves(nest: Nest) -> list[Any]:
    return [nest] if type(nest) is np.ndarray else tree.flatten(nest)


def named_leaves(nest: Nest, prefix: str) -> dict[str, Any]:
    """The leaves under dotted names, such as `observation.sensors.0`."""
    return {
        ".".join([prefix, *map(str, path)]): leaf for path, leaf in tree.flatten_with_path(nest)
    }


def rebuild(template: Nest, flat: Sequence[Any]) -> Nest:
    return flat[0] if type(template) is np.ndarray else tree.unflatten_as(template, flat)


def map_leaves(function: Callable[..., Any], *nests: Nest) -> Nest:
    if type(nests[0]) is np.ndarray:
        return function(*nests)
    return tree.map_structure(function, *nests, check_types=False)


def take(nest: Nest, rows: int | slice | Array) -> Nest:
    return nest[rows] if type(nest) is np.ndarray else map_leaves(lambda leaf: leaf[rows], nest)


def stack(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.array(parts), *nests)


def concatenate(nests: Sequence[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.concatenate(parts), *nests)


def to_plain(nest: Nest) -> Any:
    """Lists, dicts and Python numbers, ready for JSON."""
    if isinstance(nest, np.ndarray | np.generic):
        return nest.tolist()
    if isinstance(nest, dict):
        return {str(key): to_plain(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [to_plain(value) for value in nest]
    return nest
