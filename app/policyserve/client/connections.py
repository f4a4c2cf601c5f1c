"""One request and its reply, over a kept-alive HTTP connection or a WebSocket.

httptools and websockets do the parsing. Each HTTP library makes a call slower, and a control loop
would pay that at every step: see loadtests/http_libraries.py.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import httptools
import orjson
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus
from websockets.protocol import State
from websockets.uri import parse_uri

from policyserve import errors
from policyserve.client.sockets import Socket
from policyserve.errors import InputError, PolicyServeError, ServerError, UnavailableError
from policyserve.wire.frames import Frames
from policyserve.wire.packing import MSGPACK, unpack

STREAMED = 0
"""The status of a reply that came as a WebSocket message; its body tells whether it is an error."""
_BY_CODE = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, PolicyServeError)
} | {"internal_error": ServerError}

# For the answers of Ray Serve, HAProxy or an ingress, and for codes that only the API has.
_BY_STATUS: dict[int, type[PolicyServeError]] = {
    401: errors.UnauthorizedError,
    403: errors.UnauthorizedError,
    404: errors.NotFoundError,
    408: UnavailableError,
    409: errors.StateVersionError,
    413: errors.TooLargeError,
    422: InputError,
    429: UnavailableError,
    503: UnavailableError,
}


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes
    headers: dict[bytes, bytes] = field(default_factory=dict)


class HttpConnection:
    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.reusable = False

    async def exchange(self, request: bytes) -> Reply:
        await self.socket.send(request)
        parts = _ReplyParts()
        parser = parts.parser = httptools.HttpResponseParser(parts)
        try:
            while not parts.complete:
                if data := await self.socket.receive():
                    parser.feed_data(data)
                elif parts.ends_with_connection():
                    break
                else:
                    raise ConnectionResetError("the server closed the connection")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ServerError("The server's answer is not HTTP. Check the URL's port.") from None
        finally:
            parts.parser = None
        self.reusable = parts.keep_alive
        return Reply(parser.get_status_code(), b"".join(parts.chunks), parts.headers)


class _ReplyParts:
    """Takes httptools' callbacks."""

    parser: Any = None
    has_head = complete = keep_alive = False

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.on_body = self.chunks.append

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_message_complete(self) -> None:
        self.complete = self.parser.get_status_code() >= 200
        self.keep_alive = self.parser.should_keep_alive()

    def ends_with_connection(self) -> bool:
        return self.has_head and not self.headers.keys() & {b"content-length", b"transfer-encoding"}


class StreamConnection:
    def __init__(self, socket: Socket, url: str, headers: dict[str, str]) -> None:
        self.socket = socket
        self.reusable = False
        self._protocol = ClientProtocol(parse_uri("ws" + url.removeprefix("http")), max_size=None)
        self._frames = Frames(self._protocol, math.inf)
        self._headers = headers

    async def exchange(self, request: bytes) -> Reply:
        protocol, frames = self._protocol, self._frames
        if protocol.state is State.CONNECTING and (refusal := await self._shake_hands()):
            return refusal
        outgoing = frames.write(request, is_binary=True)
        while not (message := frames.next_message()):
            if protocol.state is not State.OPEN:
                raise ConnectionResetError("the server closed the stream")
            if outgoing := b"".join([*protocol.data_to_send(), outgoing]):
                await self.socket.send(outgoing)
            outgoing = b""
            if data := await self.socket.receive():
                frames.held += data
            else:
                protocol.receive_eof()
        # Only a refusal of the whole stream answers msgpack with text.
        body, self.reusable = message
        kind = MSGPACK if self.reusable else "application/json"
        return Reply(STREAMED, body, {b"content-type": kind.encode()})

    async def _shake_hands(self) -> Reply | None:
        protocol = self._protocol
        handshake = protocol.connect()
        # Ray Serve's request timeout would otherwise end the stream.
        handshake.headers.update({**self._headers, "x-request-timeout-seconds": "0"})
        protocol.send_request(handshake)
        await self.socket.send(b"".join(protocol.data_to_send()))
        while protocol.state is State.CONNECTING and protocol.handshake_exc is None:
            if not (data := await self.socket.receive()):
                protocol.receive_eof()
            # Line by line, so that the library gets none of the frames that may follow.
            while data and protocol.state is State.CONNECTING:
                line, end, data = data.partition(b"\n")
                protocol.receive_data(line + end)
            self._frames.held += data
        if isinstance(protocol.handshake_exc, InvalidStatus):
            response = protocol.handshake_exc.response
            headers = {k.lower().encode(): v.encode() for k, v in response.headers.raw_items()}
            return Reply(response.status_code, bytes(response.body), headers)
        return None


def read_reply(reply: Reply, url: str) -> Any:
    """The decoded body. Raises UnavailableError exactly when a later try may work."""
    document = _decode(reply, url)
    if 200 <= reply.status < 300 or reply.status == 307:
        return document
    is_problem = isinstance(document, dict) and isinstance(document.get("code"), str)
    if reply.status == STREAMED and not is_problem:
        return document
    if is_problem and "detail" in document:
        status = document.get("status", reply.status)
        kind = _BY_CODE.get(document["code"]) or _BY_STATUS.get(status, ServerError)
        hint = " Set POLICYSERVE_API_KEY, or pass api_key." if status == 401 else ""
        raise kind(f"{document['detail']}{hint} (request {document.get('request_id')})")
    kind = _BY_STATUS.get(reply.status, UnavailableError if reply.status >= 500 else ServerError)
    text = " ".join(reply.body[:200].decode(errors="replace").split())
    raise kind(f"{url} answered {reply.status}: {text or 'no reason given'}")


def retry_after(reply: Reply | None) -> float:
    seconds = reply.headers.get(b"retry-after", b"") if reply else b""
    return float(seconds) if seconds.isdigit() else 0.0


def _decode(reply: Reply, url: str) -> Any:
    kind = reply.headers.get(b"content-type", b"")
    try:
        if b"msgpack" in kind:
            return unpack(reply.body, tuples=True)
        if b"json" in kind:
            return orjson.loads(reply.body)
    except (InputError, ValueError):
        if reply.status < 300:
            raise ServerError(f"{url} gave an answer that is not {kind.decode()}.") from None
    return reply.body.decode(errors="replace")
