"""Connections that wait for their caller, within bounds."""

import asyncio
from collections import OrderedDict

from starlette.types import Message, Receive


class IdleConnections:
    """Past `most` connections or `most_bytes` of uploads, the quietest one times out."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._waiting: OrderedDict[asyncio.Timeout, int] = OrderedDict()
        self._bytes = 0

    async def wait(self, receive: Receive, seconds: float | None, size: int = 0) -> Message:
        """The next message of a connection that holds `size` bytes, or a TimeoutError."""
        async with asyncio.timeout(seconds) as timeout:
            self._waiting[timeout] = size
            self._bytes += size
            while len(self._waiting) > self._most or self._bytes > self._most_bytes:
                quietest, freed = self._waiting.popitem(last=False)
                self._bytes -= freed
                if not quietest.expired():
                    quietest.reschedule(0)
            try:
                return await receive()
            finally:
                self._bytes -= self._waiting.pop(timeout, 0)
