"""An env's config to JSON and back. What JSON lacks is an object with a `$` key."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import gymnasium
import numpy as np

from policyserve import spaces
from policyserve.checkpoints.pickles.inert import name_of
from policyserve.errors import UnsupportedError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DEEPEST = 50


@dataclass(frozen=True)
class LeftOut:
    type: str

    def __str__(self) -> str:
        return f"<{self.type}, left out>"


def encode(value: Any, left_out: list[str], path: str = "", depth: int = 0) -> Any:
    """An object that only a pickle could hold is not stored, and its path joins `left_out`."""

    def inner(key: Any, item: Any) -> Any:
        return encode(item, left_out, f"{path}.{key}".lstrip("."), depth + 1)

    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if depth < _DEEPEST:
        if isinstance(value, list):
            return [inner(*pair) for pair in enumerate(value)]
        if isinstance(value, dict):
            if all(isinstance(key, str) and key != "$" for key in value):
                return {key: inner(key, item) for key, item in value.items()}
            return {"$": "dict", "items": [[inner(k, k), inner(k, v)] for k, v in value.items()]}
        if type(value) in _COLLECTIONS.values():
            items = list(value) if isinstance(value, tuple) else sorted(value, key=repr)
            return {"$": type(value).__name__, "items": [inner(*pair) for pair in enumerate(items)]}
    if form := _leaf(value):
        return form
    left_out.append(path)
    return {"$": "left_out", "type": value.type if isinstance(value, LeftOut) else name_of(value)}


def is_encoded(form: Any) -> bool:
    if isinstance(form, dict):
        return "$" in form or any(map(is_encoded, form.values()))
    return isinstance(form, list) and any(map(is_encoded, form))


def decode(form: Any) -> Any:
    match form:
        case list():
            return [decode(item) for item in form]
        case {"$": "float", "value": str(text)}:
            return float(text)
        case {"$": "left_out", "type": str(name)}:
            return LeftOut(name)
        case {"$": "path", "value": str(text)}:
            return Path(text)
        case {"$": "space", "value": dict(space)}:
            return spaces.from_json(space)
        case {"$": "array" | "scalar", "dtype": str(dtype), "shape": shape, "items": items} if (
            dtype.isalnum() and (dtype == "str" or np.dtype(dtype).kind in "biuf")
        ):
            array = np.array(decode(items), dtype).reshape(shape)
            return array if form["$"] == "array" else array[()]
        case {"$": "dict", "items": list(items)}:
            return dict(decode(items))
        case {"$": str(kind), "items": list(items)} if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](decode(items))
        case {"$": kind}:
            raise ValueError(f"{kind!r} is no kind of value")
        case dict():
            return {key: decode(item) for key, item in form.items()}
    return form


def _leaf(value: Any) -> dict[str, Any] | None:
    is_array = type(value) is np.ndarray
    if (is_array or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
        return {
            "$": "array" if is_array else "scalar",
            "dtype": "str" if value.dtype.kind == "U" else value.dtype.name,
            "shape": list(value.shape),
            "items": [encode(item, []) for item in value.ravel().tolist()],
        }
    if isinstance(value, PurePath):
        return {"$": "path", "value": value.as_posix()}
    if isinstance(value, gymnasium.Space):
        try:
            return {"$": "space", "value": spaces.to_json(value)}
        except UnsupportedError:
            return None
    return None
