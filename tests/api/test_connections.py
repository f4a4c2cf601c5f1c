"""An offer to upgrade costs no body, and a server that is out of connections makes room."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection

import pytest

from api.hosted import Caller, host, hosting, post
from api.toy_policies import linear
from policyserve.api.front import listener

GOOD = {"observation": [1, 2, 3, 4]}
REQUEST = post("plain/act", GOOD)
OFFER = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
HANDSHAKE = (
    b"GET /v1/policies/plain/stream HTTP/1.1\r\nhost: a\r\nupgrade: websocket\r\n"
    b"connection: upgrade\r\nsec-websocket-version: 13\r\n"
    b"sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def hosted(**options):
    return hosting({"plain": host("plain", linear())}, **options)


def with_places(count, servers, **options):
    def make(config):
        servers.append(listener.BoundedServer(config, count))
        return servers[0]

    return hosted(make_server=make, **options)


@pytest.mark.parametrize("lane", [True, False])
def test_an_offer_of_http2_is_passed_over_however_its_bytes_arrive(lane):
    offered, rng = post("plain/act", GOOD, *OFFER), random.Random(0)
    last = post("plain/act", GOOD, "Connection: close, upgrade", "Upgrade: TLS/1.2")
    with hosted(lane=lane) as (url, ordinary):
        with Caller(url, offered) as caller:
            status, _, expected = caller.answer()
        assert (status, bool(ordinary)) == (200, not lane)
        for _ in range(15):
            data = offered * 2 + REQUEST + last
            cuts = sorted(rng.sample(range(len(data)), 3))
            with Caller(url) as caller:
                for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                    caller.send(data[start:end])
                    time.sleep(0.002)
                assert [caller.answer()[2] for _ in range(4)] == [expected] * 4
                assert caller.is_closed()


@pytest.mark.parametrize(
    "sent",
    [b"", REQUEST, REQUEST[:20], REQUEST[:-5], HANDSHAKE],
    ids=["nothing", "a request", "half a head", "half a body", "a stream"],
)
def test_idle_callers_of_any_kind_make_room(monkeypatch, sent):
    monkeypatch.setattr(listener, "_PATIENCE_S", 0.02)
    with with_places(8, servers := []) as (url, _), ExitStack() as stack:
        idle = [stack.enter_context(Caller(url, sent)) for _ in range(14)]
        with Caller(url, REQUEST) as caller:
            assert caller.answer()[0] == 200
            assert len(servers[0].server_state.connections) <= 8
        while idle[0].socket.recv(4096):  # until the server closes it
            pass


@pytest.mark.parametrize("lane", [True, False])
def test_busy_callers_take_turns_and_lose_no_request(monkeypatch, lane):
    monkeypatch.setattr(listener, "_PATIENCE_S", 60)
    answered = [0] * 6

    def call(url, index):
        connection = HTTPConnection(url.removeprefix("http://"), timeout=30)
        while min(answered) < 20:
            connection.request("POST", "/v1/policies/plain/act", json.dumps(GOOD).encode())
            assert "action" in json.load(connection.getresponse())
            answered[index] += 1
        connection.close()

    with with_places(3, [], lane=lane) as (url, _), ThreadPoolExecutor(6) as pool:
        list(pool.map(partial(call, url), range(6)))
    assert min(answered) >= 20
