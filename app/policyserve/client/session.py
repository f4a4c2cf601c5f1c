"""Requests to one server: its pool of connections, and the retries."""

import json
import math
import os
import random
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from policyserve import nests
from policyserve.client.addresses import parse_url
from policyserve.client.connections import (
    HttpConnection,
    Reply,
    StreamConnection,
    read_reply,
    retry_after,
)
from policyserve.client.sockets import DEADLINE, Socket
from policyserve.errors import InputError, ServerError, UnavailableError, summarize
from policyserve.process.backoff import backoff
from policyserve.wire.packing import MSGPACK

Connection = HttpConnection | StreamConnection

KEY_VARIABLE = "POLICYSERVE_API_KEY"
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 2.0

_HTTP = ""
"""The name of the pool of plain connections. A stream's pool is named by its path."""
_jitter = random.SystemRandom()  # leaves the caller's seeded stream alone


class Answer(NamedTuple):
    document: Any
    location: str | None
    """Where an alias points."""


class Session:
    """Threads or tasks may share one: a connection serves one request at a time."""

    def __init__(
        self, sockets: type[Socket], url: str, api_key: str | None, timeout: float, retries: int
    ) -> None:
        if api_key is None:
            api_key = os.environ.get(KEY_VARIABLE, "")
        _check_options(api_key, timeout, retries)
        self._arguments = sockets, url, api_key, timeout, retries
        self._sockets, self._timeout, self._retries = sockets, timeout, retries
        self._server = parse_url(url)
        self.url = self._server.geturl()
        self._headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key.strip() else {}
        self._head = _lines({"host": self._server.netloc, **self._headers})
        self._idle: dict[str, list[Connection]] = {}
        self._owner: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, self._arguments

    async def get(self, path: str) -> Answer:
        return await self._send(_HTTP, self._request("GET", path, b"", "application/json"))

    async def post_packed(self, path: str, body: bytes) -> Any:
        answer = await self._send(_HTTP, self._request("POST", path, body, MSGPACK))
        if answer.location:  # the ID has become an alias
            path = f"/v1/policies/{answer.location.rpartition('/v1/policies/')[2]}"
            answer = await self._send(_HTTP, self._request("POST", path, body, MSGPACK))
        return answer.document

    async def stream_packed(self, path: str, body: bytes) -> Any:
        return (await self._send(path, body)).document

    async def call(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """A request in JSON. It may be sent more than once, so it must be safe to repeat."""
        try:
            text = b"" if body is None else json.dumps(nests.to_plain(body)).encode()
        except TypeError as error:
            raise InputError(f"The request cannot be sent: {error}.") from None
        request = self._request(method, path, text, "application/json", _lines(headers or {}))
        return (await self._send(_HTTP, request)).document

    async def sleep(self, seconds: float) -> None:
        await self._sockets.sleep(seconds)

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for connections in list(idle.values()):
            with suppress(IndexError):  # another thread may take one meanwhile
                while True:
                    connections.pop().socket.close()

    def _request(self, method: str, path: str, body: bytes, kind: str, extra: str = "") -> bytes:
        return (
            f"{method} {self._server.path}{path} HTTP/1.1\r\n{self._head}{extra}"
            f"content-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode() + body

    async def _send(self, pool: str, request: bytes) -> Answer:
        started, tries, pauses = time.monotonic(), 0, backoff(FIRST_PAUSE, LONGEST_PAUSE)
        while True:
            reply = None
            try:
                reply = await self._try(pool, request)
                location = reply.headers.get(b"location") if reply.status == 307 else None
                return Answer(read_reply(reply, self.url), location.decode() if location else None)
            except ssl.SSLCertVerificationError as error:
                raise ServerError(
                    f"{self.url} has a certificate that is not trusted ({error.verify_message}). "
                    "Set SSL_CERT_FILE to its authority's."
                ) from error
            except (OSError, UnavailableError) as error:
                tries, now = tries + 1, time.monotonic()
                pause = max(next(pauses), retry_after(reply))
                pause = min(pause, LONGEST_PAUSE) * _jitter.uniform(1, 1.25)
                is_late = now - started > 2 * self._timeout or now + pause > DEADLINE.get()
                if tries > self._retries or is_late:
                    raise UnavailableError(f"{self._explain(error)} Tries: {tries}.") from error
            if pool != _HTTP and reply and (stream := self._take_idle(pool)):
                stream.socket.close()  # its replica is full; a new stream may reach another
            await self.sleep(pause)

    async def _try(self, pool: str, request: bytes) -> Reply:
        if connection := self._take_idle(pool):
            try:
                return await self._exchange(pool, connection, request)
            except (ConnectionError, ssl.SSLError):
                pass  # it was closed while idle, which is no failed try
            except TimeoutError:
                if time.monotonic() < DEADLINE.get():
                    self.close()  # the other idle ones may lead to the same silent host
                raise
        return await self._exchange(pool, await self._connect(pool), request)

    def _take_idle(self, pool: str) -> Connection | None:
        if (owner := self._sockets.owner()) != self._owner:
            self.close()
            self._owner = owner
        try:
            return self._idle[pool].pop()
        except LookupError:
            return None

    async def _connect(self, pool: str) -> Connection:
        socket = await self._sockets.connect(self._server, self._timeout)
        if pool == _HTTP:
            return HttpConnection(socket)
        return StreamConnection(socket, self.url + pool, self._headers)

    async def _exchange(self, pool: str, connection: Connection, request: bytes) -> Reply:
        """An interrupted connection is closed, or its late answer would pass for the next one's."""
        connection.reusable = False
        try:
            return await connection.exchange(request)
        finally:
            if connection.reusable:
                self._idle.setdefault(pool, []).append(connection)
            else:
                connection.socket.close()

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError) and time.monotonic() >= DEADLINE.get():
            return f"{self.url} gave no answer before the deadline."
        if isinstance(error, TimeoutError):
            return f"{self.url} gave no answer in {self._timeout:g} s."
        if isinstance(error, OSError):
            return f"{self.url} cannot be reached ({summarize(error)}). Is the server running?"
        return f"{str(error).rstrip('.')}."


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def _check_options(api_key: Any, timeout: Any, retries: Any) -> None:
    if not isinstance(api_key, str) or not re.fullmatch(r"[ -~]*", api_key.strip()):
        raise InputError("api_key: expected one line of ASCII text, received something else.")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout: expected a positive number of seconds, received {timeout!r}.")
    if not isinstance(retries, int) or retries < 0:
        raise InputError(f"retries: expected a whole number from 0, received {retries!r}.")
