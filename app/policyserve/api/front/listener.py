"""A uvicorn server that never takes more connections than it has open files for.

uvicorn accepts until the process has no file left. Idle callers then lock out every other caller,
and the decision log too. Here the quietest make room, while new ones wait in the kernel's backlog.
"""

import asyncio
import heapq
import socket
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from time import monotonic
from typing import Any

import uvicorn

_MOST_FILES = 10_240 if sys.platform == "darwin" else 65_536
_PATIENCE_S = 0.5
_RETRY_S = 0.01


def raise_file_limit() -> int:
    """Take the open files that the system allows, and give their number."""
    if sys.platform == "win32":
        return _MOST_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return max(soft, most)


class Evictable(ABC):
    """A connection that can be told to make room."""

    quiet_since: float
    """When its caller last sent something, or was answered."""

    def quiet_s(self) -> float:
        """For how long the server has waited for its caller."""
        return monotonic() - self.quiet_since

    @abstractmethod
    def close_now(self) -> None: ...

    def close_after_answer(self) -> None:  # noqa: B027
        """Where the protocol can say so, which costs the caller no request."""


class _Opening(Evictable):
    """One that uvicorn does not have yet, as during a TLS handshake."""

    def __init__(self, task: "asyncio.Task[None]") -> None:
        self.quiet_since, self._task = monotonic(), task

    def close_now(self) -> None:
        self._task.cancel()


def _evictable(stream_class: Any) -> Any:
    class EvictableStream(stream_class, Evictable):
        def connection_made(self, transport: asyncio.Transport) -> None:
            self.quiet_since = monotonic()
            super().connection_made(transport)

        def data_received(self, data: bytes) -> None:
            self.quiet_since = monotonic()
            super().data_received(data)

        def close_now(self) -> None:
            if not self.transport.is_closing():
                self.shutdown()
            self.transport.abort()

    return EvictableStream


class BoundedServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, most_connections: int) -> None:
        """`config` has been through `put_in_front`."""
        super().__init__(config)
        config.ws_protocol_class = _evictable(config.ws_protocol_class)
        self._most = most_connections
        self._opening: dict[asyncio.Task[None], _Opening] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [listener] = sockets or []
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        await super().startup([])
        self._accepting = asyncio.create_task(self._accept(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        tasks = [self._accepting, *self._opening]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            patience_s = _PATIENCE_S
            while len(self.server_state.connections) + len(self._opening) >= self._most:
                await self._make_room(patience_s)
                patience_s -= _RETRY_S  # by rounds, since a slow server's callers are not quiet
            try:
                connection = await _next_connection(listener)
            except ConnectionError:  # the caller has left
                continue
            except OSError:  # something else has taken the files
                await self._make_room(_PATIENCE_S)
                continue
            task = asyncio.create_task(self._start_protocol(connection))
            self._opening[task] = _Opening(task)
            task.add_done_callback(self._opening.pop)

    async def _start_protocol(self, connection: socket.socket) -> None:
        protocol: Any = self.config.http_protocol_class
        with suppress(OSError):  # a TLS handshake failed
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol(config=self.config, server_state=self.server_state, app_state={}),
                connection,
                ssl=self.config.ssl,
            )

    async def _make_room(self, patience_s: float) -> None:
        """Many go at once, so that a crowd does not cost a search for each caller."""
        await asyncio.sleep(_RETRY_S)  # first, so that what has just arrived is read
        every: list[Any] = [*self.server_state.connections, *self._opening.values()]
        quiet = {it: it.quiet_s() for it in every if isinstance(it, Evictable)}
        for connection in heapq.nlargest(1 + self._most // 16, quiet, quiet.__getitem__):
            if quiet[connection] > max(patience_s, _RETRY_S):
                connection.close_now()
            else:
                connection.close_after_answer()
        await asyncio.sleep(_RETRY_S)


async def _next_connection(listener: socket.socket) -> socket.socket:
    try:
        return listener.accept()[0]  # uvloop's would take only one at each turn of the loop
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]
