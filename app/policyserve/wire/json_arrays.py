"""Read long JSON arrays of numbers a piece at a time, straight into NumPy.

As Python lists, an image's pixels take twenty times their text in memory, and far longer to read.
"""

import math
import re
import secrets
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from policyserve.nests import Array
from policyserve.wire.budgets import LONG_ARRAY, Budget

_SPACE = b" \t\r\n"
_LITERAL = b"0123456789.+-Etruefals"
_FIELD_VALUE = re.compile(
    rb":\s*+(\[[][,%b]{%d,}+)" % (re.escape(_LITERAL + _SPACE), 2 * LONG_ARRAY)
)
_AS_ZEROS = bytes.maketrans(_LITERAL, b"0" * len(_LITERAL))
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")
_PIECE = 2**16


def lift_arrays(body: bytes, budget: Budget) -> tuple[bytes, dict[str, Array]]:
    """The body with a name that nobody can guess in place of each array, and those arrays."""
    arrays: dict[str, Array] = {}
    if budget.loose_values == budget.values or body.count(b":") > budget.loose_values:
        return body, arrays
    kept, position = [], 0
    for match in _FIELD_VALUE.finditer(body):
        start, end = match.start(1), body.rfind(b"]", *match.span(1)) + 1
        shape = _shape(body[start:end], budget.depth)
        if math.prod(shape) > LONG_ARRAY and (array := _numbers(body, start, end)) is not None:
            name = f"array-{secrets.token_hex(8)}"
            arrays[name] = array.reshape(shape)
            kept += [body[position:start], f'"{name}"'.encode()]
            position = end
    return b"".join([*kept, body[position:]]), arrays


def _shape(text: bytes, most_dimensions: int) -> list[int]:
    """Empty unless the brackets and commas are exactly those of a regular array."""
    text = text.translate(_AS_ZEROS, _SPACE)
    if b"]0" in text or b"0[" in text:
        return []
    frame = text.translate(None, b"0")
    dimensions = len(frame) - len(frame.lstrip(b"["))
    if dimensions >= most_dimensions:
        return []
    shape, expected = [], b""
    for level in range(1, dimensions + 1):
        length = frame.find(b"]" * level) + level - (dimensions - level)
        shape.append((length - 1) // (len(expected) + 1))
        expected = b"[%b%b]" % ((expected + b",") * (shape[-1] - 1), expected)
    return shape[::-1] if expected == frame and min(shape, default=0) > 0 else []


def _numbers(body: bytes, start: int, end: int) -> Array | None:
    """Flat, and with the values that NumPy would make of the lists."""
    pieces = []
    while start < end:
        stop = body.find(b",", start + _PIECE, end)
        stop = end if stop < 0 else stop
        text = body[start:stop].translate(_NO_BRACKETS)
        try:
            values = orjson.loads(b"[%b]" % text)
        except orjson.JSONDecodeError:
            return None
        if not values:
            return None
        pieces.append(_as_array(values, text))
        start = stop + 1
    return np.concatenate(pieces)


def _as_array(values: list[Any], text: bytes) -> Array:
    if b"." in text:
        return np.fromiter(values, np.float64, len(values))
    if b"e" not in text:  # as in true, false and 1e3
        with suppress(ValueError, TypeError):
            return np.frombuffer(bytearray(values), np.uint8)
    return np.array(values)
