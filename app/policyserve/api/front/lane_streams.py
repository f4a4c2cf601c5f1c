"""A WebSocket whose messages go from its socket straight to the lane."""

import asyncio
import heapq
from time import monotonic

from websockets.frames import CloseCode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from policyserve.api import bodies
from policyserve.api.calls import AnswerHead, FindTaker, Head, Problem
from policyserve.api.front.heads import PlainHead, new_request_id
from policyserve.api.front.listener import Evictable
from policyserve.api.front.streams import LINGER_S, TOO_MANY_IDLE, UNREAD_S
from policyserve.wire.frames import Frames


class OpenStreams:
    """Past `most_idle` idle ones, the quietest are told to reconnect."""

    def __init__(self, most_idle: int) -> None:
        self.streams: set[LaneStream] = set()
        self._most_idle = most_idle
        self._timer: asyncio.TimerHandle | None = None

    def watch(self) -> None:
        if self._timer is None and len(self.streams) > self._most_idle:
            self._timer = asyncio.get_running_loop().call_later(LINGER_S, self._make_room)

    def _make_room(self) -> None:
        idle = {it: seconds for it in self.streams if (seconds := it.quiet_s()) >= LINGER_S}
        for stream in heapq.nlargest(len(idle) - self._most_idle, idle, idle.__getitem__):
            stream.close(CloseCode.TRY_AGAIN_LATER, TOO_MANY_IDLE)
        self._timer = None
        self.watch()


class LaneStream(asyncio.Protocol, Evictable):
    """While the lane has its message, it is that message's `Call`."""

    head: Head
    body: bytes
    _transport: asyncio.Transport

    def __init__(
        self,
        plain: PlainHead,
        find_taker: FindTaker,
        streams: OpenStreams,
        connections: set[object],
        most_bytes: int,
        ping_s: float | None,
    ) -> None:
        """`connections` are those that the server tells to stop, and waits for."""
        self.request_id = plain.request_id or new_request_id()
        self.quiet_since = monotonic()
        self._heads = plain.head.as_message(False), plain.head.as_message(True)
        self._find_taker, self._streams, self._connections = find_taker, streams, connections
        self._ping_s = ping_s
        self._library = ServerProtocol(max_size=most_bytes)
        self._frames = Frames(self._library, most_bytes)
        self._in_lane = self._blocked = self._paused = self._stopping = False
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def accepts(self, handshake: bytes) -> bool:
        self._library.receive_data(handshake)
        request = next(iter(self._library.events_received()), None)
        if not isinstance(request, Request):
            return False
        self._library.send_response(self._library.accept(request))
        return self._library.state is State.OPEN

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._connections.add(self)
        self._streams.streams.add(self)
        self._streams.watch()
        self._flush()
        self._ping_later()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._streams.streams.discard(self)
        while self._timers:
            self._timers.popitem()[1].cancel()

    def data_received(self, data: bytes) -> None:
        self._frames.held += data
        if self._in_lane or self._blocked:
            self._paused = True
            self._transport.pause_reading()
        else:
            self._read_held()

    def answer(self, head: AnswerHead, body: bytes) -> None:
        self._send(body)

    def refuse(self, problem: Problem) -> None:
        self._send(bodies.encode(problem, self.head.wants_msgpack))

    def pause_writing(self) -> None:
        self._blocked = True
        loop = asyncio.get_running_loop()
        self._timers["unread"] = loop.call_later(UNREAD_S, self._transport.abort)

    def resume_writing(self) -> None:
        self._blocked = False
        self._timers.pop("unread").cancel()
        self._read_held()

    def quiet_s(self) -> float:
        return 0 if self._in_lane else super().quiet_s()

    def close(self, code: int, reason: str = "") -> None:
        if self._library.state is State.OPEN and not self._transport.is_closing():
            self._library.send_close(code, reason)
            self._flush()
        self._streams.streams.discard(self)
        self._transport.close()

    def close_now(self) -> None:
        self.close(CloseCode.SERVICE_RESTART)
        self._transport.abort()

    def shutdown(self) -> None:
        """The server waits for this connection, and so for the message that it has."""
        self._stopping = True
        if not self._in_lane:
            self.close(CloseCode.SERVICE_RESTART)

    def retire(self, within: float) -> None:
        """uvicorn's warning that it will stop, which a WebSocket has no way to pass on."""

    def _read_held(self) -> None:
        if self._in_lane or self._blocked or self._transport.is_closing():
            return
        message = self._frames.next_message()
        self._flush()
        if message:
            self._take(*message)
        elif self._paused and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()

    def _take(self, message: bytes, packed: bool) -> None:
        if not (packed or message.isascii() or _is_utf8(message)):
            return self.close(CloseCode.INVALID_DATA, "A text message must be UTF-8.")
        self.head, self.body = self._heads[packed], message
        if (taker := self._find_taker(self.head)) is None:  # a new handshake is told why
            return self.close(CloseCode.SERVICE_RESTART)
        self._in_lane = True
        return taker.take(self)

    def _send(self, body: bytes) -> None:
        self._in_lane, self.body, packed = False, b"", self.head.wants_msgpack
        if self._transport.is_closing():
            return
        self.quiet_since = monotonic()
        self._transport.write(self._frames.write(body, packed))
        if self._stopping:
            self.shutdown()
        elif self._frames.held or self._paused:
            self._read_held()

    def _flush(self) -> None:
        for data in self._library.data_to_send():
            if data:
                self._transport.write(data)
            else:
                self._transport.close()

    def _ping_later(self) -> None:
        """So that a proxy keeps an idle stream, and TCP notices a caller that has vanished."""

        def ping() -> None:
            if not self._transport.is_closing():
                self._library.send_ping(b"")
                self._flush()
                self._ping_later()

        if self._ping_s:
            self._timers["ping"] = asyncio.get_running_loop().call_later(self._ping_s, ping)


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="replace").encode() == text
