"""msgpack with raw arrays, for the client and the server alike.

Arrays have msgpack-numpy's layout, so that its users need nothing of ours. Its reader is not
used, because it unpickles object arrays.
"""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# Reading a checkpoint can make RLlib patch msgpack's public names with that unpickling reader.
from msgpack._cmsgpack import Packer, Unpacker, unpackb
from msgpack.exceptions import ExtraData, OutOfData, StackError

from policyserve.errors import InputError, TooLargeError, summarize
from policyserve.wire.observations import describe_value

MSGPACK = "application/msgpack"

_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {order + name: np.dtype(order + name) for order in "<>|" for name in _TYPES}
_MAX_DIMENSIONS = 32
_MAX_CONTAINERS = 2**20
_MAX_EMPTY_ROWS = 2**16
_SMALL = 1024


def pack(document: Any) -> bytes:
    packed: bytes = Packer(default=_to_packable, buf_size=_SMALL).pack(document)
    return packed


def unpack(data: bytes, *, tuples: bool = False) -> Any:
    is_huge, tally = len(data) > _MAX_CONTAINERS, _Tally()
    try:
        if len(data) > _SMALL:
            _check_lengths(data)
        return unpackb(
            data,
            object_pairs_hook=(lambda pairs: _read_map(tally(pairs))) if is_huge else _read_map,
            ext_hook=_refuse_extension,
            strict_map_key=False,
            use_list=not tuples,
            list_hook=tally if is_huge else None,
        )
    except StackError:
        raise TooLargeError("body: expected shallow msgpack, received endless nesting.") from None
    except ExtraData:
        received = "more bytes after its end"
    except OutOfData:
        received = "one that was cut short"
    except (ValueError, TypeError) as error:
        received = f"bytes that are not one ({summarize(error)})"
    raise InputError(f"body: expected one msgpack map, received {received}.")


def repeated_key(pairs: Iterable[tuple[Any, Any]]) -> InputError:
    [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
    return InputError(f"body: expected each key once, received {reprlib.repr(key)} {count} times.")


class _Tally:
    """An empty list is one byte as it comes, and sixty once read."""

    count = 0

    def __call__(self, container: Any) -> Any:
        self.count += 1
        if self.count > _MAX_CONTAINERS:
            raise TooLargeError(
                f"body: expected at most {_MAX_CONTAINERS} lists and maps, received more. "
                "Send raw arrays."
            )
        return container


def _check_lengths(data: bytes) -> None:
    """The reader allocates a list as long as its header claims. Skipping allocates nothing."""
    reader = Unpacker(max_buffer_size=len(data))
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
    return InputError(f"array.{field}: expected {expected}, received {reprlib.repr(value)}.")


def _refuse_extension(code: int, data: bytes) -> None:
    raise InputError(
        f"body: expected plain msgpack, received extension type {code}. Send an array as a map "
        "with nd, type, shape and data."
    )
