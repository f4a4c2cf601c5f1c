"""The Open Inference Protocol's bodies: JSON, optionally followed by raw tensors."""

import math
import reprlib
import struct
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import orjson

from policyserve.api import bodies
from policyserve.api.calls import JSON_LENGTH, Answer, Head, answer_head
from policyserve.api.limits import Limits
from policyserve.errors import InputError, TooLargeError
from policyserve.nests import Array
from policyserve.wire.budgets import Budget
from policyserve.wire.observations import mismatch

ROW_PARAMETERS = ("episode_id", "step", "tags")
"""Parameters that stand for a tensor with one value in every row."""

_NUMBERS = {
    "BOOL": "?",
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_DTYPES = {name: np.dtype(code) for name, code in _NUMBERS.items()} | {"BYTES": np.dtype(object)}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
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
_SHORT_BODY = 2**14  # a longer request is a batch by itself
_JSON = answer_head(200, ("Content-Type", "application/json"))
_BINARY = "Content-Type", "application/octet-stream"


def datatype_of(dtype: Any) -> str:
    return _DATATYPES[np.dtype(dtype)]


class InferRequest:
    """A body, not yet checked. What differs between requests of one layout is held apart."""

    __slots__ = ("_size", "data", "document", "fields", "head", "id", "raw", "row_parameters")

    def __init__(self, head: Head, body: bytes, budget: Budget) -> None:
        self.head, self._size, self.raw = head, len(body), b""
        if (length := head.json_length) is not None:
            if not (length.isdecimal() and (split := int(length[:30])) <= len(body)):
                raise mismatch(JSON_LENGTH, f"a length of up to {len(body)}", length)
            body, self.raw = body[:split], body[split:]
        self.document = document = bodies.decode(body, False, budget)
        self.id = document.pop("id", None)
        inputs, given = document.get("inputs"), document.get("parameters")
        self.data = []
        """Each input's, or None."""
        if type(inputs) is list:
            self.data = [it.pop("data", None) for it in inputs if type(it) is dict]
        self.row_parameters = {}
        if type(given) is dict:
            self.row_parameters = {it: given.pop(it) for it in ROW_PARAMETERS if it in given}
        self.fields: dict[str, Any] = {}
        """What the decision log needs of it, once it has been read."""

    def layout(self) -> Hashable:
        """Equal for requests that can be the rows of one batch."""
        if self._size > _SHORT_BODY:
            return id(self)
        try:
            text = orjson.dumps(self.document)
        except orjson.JSONEncodeError:
            return id(self)
        if b"null" in text:  # which may have been a NaN
            text = repr(self.document).encode()
        return text, len(self.raw), self.head.version, self.head.split, *self.row_parameters

    def wanted(self) -> dict[str, dict[str, Any]]:
        """The outputs that it names, with their parameters."""
        return {it["name"]: parameters(it) for it in named_items(self.document, "outputs")}


def read_inputs(
    requests: Sequence[InferRequest], limits: Limits, only: Collection[str] | None = None
) -> dict[str, Array]:
    """The inputs of requests of one layout, by name and joined. BYTES come as strings."""
    inputs, strings, start, end = {}, 0, 0, len(requests[0].raw)
    for index, tensor in enumerate(named_items(requests[0].document, "inputs")):
        name, size = tensor["name"], parameters(tensor).get("binary_data_size")
        if not (size is None or (type(size) is int and 0 <= size <= end - start)):
            raise mismatch(f"{name}.binary_data_size", f"up to the {end - start} bytes left", size)
        start += size or 0
        if only is not None and name not in only:
            continue
        dtype, shape = _read_layout(tensor, limits)
        count = math.prod(shape)
        strings += count if dtype.kind == "O" else 0
        if strings > _TEXT_TENSORS * limits.max_observations:
            raise TooLargeError(f"inputs: expected at most {_TEXT_TENSORS} tensors of BYTES.")
        if size is None:
            flat = _from_json(name, [it.data[index] for it in requests], dtype)
        else:
            flat = _from_raw(name, [it.raw[start - size : start] for it in requests], dtype, shape)
        if flat.size != count * len(requests):
            raise _wrong_count(name, shape, flat.size)
        inputs[name] = flat.reshape(-1, *shape[1:])
    if start < end:
        raise InputError(
            f"body: expected to end with its tensors, received {end - start} more bytes."
        )
    return inputs


def write_answers(
    head: dict[str, Any],
    ids: Sequence[str | None],
    outputs: Mapping[str, Array],
    is_binary: Callable[[str], bool],
) -> list[Answer]:
    """One for each ID, with an equal share of the outputs' rows."""
    count = len(ids)
    columns: list[list[dict[str, Any]]] = []
    raws: list[list[bytes]] = []
    for name, array in outputs.items():
        shape = [len(array) // count, *array.shape[1:]]
        tensor = {"name": name, "datatype": datatype_of(array.dtype), "shape": shape}
        parts = array.reshape(count, array.size // count)
        if is_binary(name):
            raws.append(_to_raw(parts))
            sized = {
                size: tensor | {"parameters": {"binary_data_size": size}}
                for size in set(map(len, raws[-1]))
            }
            columns.append([sized[len(it)] for it in raws[-1]])
        else:
            columns.append([{**tensor, "data": it} for it in parts.tolist()])
    texts = [
        orjson.dumps({**head, "outputs": own} if it is None else {**head, "id": it, "outputs": own})
        for it, own in zip(ids, zip(*columns, strict=True), strict=True)
    ]
    if not raws:
        return [(_JSON, text) for text in texts]
    heads = {it: answer_head(200, _BINARY, (JSON_LENGTH, str(it))) for it in set(map(len, texts))}
    return [(heads[len(parts[0])], b"".join(parts)) for parts in zip(texts, *raws, strict=True)]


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


def _wrong_count(name: str, shape: list[int], count: int) -> InputError:
    return InputError(
        f"{name}: expected {math.prod(shape)} items for shape {shape}, received {count}."
    )


def _from_json(name: str, parts: list[Any], dtype: np.dtype[Any]) -> Array:
    """`parts` has each request's data."""
    expected = f"a list of {datatype_of(dtype)} values"
    if isinstance(parts[0], np.ndarray):
        [array] = parts
        return _from_long_json(name, array.ravel(), dtype, expected)
    if set(map(type, parts)) != {list}:
        raise mismatch(f"{name}.data", expected, parts[0])
    data = parts
    while (kinds := set(map(type, data))) == {list}:
        if len(parts) > 1 and len(set(map(len, data))) > 1:  # one's items would go to another
            raise InputError(f"{name}.data: expected as many items in each request.")
        data = list(chain.from_iterable(data))
    allowed = _JSON_TYPES[dtype.kind]
    if not kinds <= allowed:
        wrong = next(item for item in data if type(item) not in allowed)
        raise mismatch(f"{name}.data", expected, wrong)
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


def _from_raw(name: str, parts: list[bytes], dtype: np.dtype[Any], shape: list[int]) -> Array:
    """`parts` has each request's bytes, and they are of one length."""
    if dtype.kind == "O":
        return np.array([it for raw in parts for it in _strings(name, raw, shape)], object)
    if len(parts[0]) != (size := math.prod(shape) * dtype.itemsize):
        raise mismatch(f"{name}.binary_data_size", f"{size} bytes", len(parts[0]))
    joined = bytearray().join(parts)  # a connector may write to it
    # A byte other than 0 or 1 would pass for either boolean.
    return (
        np.frombuffer(joined, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(joined, dtype)
    )


def _strings(name: str, raw: bytes, shape: list[int]) -> list[str]:
    strings: list[str] = []
    end, count = 0, math.prod(shape)
    while end < len(raw) and len(strings) <= count:
        start = end + _LENGTH.size
        if (end := start + int.from_bytes(raw[end:start], "little")) > len(raw):
            raise InputError(f"{name}: expected each string after its length, received too little.")
        strings.append(raw[start:end].decode(errors="replace"))
    if len(strings) != count:
        raise _wrong_count(name, shape, len(strings))
    return strings


def _to_raw(parts: Array) -> list[bytes]:
    """Each row's bytes."""
    if parts.dtype.kind != "O":
        raw, size = parts.tobytes(), parts[0].nbytes
        return [raw[row * size : (row + 1) * size] for row in range(len(parts))]
    return [
        b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, texts)])
        for texts in parts.tolist()
    ]
