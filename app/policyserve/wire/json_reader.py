"""Read a stranger's JSON: strictly, within a budget, and with errors that name their cause."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from policyserve.errors import InputError
from policyserve.nests import Array
from policyserve.wire.budgets import SMALL_BODY, Budget, too_deep, too_many
from policyserve.wire.json_arrays import lift_arrays
from policyserve.wire.packing import repeated_key

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
_WORTH_SEARCHING = 512
_WORTH_LIFTING = SMALL_BODY // 2
_MOST_DIGITS = 400


def read_json(body: bytes, budget: Budget) -> Any:
    """A long array of numbers may come back as a NumPy array."""
    if not body.startswith(b'{"') and (encoding := json.detect_encoding(body)) != "utf-8":
        with suppress(UnicodeError):  # Windows tools write a byte order mark, or UTF-16
            body = body.decode(encoding).encode()
    arrays: Mapping[str, Array] = {}
    if len(body) > _WORTH_LIFTING and _count_values(body) <= budget.values:
        body, arrays = lift_arrays(body, budget)
    count = _count_rare if _WORTH_SEARCHING < len(body) <= _WORTH_LIFTING else bytes.count
    if count(body, b"{") + count(body, b"[") > budget.depth and _depth(body) > budget.depth:
        raise too_deep(budget.depth)
    if len(body) > SMALL_BODY and _count_values(body) > budget.loose_values:
        raise too_many(f"{budget.loose_values} values outside regular arrays of numbers")
    if arrays:
        return _read_slowly(body, arrays)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        return _read_slowly(body, arrays)
    # orjson keeps the last of two equal keys. Each key has a colon, so a lost key shows.
    colons = count(body, b":")
    if type(document) is not dict or colons == len(document):
        return document
    if type(tags := document.get("tags")) is dict and colons == len(document) + len(tags):
        return document
    if b"\\u" not in body and colons == orjson.dumps(document).count(b":"):
        return document
    del document
    return _read_slowly(body, arrays)


def _read_slowly(body: bytes, arrays: Mapping[str, Array]) -> Any:
    """Finds repeated keys, and reads NaN and overflows so that their field can be named."""

    def read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {key: arrays.get(it, it) if type(it) is str else it for key, it in pairs}
        if len(fields) != len(pairs):
            raise repeated_key(pairs)
        return fields

    try:
        return json.loads(body.decode(), object_pairs_hook=read_object, parse_int=_read_integer)
    except json.JSONDecodeError as error:
        found = error.doc[max(error.pos - 8, 0) : error.pos + 12]
        place = "" if arrays else f" at line {error.lineno}, column {error.colno}"
        received = f"{found!r}{place} ({error.msg})."
        if not body.strip():
            received = "an empty body."
        elif re.match(rb"\s*+('{|{'|{\s*+\w)", body):
            received += " Names need double quotes; a shell may have removed them."
    except UnicodeDecodeError:
        received = "bytes that are not UTF-8. For msgpack, send Content-Type: application/msgpack."
    except ValueError:
        received = "a number with hundreds of digits."
    raise InputError(f"body: expected JSON, received {received}")


def _read_integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:  # the time grows with the square of the length
        raise ValueError
    return int(digits)


def _count_rare(body: bytes, byte: bytes) -> int:
    """`count` visits each byte of a long state token, where `replace` searches."""
    return len(body) - len(body.replace(byte, b""))


def _count_values(body: bytes) -> int:
    """Never too few: a value comes first in its list or object, or after a comma."""
    return body.count(b",") + body.count(b"[") + body.count(b"{")


def _depth(body: bytes) -> int:
    """Right up to 127."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    changes = np.frombuffer(body.translate(_DEPTH_CHANGES, _NOT_STRUCTURE), np.int8)
    in_string = np.logical_xor.accumulate(changes == 0)
    return int((changes * ~in_string).cumsum(dtype=np.int8).max(initial=0))
