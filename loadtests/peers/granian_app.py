"""Granian with one ONNX Runtime call for all waiting requests, as RSGI and as ASGI."""

import asyncio
import os

import numpy as np
import orjson

from peers.bare_graph import from_environment

graph = from_environment()
_TURNS = range(int(os.environ["TURNS"]))
_waiting = []


async def act(body: bytes) -> bytes:
    """Lets the loop turn. The first request to resume acts for all, which saves a future each."""
    slot = [orjson.loads(body)["observation"], None]
    _waiting.append(slot)
    for _ in _TURNS:
        await asyncio.sleep(0)
    if slot[1] is None:
        actions = graph.act(np.array([it[0] for it in _waiting], np.float32))
        for other, action in zip(_waiting, actions.tolist(), strict=True):
            other[1] = action
        _waiting.clear()
    return orjson.dumps({"action": slot[1]})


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
