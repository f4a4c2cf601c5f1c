"""The only code that differs between the two clients.

Everything above it is written once, as coroutines. On blocking sockets those never suspend, so
`blocking` runs them to their end with no event loop.
"""

import asyncio
import math
import os
import socket
import ssl
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from urllib.parse import SplitResult

from policyserve.client.addresses import dial

P = ParamSpec("P")
T = TypeVar("T")

_READ_SIZE = 2**16

DEADLINE = ContextVar("deadline", default=math.inf)
"""When the current call must be over, by `time.monotonic`. No wait goes past it."""


def time_left(timeout: float) -> float:
    if (left := DEADLINE.get() - time.monotonic()) <= 0:
        raise TimeoutError
    return min(timeout, left)


class BlockingSocket:
    """Fails with an OSError, which is a TimeoutError after `timeout` seconds of silence."""

    owner = staticmethod(os.getpid)  # a forked child would read its parent's answers

    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self._socket, self._timeout = connected, timeout

    @classmethod
    async def connect(cls, server: SplitResult, timeout: float) -> Self:
        connected = dial(server, time_left(timeout))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.scheme == "https":
            connected = _tls().wrap_socket(connected, server_hostname=server.hostname)
        return cls(connected, timeout)

    @staticmethod
    async def sleep(seconds: float) -> None:
        time.sleep(seconds)

    async def send(self, data: bytes) -> None:
        self._timed().sendall(data)

    async def receive(self) -> bytes:
        """Empty once the server has closed its side."""
        return self._timed().recv(_READ_SIZE)

    def _timed(self) -> socket.socket:
        if (timeout := time_left(self._timeout)) != self._socket.gettimeout():
            self._socket.settimeout(timeout)
        return self._socket

    def close(self) -> None:
        self._socket.close()

    __del__ = close


class AsyncioSocket:
    owner = staticmethod(asyncio.get_running_loop)
    sleep = staticmethod(asyncio.sleep)

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float
    ) -> None:
        self._reader, self._writer, self._timeout = reader, writer, timeout

    @classmethod
    async def connect(cls, server: SplitResult, timeout: float) -> Self:
        tls: dict[str, Any] = {}
        if server.scheme == "https":
            tls = {"ssl": _tls(), "server_hostname": server.hostname}
        async with asyncio.timeout(time_left(timeout)):
            connected = await asyncio.to_thread(dial, server, timeout)
            return cls(*await asyncio.open_connection(sock=connected, **tls), timeout)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the server closed the connection")
        self._writer.write(data)  # no need to drain: nothing more is sent until it is answered

    async def receive(self) -> bytes:
        async with asyncio.timeout(time_left(self._timeout)):
            return await self._reader.read(_READ_SIZE)

    def close(self) -> None:
        with suppress(RuntimeError):  # its event loop has ended
            self._writer.transport.abort()


Socket = BlockingSocket | AsyncioSocket
"""One may be used again only while its class's `owner()` stays the same."""


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The plain method that an async one is, when its object uses blocking sockets."""

    @wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            method(self, *args, **kwargs).send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        raise RuntimeError(f"{method.__name__} waited for an event loop")

    return run


def awaitable(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async method that a plain one is, when what it returns comes from an async one."""

    @wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self, *args, **kwargs)  # type: ignore[misc, no-any-return]

    return run


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
