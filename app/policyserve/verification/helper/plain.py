"""Plain data as JSON: the helper's answer, and what a proof holds. Never a pickle.

What JSON lacks is an object with a `$` key: an array, a tuple, bytes, or a dict with other keys.
"""

from __future__ import annotations

import base64
import json
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "dict": dict, "ordered": OrderedDict}


def dumps(value: Any, *, keep_order: bool = False) -> bytes:
    """With `keep_order`, an OrderedDict stays one."""
    return json.dumps(_encode(value, keep_order), separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    return json.loads(data, object_hook=_decode)


def _encode(value: Any, keep_order: bool) -> Any:
    np: Any = sys.modules.get("numpy")  # an env may run in a Python that has none
    if np and isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind not in "biuf":
            return _encode(value.tolist(), keep_order)
        data = base64.b64encode(value.tobytes()).decode()
        return {"$": "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes):
        return {"$": "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [_encode(item, keep_order) for item in value]
    if isinstance(value, tuple):
        return {"$": "tuple", "items": _encode(list(value), keep_order)}
    if np and hasattr(value, "__array__"):  # such as the LazyFrames of a frame stack
        return _encode(np.asarray(value), keep_order)
    if not isinstance(value, Mapping):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    kind = "ordered" if keep_order and isinstance(value, OrderedDict) else "dict"
    if kind == "dict" and all(isinstance(key, str) and key != "$" for key in value):
        return {key: _encode(item, keep_order) for key, item in value.items()}
    return {"$": kind, "items": [_encode(list(pair), keep_order) for pair in value.items()]}


def _decode(form: dict[str, Any]) -> Any:
    kind = form.get("$")
    if kind is None:
        return form
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](form["items"])
    data = base64.b64decode(form["data"])
    if kind == "bytes":
        return data
    import numpy as np

    return np.frombuffer(data, form["dtype"]).reshape(form["shape"]).copy()[()]
