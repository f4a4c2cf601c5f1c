import json

import msgpack
import pytest
from websockets.sync.client import connect

from api.toy_policies import Site, linear
from policyserve import Policy, UnavailableError
from policyserve.api.limits import Limits


@pytest.fixture(scope="module")
def site():
    limits = Limits(max_body_bytes=1000)
    return Site({"a": linear(recurrent=True)}, {"live": {"a": 1}}, limits=limits)


def stream_of(url, name):
    return connect(f"ws{url[4:]}/v1/policies/{name}/stream", proxy=None)


@pytest.mark.parametrize("codec", [json, msgpack])
def test_a_bad_message_is_answered_and_the_stream_goes_on(url, site, codec):
    def ask(message):
        stream.send(codec.dumps(message))
        return codec.loads(stream.recv(5))

    local, state = Policy(linear(recurrent=True)), None
    site.observed.clear()
    with stream_of(url, "a") as stream:
        for bad, code in [
            ({"observation": [1], "state": None}, "invalid_input"),
            ("x" * 1000, "too_large"),
            ({"observation": [1] * 4, "state": None}, "unavailable"),
        ]:
            site.faults[:] = [UnavailableError("Full.")] * (code == "unavailable")
            assert ask(bad)["code"] == code
            step = local.act([1, -2, 3, 4], state=state)
            answer = ask({"observation": [1, -2, 3, 4], "state": state})
            assert (answer["action"], answer["state"]) == (step.action, step.state)
            state = step.state
    assert site.observed[:2] == [("a", "invalid_input"), ("a", "ok")]


def test_messages_sent_ahead_are_answered_in_order(url):
    with stream_of(url, "a") as stream:
        for i in range(20):
            stream.send(json.dumps({"observation": [i] * 4, "state": None, "include": ["value"]}))
        assert [json.loads(stream.recv(5))["value"] for _ in range(20)] == list(range(0, 80, 4))


@pytest.mark.parametrize(
    ("name", "code"), [("b", "unknown_policy"), ("live", "invalid_input"), ("a/b", "not_found")]
)
def test_a_refused_stream_says_why(url, name, code):
    with stream_of(url, name) as stream:
        assert json.loads(stream.recv(5))["code"] == code
