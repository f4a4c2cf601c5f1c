"""On the ordinary path, a WebSocket holds a request slot only while its messages keep coming."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from policyserve.api import bodies, problems
from policyserve.api.app import close_with
from policyserve.api.front.idle import IdleConnections
from policyserve.errors import UnavailableError

LINGER_S = 0.1  # a stream that is quiet for longer is idle
UNREAD_S = 5.0
TOO_MANY_IDLE = "Too many idle streams. Reconnect."

_TURN_S = 1.0  # after that even a busy stream queues again
# A Stream watches the connection, so Ray Serve need not.
_UNWATCHED = {b"x-request-timeout-seconds": b"0", b"x-request-disconnect-disabled": b"?1"}
_STREAM_MESSAGES = frozenset(("websocket.accept", "websocket.send", "websocket.close"))


class Stream:
    """One WebSocket to its caller, and a short one to the application for each spell of work."""

    def __init__(
        self,
        app: ASGIApp,
        idle: IdleConnections,
        on_shed: Callable[[bytes, bool], None],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """`on_shed` is given each message that found no slot, and whether it is msgpack."""
        self._on_shed = on_shed
        self._app, self._idle, self._receive, self._send = app, idle, receive, send
        self._scope = {**scope, "headers": list((dict(scope["headers"]) | _UNWATCHED).items())}
        self._unanswered: Message | None = None
        self._accepted = self._closed = False

    async def run(self) -> None:
        await self._receive()
        with suppress(OSError):  # the caller left, or reads no answers
            while True:
                await self._take_turn()
                if self._closed:
                    return
                try:
                    self._unanswered = await self._idle.wait(self._receive, None)
                except TimeoutError:
                    close = {"type": "websocket.close", "code": 1013, "reason": TOO_MANY_IDLE}
                    await self._send(close)
                    return
                if self._unanswered["type"] != "websocket.receive":
                    return

    async def _take_turn(self) -> None:
        answered, ends = asyncio.Event(), monotonic() + _TURN_S
        connected = over = False

        async def receive() -> Message:
            nonlocal connected, over
            if not connected:
                connected = True
                return {"type": "websocket.connect"}
            await answered.wait()  # Serve's proxy would read ahead, without limit
            if self._unanswered is None and monotonic() < ends and not self._closed:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_S):
                        self._unanswered = await self._receive()
            if self._unanswered is None or self._unanswered["type"] != "websocket.receive":
                over = True
                self._closed |= self._unanswered is not None
                return {"type": "websocket.disconnect", "code": 1000}
            answered.clear()
            return self._unanswered

        async def send(message: Message) -> None:
            kind = message["type"]
            if over or self._closed or kind not in _STREAM_MESSAGES:
                return
            if kind == "websocket.send":
                self._unanswered = None
            if kind != "websocket.accept" or not self._accepted:
                self._closed = True  # unless it is sent
                async with asyncio.timeout(UNREAD_S):
                    await self._send(message)
                self._accepted, self._closed = True, kind == "websocket.close"
            answered.set()

        await self._app(dict(self._scope), receive, send)
        if not over and not self._closed:
            await self._turn_away()

    async def _turn_away(self) -> None:
        """The server had no slot, or lost the replica."""
        error = UnavailableError("This policy is full or restarting. Try again shortly.")
        problem = problems.report(error, self._scope)
        if not self._accepted:
            self._closed = True
            await close_with(problem, self._send)
        elif self._unanswered is not None:
            packed = self._unanswered.get("bytes") is not None
            body = self._unanswered["bytes"] if packed else self._unanswered["text"].encode()
            self._on_shed(body, packed)
            await self._send(bodies.stream_message(bodies.encode(problem, packed), packed))
