"""A WebSocket's messages after its handshake, for the client and the server alike.

The websockets library reads every frame but the commonest, which is a whole message. For that one
its parser would cost more than the action, and a stream would be slower than HTTP.
"""

import os

from websockets.frames import Frame, Opcode, apply_mask  # type: ignore[attr-defined]
from websockets.protocol import Protocol, Side, State

Message = tuple[bytes, bool]
"""Its bytes, and whether it is binary."""

_WHOLE = 0x81, 0x82
"""The first byte of a whole text, and of a whole binary message."""
_MASKED, _MASK_BYTES = 0x80, 4
_SHORT = 126
_LONGER = {126: 2, 127: 8}
"""Lengths that only say how many bytes the real one has."""


class Frames:
    """Add what arrives to `held`. After `next_message`, the library may have something to send."""

    def __init__(self, library: Protocol, most_bytes: float) -> None:
        self.held = bytearray()
        self._library, self._most_bytes = library, most_bytes
        self._is_client = library.side is Side.CLIENT  # only what a client sends is masked
        self._fragments: list[Frame] = []

    def next_message(self) -> Message | None:
        held, masked = self.held, not self._is_client
        while len(held) >= 2 and self._library.state is State.OPEN:
            size, start = held[1] & ~_MASKED, 2
            if more := _LONGER.get(size):
                if len(held) < start + more:
                    return None
                size, start = int.from_bytes(held[start : start + more]), start + more
            start += masked * _MASK_BYTES
            end = start + size
            if (held[1] >= _MASKED) != masked or size > self._most_bytes:  # the library says which
                end = len(held)
            elif end > len(held):
                return None
            elif held[0] in _WHOLE and not self._fragments:
                body, is_binary = held[start:end], held[0] == _WHOLE[True]
                mask = held[start - _MASK_BYTES : start]
                del held[:end]
                return apply_mask(body, mask) if masked else bytes(body), is_binary
            self._library.receive_data(bytes(held[:end]))
            del held[:end]
            if message := self._from_fragments():
                return message
        return None

    def write(self, body: bytes, is_binary: bool) -> bytes:
        if len(body) < _SHORT:
            if not self._is_client:
                return bytes((_WHOLE[is_binary], len(body))) + body
            mask = os.urandom(_MASK_BYTES)
            return bytes((_WHOLE[is_binary], len(body) | _MASKED)) + mask + apply_mask(body, mask)
        frame = Frame(Opcode.BINARY if is_binary else Opcode.TEXT, body)
        return frame.serialize(mask=self._is_client)

    def _from_fragments(self) -> Message | None:
        for event in self._library.events_received():
            if isinstance(event, Frame) and event.opcode <= Opcode.BINARY:
                if event.data or not self._fragments:  # or empty ones could fill the memory
                    self._fragments.append(event)
                if event.fin:
                    parts, self._fragments = self._fragments, []
                    return b"".join(it.data for it in parts), parts[0].opcode is Opcode.BINARY
        return None
