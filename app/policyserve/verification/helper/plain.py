"""Plain data as JSON: the helper's answer, and what a proof holds. Never a pickle.

What JSON lacks is an object with a `$` key: an array, a tuple, bytes, or a dict with other keys.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def dumps(value: Any) -> bytes:
    return json.dumps(_encode(value), separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    return json.loads(data, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind not in "biuf":
            return _encode(value.tolist())
        data = base64.b64encode(value.tobytes()).decode()
        return {"$": "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes):
        return {"$": "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"$": "tuple", "items": _encode(list(value))}
    if hasattr(value, "__array__"):  # such as the LazyFrames of a frame stack
        return _encode(np.asarray(value))
    if not isinstance(value, Mapping):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    if all(isinstance(key, str) and key != "$" for key in value):
        return {key: _encode(item) for key, item in value.items()}
    return {"$": "dict", "items": [_encode(list(pair)) for pair in value.items()]}


def _decode(form: dict[str, Any]) -> Any:
    kind = form.get("$")
    if kind is None:
        return form
    if kind in ("tuple", "dict"):
        return tuple(form["items"]) if kind == "tuple" else dict(form["items"])
    data = base64.b64decode(form["data"])
    if kind == "bytes":
        return data
    return np.frombuffer(data, form["dtype"]).reshape(form["shape"]).copy()[()]
