"""Bytes to a document and back, in JSON or msgpack, within the limits."""

import codecs
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from policyserve.api.limits import Limits
from policyserve.api.problems import MediaTypeError
from policyserve.errors import InputError, TooLargeError
from policyserve.wire.observations import describe_value
from policyserve.wire.packing import pack, repeated_key, unpack

Headers = Mapping[bytes, bytes]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ESCAPE = re.compile(rb"\\.")
_STRING = re.compile(rb'"[^"]*"')
_CONTAINERS = frozenset((list, dict))


async def receive_body(receive: Receive, headers: Headers, limits: Limits) -> bytes:
    declared = headers.get(b"content-length", b"")
    if declared.isdigit():
        check_size(int(declared[:30]), limits)
    if (coding := headers.get(b"content-encoding", b"identity")) != b"identity":
        raise MediaTypeError(
            f"Content-Encoding: expected none, received {reprlib.repr(coding.decode('latin-1'))}. "
            "Send the body uncompressed."
        )
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        check_size(size, limits)
        if not message.get("more_body"):
            return b"".join(chunks)


def check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise TooLargeError(
            f"body: expected at most {limits.max_body_bytes} bytes, received {size} or more. "
            "Split the batch, or send msgpack, which is smaller than JSON."
        )


def sends_msgpack(headers: Headers) -> bool:
    """Every other type is read as JSON, since curl and urllib label it as a form."""
    return b"msgpack" in headers.get(b"content-type", b"").lower()


def wants_msgpack(headers: Headers, sent_msgpack: bool) -> bool:
    accept = headers.get(b"accept", b"")
    return b"msgpack" in accept or (sent_msgpack and b"application/json" not in accept)


def decode(body: bytes, is_msgpack: bool, limits: Limits) -> dict[Any, Any]:
    document = _decode_msgpack(body, limits) if is_msgpack else _decode_json(body, limits)
    if type(document) is not dict:
        hint = " It was encoded twice." if isinstance(document, str) and "{" in document else ""
        raise InputError(
            f"body: expected an object of fields, received {describe_value(document)}.{hint}"
        )
    return document


def encode(document: Any, as_msgpack: bool) -> bytes:
    if as_msgpack:
        return pack(document)
    # tolist widens a float32 exactly, so a caller's double holds the very number that we had.
    return orjson.dumps(document, lambda array: array.tolist(), orjson.OPT_NON_STR_KEYS)


def stream_message(body: bytes, packed: bool) -> Message:
    if packed:
        return {"type": "websocket.send", "bytes": body}
    return {"type": "websocket.send", "text": body.decode()}


def to_plain_json(document: dict[Any, Any]) -> bytes:
    """For FastAPI's own parser. A NaN stays one, where orjson would make it null."""
    try:
        return json.dumps(document).encode()
    except TypeError:
        raise InputError("body: expected JSON's types only, received bytes or an array.") from None


def _decode_msgpack(body: bytes, limits: Limits) -> Any:
    document = unpack(body)
    level = [document] if type(document) in _CONTAINERS else []
    for _ in range(limits.max_depth):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) in _CONTAINERS
        ]
        if not level:
            return document
    raise _too_deep(limits)


def _decode_json(body: bytes, limits: Limits) -> Any:
    if body[:1] != b"{" or body[1:2] == b"\0":
        body = _as_utf8(body)
    objects = body.count(b"{")
    if objects + body.count(b"[") > limits.max_depth and _json_depth(body) > limits.max_depth:
        raise _too_deep(limits)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        return _decode_json_slowly(body)
    # orjson keeps the last of two equal keys. Each key has a colon, so a lost key shows.
    colons = body.count(b":")
    if type(document) is not dict or colons == len(document):
        return document
    if b"\\u" not in body and colons == orjson.dumps(document).count(b":"):
        return document
    return _decode_json_slowly(body)


def _decode_json_slowly(body: bytes) -> Any:
    """Finds repeated keys, and reads NaN and overflows so that their field can be named."""
    try:
        return json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = error.doc[max(error.pos - 8, 0) : error.pos + 12]
        received = f"{found!r} at line {error.lineno}, column {error.colno} ({error.msg})."
        if not body.strip():
            received = "an empty body."
        elif body.lstrip().startswith((b"{'", b"'{")) or re.match(rb"\s*{\s*\w", body):
            received += " Names need double quotes; a shell may have removed them."
    except UnicodeDecodeError:
        received = "bytes that are not UTF-8. For msgpack, send Content-Type: application/msgpack."
    except ValueError:
        received = "a number with thousands of digits."
    raise InputError(f"body: expected JSON, received {received}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise repeated_key(pairs)
    return fields


def _as_utf8(body: bytes) -> bytes:
    """Windows tools write a byte order mark, and PowerShell writes UTF-16."""
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        return body.removeprefix(codecs.BOM_UTF8)
    try:
        return body.decode(encoding).encode()
    except UnicodeError:
        return body


def _json_depth(body: bytes) -> int:
    if b"\\" in body:
        body = _ESCAPE.sub(b"", body)
    brackets = _STRING.sub(b"", body.translate(None, _NOT_STRUCTURE))
    changes = np.frombuffer(brackets.translate(_DEPTH_CHANGES, b'"'), np.int8)
    return int(changes.cumsum(dtype=np.int32).max(initial=0))


def _too_deep(limits: Limits) -> TooLargeError:
    return TooLargeError(
        f"body: expected at most {limits.max_depth} levels of nesting, received more."
    )
