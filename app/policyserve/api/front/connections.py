"""An HTTP connection that gives plain requests to the fast lane, and all others to uvicorn.

For a small network, an ASGI request's scope, task and messages cost more than its action. This is
the one file that knows the insides of uvicorn's HTTP protocol.
"""

import asyncio
import itertools
import uuid
from time import monotonic
from typing import Any

import httptools
import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from policyserve.api import problems
from policyserve.api.front.heads import Heads, status_line
from policyserve.api.front.lane import Head
from policyserve.api.front.listener import Evictable

_PATIENCE_S = 0.25  # for the rest of a body; after that BufferingMiddleware waits for it
_NEEDED = (
    "cycle flow loop server_state timeout_keep_alive timeout_keep_alive_task "
    "timeout_keep_alive_handler on_message_begin on_message_complete shutdown "
    "parser headers on_headers_complete handle_websocket_upgrade _should_upgrade "
    "on_response_complete send_400_response _unset_keepalive_if_required"
)

# IDs look like Serve's. A random start and a count are as unique, and far quicker.
_ID_FORMAT = str(uuid.uuid4())[:24].encode() + b"%012x"
_numbers = itertools.count()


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
                    data = self._head_without_offer() + data[offer.args[0] :]
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                    continue
            return

    def _declines_upgrade(self) -> bool:
        if not self.parser.should_upgrade() or self._should_upgrade():
            return False
        return any(name == b"upgrade" for name, _ in self.headers)  # CONNECT has none

    def _head_without_offer(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % it for it in self.headers if it[0] != b"upgrade"]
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

    def __init__(self, heads: Heads, **uvicorns_own: Any) -> None:
        super().__init__(**uvicorns_own)
        self._heads = heads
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
        head = self._heads.read(text) if whole and not self.flow.write_paused else None
        if head is None or len(body) > head.length:
            self._pass_on(data)
        elif len(body) < head.length:
            self._held, self._used, self.quiet_since = data, True, monotonic()
            self._patience = self._patience or self.loop.call_later(_PATIENCE_S, self._pass_on)
        else:
            if self._patience:
                self._patience.cancel()
                self._patience = None
            self.head, self.body, self._in_lane, self._used = head, body, True, True
            self.request_id = head.request_id or _ID_FORMAT % next(_numbers)
            head.lane.take(self)

    def as_scope(self) -> Scope:
        path = self.config.root_path + self.head.path
        return {"path": path, "headers": [(b"x-request-id", self.request_id)]}

    def answer(self, body: bytes) -> None:
        self._write(self.head.answer, body)

    def refuse(self, problem: dict[str, Any]) -> None:
        response = problems.problem_response(problem, "")
        lines = [b"%b: %b\r\n" % it for it in response.raw_headers if it[0] != b"content-length"]
        start = status_line(response.status_code) + b"".join(lines) + self.head.cors
        self._write(start, bytes(response.body))

    def quiet_s(self) -> float:
        return 0 if self._in_lane else super().quiet_s()

    def _write(self, start: bytes, body: bytes) -> None:
        self._in_lane, self.body, transport = False, b"", self.transport
        closes = self._stopping or self.head.closes
        del self.head  # or an idle caller would keep a removed policy in memory
        if transport.is_closing():
            return
        self.quiet_since = monotonic()
        if self._defaults is not self.server_state.default_headers:  # the date has changed
            self._defaults = self.server_state.default_headers
            self._default_lines = b"".join(b"%b: %b\r\n" % it for it in self._defaults)
        if closes:
            start += b"connection: close\r\n"
        transport.write(
            b"%b%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n%b"
            % (start, self._default_lines, len(body), self.request_id, body)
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
