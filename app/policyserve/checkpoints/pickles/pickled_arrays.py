"""Rebuild pickled NumPy values from checked parts.

NumPy's own `__setstate__` methods trust their input: a damaged one can crash the interpreter.
"""

import math
import re
from typing import Any

import numpy as np

from policyserve.nests import Array

_DTYPE_CODE = re.compile(r"[biufcmMOSUV]\d{0,7}")


def make_dtype(code: Any, *_: Any) -> np.dtype[Any]:
    if not (isinstance(code, str) and _DTYPE_CODE.fullmatch(code)):
        raise ValueError("a dtype has no valid code")
    return np.dtype(code, copy=True)


def set_dtype_state(dtype: np.dtype[Any], state: Any) -> None:
    """Only the byte order of numbers and the unit of times are taken. Records stay raw bytes."""
    if dtype.kind in "mM" and not dtype.isbuiltin:
        unit, count = state[8][1][:2]
        checked = np.dtype(f"{dtype.kind}8[{int(count)}{unit.decode()}]")
        dtype.__setstate__(checked.__reduce__()[2])  # type: ignore[attr-defined]
    if dtype.kind in "iufc" and state[1] == ">" and dtype.itemsize > 1 and not dtype.isbuiltin:
        dtype.__setstate__((3, ">", None, None, None, -1, -1, 0))  # type: ignore[attr-defined]


def empty_array(*_: Any) -> Array:
    return np.empty(0, np.uint8)


def set_array_state(array: Array, state: Any) -> None:
    shape, dtype, by_column, data = state[-4:]
    if array.size or not array.flags.owndata or not isinstance(dtype, np.dtype):
        raise ValueError("an array is given its contents twice, or has no dtype")
    if isinstance(data, list):
        dtype, length = np.dtype(object), math.prod(shape)
    elif isinstance(data, bytes) and dtype.itemsize and not dtype.hasobject:
        length = math.prod(shape) * dtype.itemsize
    else:
        raise ValueError("an array has no contents")
    if len(data) != length or min(shape, default=0) < 0:
        raise ValueError("an array's contents do not fit its shape")
    np.broadcast_to(0, shape)  # refuses too many axes, and huge ones beside an empty one
    array.__setstate__((1, tuple(shape), dtype, bool(by_column), data))  # type: ignore[arg-type]


def array_from_buffer(
    data: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None
) -> Array:
    if not isinstance(data, bytes | bytearray) or not isinstance(dtype, np.dtype):
        raise ValueError("an array has no contents, or no dtype")
    flat = np.frombuffer(data, dtype).copy()
    if order == "K" and axis_order is not None:
        return flat.reshape(shape).transpose(axis_order)
    return flat.reshape(shape, order=order)


def make_scalar(dtype: Any, data: Any = None) -> Any:
    if dtype.hasobject or not dtype.itemsize:
        return data if dtype.hasobject else dtype.type()
    return array_from_buffer(data, dtype, (), "C")[()]
