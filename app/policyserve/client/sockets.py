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
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from policyserve.client.addresses import Address, dial

P = ParamSpec("P")
T = TypeVar("T")

_READ_SIZE = 2**16

DEADLINE = ContextVar("deadline", default=math.inf)
"""When the current call must be over, by `time.monotonic`. No wait goes past it."""


def time_left(timeout: float) -> float:
    if (left := DEADLINE.get() - time.monotonic()) <= 0:
        raise TimeoutError
    return min(timeout, left)


class Socket(Protocol):
    """Fails with an OSError, which is a TimeoutError after `timeout` seconds of silence."""

    @classmethod
    async def connect(cls, address: Address, timeout: float) -> Self: ...

    @staticmethod
    def owner() -> object:
        """Sockets may be used again only while this stays the same."""

    @staticmethod
    async def sleep(seconds: float) -> None: ...

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes:
        """Empty once the server has closed its side."""

    def close(self) -> None: ...


class BlockingSocket:
    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self._socket, self._timeout = connected, timeout

    @classmethod
    async def connect(cls, address: Address, timeout: float) -> Self:
        connected = dial(address, time_left(timeout))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            connected = _tls().wrap_socket(connected, server_hostname=address.host)
        return cls(connected, timeout)

    @staticmethod
    def owner() -> object:
        return os.getpid()  # a forked child would read its parent's answers

    @staticmethod
    async def sleep(seconds: float) -> None:
        time.sleep(seconds)

    async def send(self, data: bytes) -> None:
        self._timed().sendall(data)

    async def receive(self) -> bytes:
        return self._timed().recv(_READ_SIZE)

    def _timed(self) -> socket.socket:
        if (timeout := time_left(self._timeout)) != self._socket.gettimeout():
            self._socket.settimeout(timeout)
        return self._socket

    def close(self) -> None:
        self._socket.close()

    __del__ = close


class AsyncioSocket:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float
    ) -> None:
        self._reader, self._writer, self._timeout = reader, writer, timeout

    @classmethod
    async def connect(cls, address: Address, timeout: float) -> Self:
        tls: dict[str, Any] = (
            {"ssl": _tls(), "server_hostname": address.host} if address.tls else {}
        )
        async with asyncio.timeout(time_left(timeout)):
            connected = await asyncio.to_thread(dial, address, timeout)
            return cls(*await asyncio.open_connection(sock=connected, **tls), timeout)

    @staticmethod
    def owner() -> object:
        return asyncio.get_running_loop()

    @staticmethod
    async def sleep(seconds: float) -> None:
        await asyncio.sleep(seconds)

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
