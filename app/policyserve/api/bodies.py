"""Bytes to a document and back, in JSON or msgpack, within the limits."""

import gc
import json
import reprlib
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from policyserve.api.limits import Limits
from policyserve.api.problems import MediaTypeError
from policyserve.errors import InputError, TooLargeError
from policyserve.wire.budgets import SMALL_BODY, Budget
from policyserve.wire.json_reader import read_json
from policyserve.wire.observations import describe_value
from policyserve.wire.packing import pack, unpack

Headers = Mapping[bytes, bytes]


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


def decode(body: bytes, is_msgpack: bool, budget: Budget) -> dict[Any, Any]:
    # Among many new lists, the collector's passes would take most of the time.
    if pauses := len(body) > SMALL_BODY and gc.isenabled():
        gc.disable()
    try:
        document = unpack(body, budget=budget) if is_msgpack else read_json(body, budget)
    finally:
        if pauses:
            gc.enable()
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
