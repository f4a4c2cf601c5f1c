"""msgpack with raw arrays, for the client and the server alike.

Arrays have msgpack-numpy's layout, so that its users need nothing of ours. Its reader is not
used, because it unpickles object arrays.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

# Reading a checkpoint can make RLlib patch msgpack's public names with that unpickling reader.
from msgpack._cmsgpack import Packer, Unpacker, unpackb
from msgpack.exceptions import ExtraData, OutOfData, StackError

from policyserve.errors import InputError, summarize
from policyserve.wire.budgets import SMALL_BODY, Budget, too_deep, too_many
from policyserve.wire.observations import describe_value, short_repr

MSGPACK = "application/msgpack"

_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {order + name: np.dtype(order + name) for order in "<>|" for name in _TYPES}
_MAX_DIMENSIONS = 32
_OBJECTS = 2**18
_TEXTS = frozenset((str, bytes))
_STACK = 1024  # levels, in msgpack's C reader
_MAX_EMPTY_ROWS = 2**16
_SMALL = 1024
_LONG = 16
_OPENS_NOTHING = bytes({*range(256)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})
"""Every byte but those that can begin a list or a map."""


def pack(document: Any) -> bytes:
    packed: bytes = Packer(default=_to_packable, buf_size=_SMALL).pack(document)
    return packed


def read(data: bytes, read_map: Callable[[list[tuple[Any, Any]]], Any], **options: Any) -> Any:
    """The one msgpack reader, which runs no code. `options` and its errors are the library's."""
    return unpackb(data, object_pairs_hook=read_map, strict_map_key=False, **options)


def unpack(data: bytes, *, tuples: bool = False, budget: Budget | None = None) -> Any:
    """A message. With a `budget` it is a stranger's, and is read no further than that allows."""
    options = {"ext_hook": _refuse_extension, "use_list": not tuples}
    depth = budget.depth if budget else _STACK
    try:
        if len(data) <= _SMALL and len(data.translate(None, _OPENS_NOTHING)) <= depth:
            with suppress(InputError, ValueError, TypeError):  # the check words some faults better
                return read(data, _read_map, **options)
        _check_frame(data, depth)
        if budget is None or len(data) <= SMALL_BODY:
            return read(data, _read_map, **options)
        tally = _Tally(budget)
        options |= {"max_array_len": budget.longest, "max_map_len": budget.longest}
        return read(data, lambda pairs: tally(_read_map(pairs)), list_hook=tally, **options)
    except StackError:
        raise too_deep(depth) from None
    except ExtraData:
        received = "more bytes after its end"
    except OutOfData:
        received = "one that was cut short, or another format"
    except UnicodeDecodeError:
        received = "text that is not UTF-8"
    except (ValueError, TypeError) as error:
        if budget and "exceeds max_" in str(error) and len(data) > SMALL_BODY:
            raise too_many(f"{budget.longest} items in each of its lists and maps") from None
        received = f"bytes that are not one ({summarize(error)})"
    raise InputError(f"body: expected one msgpack map, received {received}.")


def repeated_key(pairs: Iterable[tuple[Any, Any]]) -> InputError:
    [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
    return InputError(f"body: expected each key once, received {short_repr(key)} {count} times.")


class _Tally:
    """An empty list is one byte as it comes, and sixty once read. So is a short string."""

    def __init__(self, budget: Budget) -> None:
        self._most_values = budget.values
        self._most_objects = min(budget.values, max(budget.loose_values, _OBJECTS))
        self._values = self._objects = 0

    def __call__(self, container: Any) -> Any:
        self._objects += 1
        if type(container) in (list, dict) and container:
            self._values += len(container)
            if _has_text(container if type(container) is list else container.values()):
                self._objects += len(container)
        if self._objects > self._most_objects:
            raise too_many(f"{self._most_objects} lists, maps and strings")
        if self._values > self._most_values:
            raise too_many(f"{self._most_values} values")
        return container


def _has_text(items: Any) -> bool:
    if len(items) > _LONG:
        with suppress(TypeError, ValueError):  # far quicker for one-byte numbers, the most numerous
            bytearray(items)
            return False
    return not _TEXTS.isdisjoint(map(type, items))


def _check_frame(data: bytes, depth: int) -> None:
    """The reader allocates a list as long as its header claims. Skipping allocates nothing.

    Wrapped in lists, the message leaves only `depth` levels of the reader's stack free.
    """
    wrapping = b"\x91" * (_STACK - depth)
    reader = Unpacker(max_buffer_size=len(wrapping) + len(data))
    reader.feed(wrapping)
    reader.feed(data)
    reader.skip()


def _to_packable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.str not in _DTYPES:
            return value.tolist()
        return {
            b"nd": True,
            b"type": value.dtype.str,
            b"shape": value.shape,
            b"data": value.tobytes(),
        }
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__"):
        return _to_packable(np.asarray(value))
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"cannot send {describe_value(value)}")


def _read_map(pairs: list[tuple[Any, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise repeated_key(pairs)
    if b"nd" in fields:
        return _read_array(
            fields[b"nd"], fields.get(b"type"), fields.get(b"shape"), fields.get(b"data")
        )
    # Few languages can make a key binary. No observation holds bytes, so this is no Dict's value.
    if "nd" in fields and type(fields.get("data")) is bytes:
        return _read_array(fields["nd"], fields.get("type"), fields.get("shape"), fields["data"])
    return fields


def _read_array(has_shape: Any, name: Any, shape: Any, data: Any) -> Any:
    dtype = _DTYPES.get(name) if type(name) is str else None
    if dtype is None:
        raise _bad_array("type", "a NumPy number type such as '<f4' or '|u1'", name)
    if has_shape is False and shape is None:
        shape = ()
    if not _is_shape(shape):
        raise _bad_array("shape", f"a list of up to {_MAX_DIMENSIONS} sizes", shape)
    if type(data) is not bytes:
        raise _bad_array("data", "bytes", data)
    size = math.prod(shape) * dtype.itemsize
    if len(data) != size:
        raise InputError(
            f"array.data: expected {size} bytes for shape {tuple(shape)} of {dtype}, "
            f"received {len(data)}."
        )
    # No bytes stand behind an empty array's other sizes, yet listing its rows would allocate them.
    if not size and math.prod(filter(None, shape)) > _MAX_EMPTY_ROWS:
        raise _bad_array("shape", "modest sizes for an empty array", shape)
    view = np.ndarray(shape, dtype, data)
    # A copy can be written to. A byte other than 0 or 1 would pass for either boolean.
    array = np.asarray(view.view(np.uint8) != 0) if dtype.kind == "b" else view.copy()
    return array if has_shape or shape else array.item()


def _is_shape(shape: Any) -> bool:
    if type(shape) not in (list, tuple) or len(shape) > _MAX_DIMENSIONS:
        return False
    return all(type(size) is int and 0 <= size < 2**31 for size in shape)


def _bad_array(field: str, expected: str, value: Any) -> InputError:
    return InputError(f"array.{field}: expected {expected}, received {short_repr(value)}.")


def _refuse_extension(code: int, data: bytes) -> None:
    raise InputError(
        f"body: expected plain msgpack, received extension type {code}. Send an array as a map "
        "with nd, type, shape and data."
    )
