"""A stream that goes straight to the lane behaves as one on the ordinary path does."""

import json
import random
import threading
import time
from contextlib import ExitStack, contextmanager

import msgpack
import pytest
from websockets.client import ClientProtocol
from websockets.frames import Close, Frame, Opcode
from websockets.uri import parse_uri

from api.hosted import Caller, held_policy, host, hosting
from api.toy_policies import linear
from policyserve.api.front import lane_streams
from serving.servers import wait_until


class BareStream:
    """It sends any bytes, and the library reads what comes back."""

    def __init__(self, caller, url, **headers):
        self.send, self._socket = caller.send, caller.socket
        self._library = ClientProtocol(parse_uri(f"ws{url[4:]}/v1/policies/a/stream"))
        handshake = self._library.connect()
        handshake.headers.update(headers)
        self._library.send_request(handshake)
        self.send(b"".join(self._library.data_to_send()))
        self._events = []
        self.status = self.receive().status_code

    def receive(self):
        while not self._events:
            data = self._socket.recv(2**16)
            assert data, "closed"
            self._library.receive_data(data)
            self._events += self._library.events_received()
        return self._events.pop(0)


@contextmanager
def stream(url, **headers):
    with Caller(url) as caller:
        yield BareStream(caller, url, **headers)


def frame(opcode, data, fin=True, mask=True):
    return Frame(opcode, data, fin).serialize(mask=mask)


def request(value, size=0):
    text = json.dumps({"observation": [value, 0, 0, 0], "include": ["value"]})
    return text.ljust(size).encode()


def value_of(answer):
    return (json.loads if answer.opcode is Opcode.TEXT else msgpack.loads)(answer.data).get("value")


@pytest.fixture(scope="module", params=[True, False], ids=["lane", "ordinary"])
def url(request):
    with hosting({"a": host("a", linear())}, lane=request.param) as (url, ordinary):
        yield url
        assert bool(ordinary) != request.param


def test_messages_of_any_size_cut_anywhere_or_sent_ahead_are_answered_in_order(url):
    rng = random.Random(0)
    for _ in range(25):
        frames, expected = [], []
        for value in rng.sample(range(99), 6):
            opcode, body = Opcode.TEXT, request(value, rng.choice([0, 125, 126, 2**16 - 1, 2**16]))
            if rng.random() < 0.3:
                opcode, body = Opcode.BINARY, msgpack.dumps(json.loads(body))
            elif rng.random() < 0.2:
                value, body = None, rng.choice([b"", '{"é": 1}'.encode()])
            if rng.random() < 0.3:
                parts = (opcode, body[:3], False), (Opcode.PONG, b""), (Opcode.CONT, b"", False)
                frames += [*(frame(*part) for part in parts), frame(Opcode.CONT, body[3:])]
            else:
                frames.append(frame(opcode, body))
            expected.append((opcode, value))
        whole, first = b"".join(frames), len(frames[0])
        edges = sorted(
            {0, rng.randrange(9), first, first + 3, rng.randrange(len(whole)), len(whole)}
        )
        with stream(url) as caller:
            for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                caller.send(whole[start:stop])
                time.sleep(0.001)
            answers = [caller.receive() for _ in expected]
        assert [(it.opcode, value_of(it)) for it in answers] == expected


def test_a_ping_is_answered_and_so_is_a_close(url):
    with stream(url) as caller:
        caller.send(frame(Opcode.PING, b"there?"))
        assert caller.receive() == Frame(Opcode.PONG, b"there?")
        caller.send(frame(Opcode.CLOSE, Close(1000, "").serialize()))
        assert Close.parse(caller.receive().data).code == 1000


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (frame(Opcode.TEXT, request(1), mask=False), 1002),
        (b"\xc1" + frame(Opcode.TEXT, request(1))[1:], 1002),
        (frame(Opcode.TEXT, b"{", fin=False) + frame(Opcode.TEXT, request(1)), 1002),
        (frame(Opcode.CONT, b"}"), 1002),
        (frame(Opcode.TEXT, b'{"\xff": 1}'), 1007),
        (b"\x82\xff" + (2**40).to_bytes(8) + bytes(4), 1009),
    ],
    ids=range(6),
)
def test_a_frame_that_breaks_the_protocol_ends_the_stream(url, sent, code):
    with stream(url) as caller:
        caller.send(sent)
        assert Close.parse(caller.receive().data).code == code


def test_a_message_past_the_limit_is_refused_and_the_stream_goes_on(url):
    with stream(url) as caller:
        caller.send(frame(Opcode.TEXT, request(1, 2**23 + 1)) + frame(Opcode.TEXT, request(2)))
        assert json.loads(caller.receive().data)["code"] == "too_large"
        assert value_of(caller.receive()) == 2


def test_a_wrong_key_or_origin_gets_no_action(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_API_KEYS", "sesame")
    with hosting({"a": host("a", linear())}) as (url, _):
        with stream(url, authorization="Bearer other") as caller:
            assert json.loads(caller.receive().data)["code"] == "unauthorized"
        with stream(url, authorization="Bearer sesame", origin="http://a.example") as caller:
            assert caller.status == 403


def test_a_stream_follows_its_policy_and_ends_with_it():
    hosted = {"a": host("a", linear())}
    with hosting(hosted) as (url, _), stream(url) as caller:
        hosted["a"] = host("a", linear(1))
        caller.send(frame(Opcode.TEXT, request(1)))
        assert json.loads(caller.receive().data)["version"] == linear(1).version
        del hosted["a"]
        caller.send(frame(Opcode.TEXT, request(1)))
        assert Close.parse(caller.receive().data).code == 1012


def test_it_reads_on_after_a_message_that_came_while_it_was_busy():
    policy, free = held_policy("a")
    with hosting({"a": policy}) as (url, _), stream(url) as caller:
        caller.send(frame(Opcode.TEXT, request(1)))
        wait_until(lambda: policy.lane.waiting)
        caller.send(frame(Opcode.TEXT, request(2)))
        time.sleep(0.05)
        free.set()
        assert [value_of(caller.receive()) for _ in range(2)] == [1, 2]
        caller.send(frame(Opcode.TEXT, request(3)))
        assert value_of(caller.receive()) == 3


def test_a_server_that_stops_first_answers_the_message_that_it_has():
    policy, free = held_policy("a")
    with ExitStack() as stack:
        with hosting({"a": policy}) as (url, _):
            idle, busy = (stack.enter_context(stream(url)) for _ in range(2))
            busy.send(frame(Opcode.TEXT, request(7)))
            wait_until(lambda: policy.lane.waiting)
            threading.Thread(target=lambda: idle.receive() and free.set()).start()
        assert value_of(busy.receive()) == 7
        assert Close.parse(busy.receive().data).code == 1012


def test_a_caller_that_reads_no_answers_is_cut_off(monkeypatch):
    monkeypatch.setattr(lane_streams, "UNREAD_S", 0.05)
    long_problem = frame(Opcode.TEXT, b'{"unknown": 1}')
    with (
        hosting({"a": host("a", linear())}) as (url, _),
        stream(url) as caller,
        pytest.raises(ConnectionError),
    ):
        for _ in range(10_000):
            caller.send(long_problem * 1000)


def test_an_idle_stream_is_pinged():
    with hosting({"a": host("a", linear())}, ws_ping_interval=0.01) as (url, _), stream(url) as it:
        assert [it.receive().opcode for _ in range(2)] == [Opcode.PING] * 2
