"""Granian with one ONNX Runtime call for all waiting requests, as RSGI and as ASGI."""

import asyncio
import os

import numpy as np
import orjson

from peers.bare_graph import from_environment

graph = from_environment()
_waiting = []


async def _by_yielding(body: bytes) -> bytes:
    """Lets the loop turn once. The first request to resume acts for all."""
    slot = [orjson.loads(body)["observation"], None]
    _waiting.append(slot)
    await asyncio.sleep(0)
    if slot[1] is None:
        for other, action in zip(_waiting, _actions(), strict=True):
            other[1] = action
        _waiting.clear()
    return orjson.dumps({"action": slot[1]})


async def _by_future(body: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    if not _waiting:
        loop.call_soon(_resolve)
    _waiting.append((orjson.loads(body)["observation"], future := loop.create_future()))
    return orjson.dumps({"action": await future})


def _resolve() -> None:
    for (_, future), action in zip(_waiting, _actions(), strict=True):
        if not future.done():  # its caller may have left
            future.set_result(action)
    _waiting.clear()


def _actions() -> list:
    return graph.act(np.array([it[0] for it in _waiting], np.float32)).tolist()


act = {"yielding": _by_yielding, "futures": _by_future}[os.environ["WAIT"]]


async def rsgi(scope, protocol):
    answer = await act(await protocol())
    protocol.response_bytes(200, [("content-type", "application/json")], answer)


async def asgi(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    answer, headers = await act(body), [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": answer})
