"""Where connections wait for their caller, within bounds."""

import asyncio
from collections import OrderedDict

from starlette.types import Message, Receive


class WaitingRoom:
    """Past `places` connections or `most_bytes` of uploads, the quietest one must leave."""

    def __init__(self, places: int, most_bytes: int) -> None:
        self._places, self._most_bytes = places, most_bytes
        self._waiting: OrderedDict[asyncio.Timeout, int] = OrderedDict()
        self._bytes = 0

    async def wait(self, receive: Receive, seconds: float | None, size: int = 0) -> Message:
        """The next message of a connection that holds `size` bytes, or a TimeoutError."""
        async with asyncio.timeout(seconds) as place:
            self._waiting[place] = size
            self._bytes += size
            while len(self._waiting) > self._places or self._bytes > self._most_bytes:
                quietest, freed = self._waiting.popitem(last=False)
                self._bytes -= freed
                if not quietest.expired():
                    quietest.reschedule(0)
            try:
                return await receive()
            finally:
                self._bytes -= self._waiting.pop(place, 0)
