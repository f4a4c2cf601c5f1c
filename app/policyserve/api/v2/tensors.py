"""The Open Inference Protocol's bodies: JSON, optionally followed by raw tensors."""

import math
import reprlib
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyserve.api import bodies
from policyserve.api.limits import Limits
from policyserve.errors import InputError, TooLargeError
from policyserve.nests import Array
from policyserve.wire.observations import mismatch

HEADER_LENGTH = "Inference-Header-Content-Length"

_NUMBERS = {
    "BOOL": "?",
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_DTYPES = {name: np.dtype(code) for name, code in _NUMBERS.items()} | {"BYTES": np.dtype(object)}
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}
_MAX_DIMENSIONS = 32
_MAX_TENSORS = 4096
_TEXT_TENSORS = 8
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: Any) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)


def read_request(
    body: bytes, header_length: str | None, limits: Limits
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The JSON part and the inputs by name. BYTES come as strings."""
    split = len(body)
    if header_length is not None:
        if not (header_length.isdecimal() and int(header_length[:30]) <= len(body)):
            raise mismatch(HEADER_LENGTH, f"a length of up to {len(body)}", header_length)
        split = int(header_length[:30])
    request = bodies.decode(body[:split], False, limits.tensor_budget())
    raw, inputs, strings = memoryview(body)[split:], {}, 0
    for tensor in named_items(request, "inputs"):
        name = tensor["name"]
        dtype, shape = _read_layout(tensor, limits)
        strings += math.prod(shape) if dtype.kind == "O" else 0
        if strings > _TEXT_TENSORS * limits.max_observations:
            raise TooLargeError(f"inputs: expected at most {_TEXT_TENSORS} tensors of BYTES.")
        size = parameters(tensor).get("binary_data_size")
        if size is None:
            flat = _from_json(name, tensor.get("data"), dtype)
        elif type(size) is int and 0 <= size <= len(raw):
            flat, raw = _from_raw(name, raw[:size], dtype, math.prod(shape)), raw[size:]
        else:
            raise mismatch(f"{name}.binary_data_size", f"up to the {len(raw)} bytes left", size)
        if flat.size != math.prod(shape):
            raise InputError(
                f"{name}: expected {math.prod(shape)} items for shape {shape}, "
                f"received {flat.size}."
            )
        inputs[name] = flat.reshape(shape)
    if raw:
        raise InputError(f"body: expected to end with its tensors, received {len(raw)} more bytes.")
    return request, inputs


def write_answer(
    head: dict[str, Any], outputs: Mapping[str, Array], is_binary: Callable[[str], bool]
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    tensors, chunks = [], []
    tensor: dict[str, Any]
    for name, array in outputs.items():
        tensor = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
        if is_binary(name):
            chunks.append(_to_raw(array))
            tensor["parameters"] = {"binary_data_size": len(chunks[-1])}
        else:
            tensor["data"] = array.ravel()
        tensors.append(tensor)
    text = bodies.encode({**head, "outputs": tensors}, as_msgpack=False)
    if not chunks:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *chunks]), headers


def named_items(request: dict[str, Any], field: str) -> list[dict[str, Any]]:
    items = request.get(field)
    if items is None:
        return []
    if not isinstance(items, list):
        raise mismatch(field, "a list of tensors", items)
    if len(items) > _MAX_TENSORS:
        raise TooLargeError(f"{field}: expected at most {_MAX_TENSORS}, received {len(items)}.")
    names = set()
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise mismatch(f"{field}[{index}]", "an object", item)
        if not is_text(item.get("name")):
            raise mismatch(f"{field}[{index}].name", "short, printable text", item.get("name"))
        if item["name"] in names:
            raise InputError(f"{field}: expected each name once, received {item['name']!r} twice.")
        names.add(item["name"])
    return items


def parameters(owner: dict[str, Any]) -> dict[str, Any]:
    given = owner.get("parameters")
    if given is not None and not isinstance(given, dict):
        raise mismatch("parameters", "an object", given)
    return given or {}


def is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 256 and value.isprintable()


def _read_layout(tensor: dict[str, Any], limits: Limits) -> tuple[np.dtype[Any], list[int]]:
    name, datatype, shape = tensor["name"], tensor.get("datatype"), tensor.get("shape")
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        raise mismatch(f"{name}.datatype", f"one of {list(_DTYPES)}", datatype)
    if not (
        isinstance(shape, list)
        and 0 < len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size > 0 for size in shape)
    ):
        raise InputError(
            f"{name}.shape: expected positive integers, the batch's first, "
            f"received {reprlib.repr(shape)}."
        )
    rows = math.prod(shape) if datatype == "BYTES" else shape[0]  # text comes one to a row
    if rows > limits.max_observations or math.prod(shape) > limits.max_body_bytes:
        raise TooLargeError(
            f"{name}.shape: expected at most {limits.max_observations} rows within "
            f"{limits.max_body_bytes} bytes, received {reprlib.repr(shape)}. Split the batch."
        )
    return _DTYPES[datatype], shape


def _from_json(name: str, data: Any, dtype: np.dtype[Any]) -> Array:
    expected = f"a list of {datatype_of(dtype)} values"
    if isinstance(data, np.ndarray):
        return _from_long_json(name, data.ravel(), dtype, expected)
    if not isinstance(data, list):
        raise mismatch(f"{name}.data", expected, data)
    while data and all(type(item) is list for item in data):
        data = [item for row in data for item in row]
    allowed = _JSON_TYPES[dtype.kind]
    for item in data:
        if type(item) not in allowed:
            raise mismatch(f"{name}.data", expected, item)
    try:
        with np.errstate(over="ignore"):  # the policy's own checks name an infinity
            return np.array(data, dtype)
    except OverflowError:
        raise InputError(f"{name}.data: expected {expected}, received one out of range.") from None


def _from_long_json(name: str, data: Array, dtype: np.dtype[Any], expected: str) -> Array:
    """The JSON reader has made an array of it already."""
    if not _JSON_TYPES[data.dtype.kind] <= _JSON_TYPES[dtype.kind]:
        raise mismatch(f"{name}.data", expected, data)
    with np.errstate(over="ignore"):
        array = data.astype(dtype, copy=False)
    if dtype.kind in "iu" and not np.array_equal(array, data):
        raise InputError(f"{name}.data: expected {expected}, received one out of range.")
    return array


def _from_raw(name: str, raw: memoryview, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.kind != "O":
        if len(raw) != count * dtype.itemsize:
            raise mismatch(f"{name}.binary_data_size", f"{count * dtype.itemsize} bytes", len(raw))
        return np.frombuffer(raw, dtype)
    strings: list[str] = []
    while raw and len(strings) <= count:
        end = _LENGTH.size + int.from_bytes(raw[: _LENGTH.size], "little")
        if end > len(raw):
            raise InputError(f"{name}: expected each string after its length, received too little.")
        strings.append(str(raw[_LENGTH.size : end], errors="replace"))
        raw = raw[end:]
    return np.array(strings, object)


def _to_raw(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))
