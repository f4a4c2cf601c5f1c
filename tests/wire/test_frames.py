"""Our frames are the websockets library's, in both directions."""

import random

import pytest
from websockets.frames import Frame
from websockets.protocol import Protocol, Side

from policyserve.wire.frames import Frames

SIZES = 0, 1, 125, 126, 127, 2**16 - 1, 2**16


def pair(side):
    ours = Protocol(side)
    return Frames(ours, 2**20), ours, Protocol(Side(1 - side))


@pytest.mark.parametrize("side", Side)
def test_the_library_reads_what_we_write(side):
    frames, _, other = pair(side)
    sent = [(b"x" * size, is_binary) for size in SIZES for is_binary in (False, True)]
    other.receive_data(b"".join(frames.write(*message) for message in sent))
    assert [(it.data, it.opcode.name == "BINARY") for it in other.events_received()] == sent


@pytest.mark.parametrize("side", Side)
def test_we_read_what_the_library_writes_wherever_it_is_cut(side):
    rng, (frames, ours, other) = random.Random(0), pair(side)
    sent = [(rng.randbytes(rng.choice(SIZES)), rng.random() < 0.5) for _ in range(60)]
    pings = 0
    for body, is_binary in sent:
        send = other.send_binary if is_binary else other.send_text
        if rng.random() < 0.3:
            send(body[:5], fin=False)
            other.send_ping(b"there?")
            other.send_continuation(body[5:], fin=True)
            pings += 1
        else:
            send(body)
    data, found = b"".join(other.data_to_send()), []
    while data:
        size = rng.choice([1, 1, 2, 5, 200, 2**14])
        frames.held += data[:size]
        data = data[size:]
        found += iter(frames.next_message, None)
    assert found == sent
    other.receive_data(b"".join(ours.data_to_send()))
    assert other.events_received() == [Frame(0xA, b"there?")] * pings != []


@pytest.mark.parametrize("side", Side)
def test_nothing_is_read_after_a_close(side):
    frames, _, other = pair(side)
    other.send_close(1000)
    frames.held += b"".join(other.data_to_send()) + pair(Side(1 - side))[0].write(b"late", True)
    assert frames.next_message() is None
