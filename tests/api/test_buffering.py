"""Idle streams and stalled uploads hold no request slot, and wait only within bounds."""

import json
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from api.hosted import Caller, host, hosting, post
from api.toy_policies import linear
from policyserve.api.front import buffering
from serving.servers import wait_until

GOOD = {"observation": [1, 2, 3, 4]}
REQUEST = post("plain/act", GOOD)


def one_slot():
    return hosting({"plain": host("plain", linear())}, lane=False, slots=1)


def is_answered(url):
    with Caller(url, REQUEST) as caller:
        return caller.answer()[0] == 200


def stream(url):
    return connect(f"ws{url[4:]}/v1/policies/plain/stream", proxy=None)


def acts(connection):
    connection.send(json.dumps(GOOD))
    return "action" in json.loads(connection.recv(30))


def test_stalled_uploads_lock_nobody_out_and_can_still_finish():
    with one_slot() as (url, _), ExitStack() as stack:
        uploads = [stack.enter_context(Caller(url, REQUEST[:-5])) for _ in range(20)]
        assert is_answered(url)
        for upload in uploads:
            upload.send(REQUEST[-5:])
            assert upload.answer()[0] == 200


def test_idle_streams_lock_nobody_out_and_can_still_act():
    with one_slot() as (url, _), ExitStack() as stack:
        streams = []
        for _ in range(3):
            streams.append(stack.enter_context(stream(url)))
            wait_until(lambda: is_answered(url))
        for connection in streams:
            wait_until(lambda connection=connection: acts(connection))


def test_an_upload_that_stalls_for_long_gets_a_408(monkeypatch):
    monkeypatch.setattr(buffering, "_STALL_S", 0.05)
    with one_slot() as (url, _), Caller(url, REQUEST[:-5]) as caller:
        status, _, body = caller.answer()
        assert (status, caller.is_closed()) == (408, True)
    assert "stalled" in json.loads(body)["detail"]


def test_past_the_places_the_quietest_stream_is_told_to_reconnect(monkeypatch):
    monkeypatch.setattr(buffering, "MOST_IDLE", 1)
    hosted = hosting({"plain": host("plain", linear())})
    with hosted as (url, _), stream(url) as old, stream(url) as new:
        with pytest.raises(ConnectionClosed, match="1013"):
            old.recv(30)
        assert acts(new)


def test_past_the_bytes_an_upload_is_turned_away(monkeypatch):
    monkeypatch.setattr(buffering, "MOST_BUFFERED_BYTES", 10)
    with one_slot() as (url, _), Caller(url, REQUEST[:-5]) as caller:
        assert caller.answer()[0] == 408


@pytest.mark.parametrize("lane", [True, False])
@pytest.mark.parametrize(
    ("given", "kept"),
    [("abc-1", "abc-1"), ("café", "caf%E9"), ("x" * 999, "x" * 256)],
    ids=range(3),
)
def test_the_header_the_problem_and_the_log_have_one_id(caplog, lane, given, kept):
    caplog.set_level("INFO", "policyserve.requests")
    hosted = hosting({"plain": host("plain", linear())}, lane=lane)
    with hosted as (url, _), Caller(url, post("plain/act", {}, f"x-request-id: {given}")) as caller:
        status, headers, body = caller.answer()
    [logged] = [json.loads(record.message)["request_id"] for record in caplog.records]
    assert (status, headers["x-request-id"], json.loads(body)["request_id"]) == (422, kept, kept)
    assert logged == kept
