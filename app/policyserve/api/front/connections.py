"""An HTTP connection that gives plain requests to the lane, and all others to uvicorn.

For a small network, an ASGI request's scope, task and messages cost more than its action. This is
the one file that knows the insides of uvicorn's HTTP protocol.
"""

import asyncio
from time import monotonic
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from policyserve.api.calls import AnswerHead, Head, Problem, answer_head
from policyserve.api.front.heads import Heads, PlainHead, new_request_id
from policyserve.api.front.lane_streams import LaneStream, OpenStreams
from policyserve.api.front.listener import Evictable

_PATIENCE_S = 0.25  # for the rest of a body; after that BufferingMiddleware waits for it
_NEEDED = (
    "cycle flow loop server_state timeout_keep_alive timeout_keep_alive_task "
    "timeout_keep_alive_handler on_message_begin on_message_complete shutdown "
    "parser headers on_headers_complete handle_websocket_upgrade _should_upgrade "
    "on_response_complete send_400_response _unset_keepalive_if_required"
)


def check_uvicorn(config: uvicorn.Config) -> None:
    """Raises AttributeError or TypeError if a release has moved what we use."""
    no_loop: Any = object()
    state = ServerState()
    trial = HttpToolsProtocol(config=config, server_state=state, app_state={}, _loop=no_loop)
    for name in _NEEDED.split():
        getattr(trial, name)
    list(state.default_headers)


class Connection(HttpToolsProtocol, Evictable):
    """uvicorn's, except that it can make room, and that it reads on after an offer to upgrade.

    Java's client offers HTTP/2 with each request. The parser takes whatever follows the head of
    such a request for the other protocol, so the request is read again without its offer.
    """

    def __init__(self, **uvicorns_own: Any) -> None:
        super().__init__(**uvicorns_own)
        self.quiet_since = monotonic()
        self._stopping = False

    def data_received(self, data: bytes) -> None:
        self.quiet_since = monotonic()
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as offer:
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                elif self._declines_upgrade():
                    fields = [it for it in self.headers if it[0] != b"upgrade"]
                    data = self._written_head(fields) + data[offer.args[0] :]
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                    continue
            return

    def _declines_upgrade(self) -> bool:
        if not self.parser.should_upgrade() or self._should_upgrade():
            return False
        return any(name == b"upgrade" for name, _ in self.headers)  # CONNECT has none

    def _written_head(self, fields: list[tuple[bytes, bytes]]) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % it for it in fields]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def on_headers_complete(self) -> None:
        if not self._declines_upgrade():
            super().on_headers_complete()
            if self._stopping and self.cycle:
                self.cycle.keep_alive = False

    def on_message_complete(self) -> None:
        if not self._declines_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self.quiet_since = monotonic()
        super().on_response_complete()

    def quiet_s(self) -> float:
        cycle = self.cycle
        owes_answer = cycle and not (cycle.more_body or cycle.response_complete)
        if owes_answer and not self.flow.write_paused:
            return 0
        return super().quiet_s()

    def close_now(self) -> None:
        self.transport.abort()

    def close_after_answer(self) -> None:
        self._stopping = True


class LaneConnection(Connection):
    """While the lane has its request, it is that request's `Call`."""

    head: Head
    body: bytes
    request_id: bytes
    _plain: PlainHead

    def __init__(self, heads: Heads, streams: OpenStreams, **uvicorns_own: Any) -> None:
        super().__init__(**uvicorns_own)
        self._heads, self._streams = heads, streams
        self._held = b""  # the start of a request, or what came behind one
        self._patience: asyncio.TimerHandle | None = None
        self._in_lane = self._mid_message = self._used = False
        self._defaults: Any = None
        self._default_lines = b""

    def data_received(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        if self._in_lane:
            self._held = data
            self.flow.pause_reading()
            return
        if self._mid_message or (self.cycle and not self.cycle.response_complete):
            super().data_received(data)
            return
        text, whole, body = data.partition(b"\r\n\r\n")
        heads, plain = self._heads, None
        if whole and not self.flow.write_paused:
            plain = heads.kept.get(text) or heads.read_post(text)
        if plain is None or len(body) > plain.length or not (taker := heads.find_taker(plain.head)):
            self._pass_on(data)
        elif len(body) < plain.length:
            self._held, self._used, self.quiet_since = data, True, monotonic()
            self._patience = self._patience or self.loop.call_later(_PATIENCE_S, self._pass_on)
        else:
            if self._patience:
                self._patience.cancel()
                self._patience = None
            self._plain, self.head, self.body = plain, plain.head, body
            self._in_lane = self._used = True
            self.request_id = plain.request_id or new_request_id()
            taker.take(self)

    def handle_websocket_upgrade(self) -> None:
        heads, config = self._heads, self.config
        plain = heads.read_handshake(self.url, self.headers)
        if plain and heads.find_taker(plain.head):
            connections: Any = self.server_state.connections
            sizes = config.ws_max_size, config.ws_ping_interval
            stream = LaneStream(plain, heads.find_taker, self._streams, connections, *sizes)
            if stream.accepts(self._written_head(self.headers)):
                connections.discard(self)
                self.transport.set_protocol(stream)
                stream.connection_made(self.transport)
                return
        super().handle_websocket_upgrade()

    def refuse(self, problem: Problem) -> None:
        response = self.head.refusal(problem)
        fields = [it for it in response.headers.items() if it[0] != "content-length"]
        self.answer(answer_head(response.status_code, *fields), bytes(response.body))

    def quiet_s(self) -> float:
        return 0 if self._in_lane else super().quiet_s()

    def answer(self, head: AnswerHead, body: bytes) -> None:
        self._in_lane, self.body, transport = False, b"", self.transport
        closes, extra = self._stopping or self._plain.closes, self._plain.cors
        if transport.is_closing():
            return
        self.quiet_since = monotonic()
        if self._defaults is not self.server_state.default_headers:  # the date has changed
            self._defaults = self.server_state.default_headers
            self._default_lines = b"".join(b"%b: %b\r\n" % it for it in self._defaults)
        if closes:
            extra += b"connection: close\r\n"
        transport.write(
            b"%b%b%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n%b"
            % (head.text, extra, self._default_lines, len(body), self.request_id, body)
        )
        if closes:
            transport.close()
        elif self._held:
            self.flow.resume_reading()
            self.data_received(b"")
        elif self.timeout_keep_alive_task is None:
            self._watch_idleness()

    def _pass_on(self, data: bytes = b"") -> None:
        if self._patience:
            self._patience.cancel()
        data, self._held, self._patience = self._held + data, b"", None
        if not self.transport.is_closing():
            super().data_received(data)

    def _watch_idleness(self) -> None:
        self._used = False
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def timeout_keep_alive_handler(self) -> None:
        """The lane does not restart uvicorn's timer at each request."""
        if (self._used or self._in_lane) and not self.transport.is_closing():
            self._watch_idleness()
        else:
            super().timeout_keep_alive_handler()

    def on_message_begin(self) -> None:
        self._mid_message = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._mid_message = False
        super().on_message_complete()

    def shutdown(self) -> None:
        """The server waits for this connection, and so for the request that it has."""
        self._stopping = True
        if not self._in_lane:
            if self._held:
                self._pass_on()
            super().shutdown()
