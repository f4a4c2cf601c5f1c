"""The fast lane answers as the ordinary path does, and keeps every limit."""

import asyncio
import json
import logging
import random
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.hosted import Caller, held_policy, host, hosting, post
from api.toy_policies import echo, linear
from policyserve import Policy
from policyserve.api.v1.actions import Actions
from policyserve.wire.packing import pack

GOOD = {"observation": [1, 2, 3, 4], "include": ["value"]}
PACKED = "content-type: application/msgpack"
NESTED = Dict(a=Tuple([Discrete(3), Box(0, 9, (2,), np.int64)]), b=Box(0, 1, (2,)))


def policies():
    functions = {"plain": linear(), "memory": linear(1, recurrent=True), "nested": echo(NESTED)}
    return {name: host(name, function) for name, function in functions.items()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def one_turn(url, policy):
    """Holds the event loop, so that whatever is sent meanwhile arrives together."""
    held, free = threading.Event(), threading.Event()

    def hold(*args):
        del policy.batcher._answer
        policy.batcher._answer(*args)
        asyncio.get_running_loop().call_soon(lambda: (held.set(), free.wait(30)))

    policy.batcher._answer = hold
    with Caller(url, post("plain/act", GOOD)):
        assert held.wait(30)
        yield
        free.set()


def together(url, policy, requests):
    with ExitStack() as stack:
        callers = [stack.enter_context(Caller(url, post("plain/act", GOOD))) for _ in requests]
        for caller in callers:
            caller.answer()
        with one_turn(url, policy):
            for caller, request in zip(callers, requests, strict=True):
                caller.send(request)
        return [caller.answer() for caller in callers]


@pytest.fixture(scope="module")
def served():
    hosted = policies()
    with hosting(hosted) as (url, ordinary):
        yield url, ordinary, hosted


def mixed_requests(rng):
    """Mostly sound and alike, so that they are merged, with a few bad ones among them."""
    token = Policy(linear(1, recurrent=True)).act([1, 2, 3, 4], state=None).state
    odd = [True, None, "1", 1e39, 0.5, 2**63 + 1, 2**53 + 1, -1, [1], {}]

    def number():
        return rng.choice(odd) if rng.random() < 0.02 else rng.randrange(3)

    name = rng.choice(["plain", "memory", "nested"])
    fields = rng.sample(["explore", "include", "prev_reward", "episode_id", "state", "obs"], 2)
    for index in range(12):
        body = {"observation": [number() for _ in range(4)], "seed": number()}
        if name == "nested":
            body["observation"] = {"a": [number(), [number(), number()]], "b": [number(), 0.5]}
        elif rng.random() < 0.04:
            body["observation"] = rng.choice([[True] * 4, [1, 2, 3], np.arange(4)])
        if name == "memory":
            body["state"] = rng.choice([None, token, token, token[:-2]])
        choices = {
            "explore": [True, True, False, 1],
            "include": [["value"], ["value"], [], "value"],
            "prev_reward": [0.5, 1, None, number()],
            "episode_id": ["a", "b", None, ""],
            "state": [None, None, None, token],
        }
        body |= {field: rng.choice(choices[field]) for field in fields if field in choices}
        if body["seed"] is None:
            body["seed"] = 1
        route, headers = "act", [f"x-request-id: r{index}"]
        if rng.random() < 0.1:
            route, body = "act_batch", {"observations": [body["observation"]] * 2}
        if rng.random() < 0.3 or isinstance(body.get("observation"), np.ndarray):
            yield post(f"{name}/{route}", pack(body), PACKED, *headers)
        else:
            yield post(f"{name}/{route}", json.dumps(body, default=str).encode(), *headers)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_answers_errors_and_counts_are_those_of_the_ordinary_path():
    rng, seen = random.Random(0), {}
    rounds = [list(mixed_requests(rng)) for _ in range(40)]
    for lane in (True, False):
        hosted = policies()
        with hosting(hosted, lane=lane) as (url, ordinary):
            answers = [it for sent in rounds for it in together(url, hosted["plain"], sent)]
        assert bool(ordinary) != lane
        counts = {
            (name, series): value
            for name, policy in hosted.items()
            for series, value in policy.meter.samples().items()
            if series[0].endswith(("_total", "request_seconds_count"))
        }
        seen[lane] = (
            [(status, {**head, "date": ""}, body) for status, head, body in answers],
            counts,
        )
    assert seen[True] == seen[False]
    assert {status for status, *_ in seen[True][0]} == {200, 409, 422}


def test_requests_of_one_turn_are_checked_and_computed_once(served, monkeypatch):
    url, _, hosted = served
    read, sizes = Actions.read_act_batch, []
    monkeypatch.setattr(Actions, "read_act_batch", lambda *it: sizes.append(it[1]) or read(*it))
    requests = [post("plain/act", GOOD | {"observation": [i] * 4}) for i in range(20)]
    answers = together(url, hosted["plain"], requests)
    assert [json.loads(body)["value"] for *_, body in answers] == list(range(0, 80, 4))
    assert len(sizes[-1]["observations"]) == 20
    assert len({head["x-request-id"] for _, head, _ in answers}) == 20


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_the_guilty_request_of_a_turn_fails(served):
    url, _, hosted = served
    rows = [1] * 4, [3e38] * 4, [2] * 4
    function = hosted["plain"].function
    weights, function.network.weights = function.network.weights, np.full((4, 2), 9, np.float32)
    answers = together(url, hosted["plain"], [post("plain/act", {"observation": r}) for r in rows])
    function.network.weights = weights
    assert [json.loads(body).get("code") for *_, body in answers] == [None, "action_failed", None]


def test_past_the_queue_limit_callers_get_a_503():
    hosted = policies()
    hosted["memory"].batcher.most_waiting = 3
    with hosting(hosted) as (url, _):
        for _ in range(2):
            sent = [post("memory/act", GOOD | {"state": None})] * 8
            answers = together(url, hosted["plain"], sent)
            outcomes = sorted((status, head.get("retry-after")) for status, head, _ in answers)
            assert outcomes == [(200, None)] * 3 + [(503, "1")] * 5
    assert hosted["memory"].lane.mean_waiting() > 0
    assert hosted["memory"].lane.mean_waiting() == hosted["memory"].lane.waiting == 0


def test_a_key_is_needed_even_after_a_good_request_on_the_connection(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_API_KEYS", "sesame")
    with hosting(policies()) as (url, ordinary), Caller(url) as caller:
        for key, status in [("sesame", 200), ("sesamf", 401), (None, 401), ("sesame", 200)]:
            caller.send(post("plain/act", GOOD, *[f"authorization: Bearer {key}"] * bool(key)))
            assert caller.answer()[0] == status
        assert len(ordinary) == 2


CHUNKED = (
    b"POST /v1/policies/plain/act HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
    b'1a\r\n{"observation": [1,2,3,4]}\r\n0\r\n\r\n'
)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (CHUNKED, 200),
        (post("plain/act/", GOOD), 200),
        (post("plain/act", json.dumps(GOOD).encode() + b" " * 2**18), 200),
        (post("plain/act", GOOD, "content-length: 3"), 400),
        (post("plain/act", GOOD, "transfer-encoding: chunked"), 400),
        (post("plain/act", GOOD, "x: a\ncontent-length: 3"), 400),
        (post("plain/act", GOOD, "content-encoding: gzip"), 415),
        (post("plain/act", b"").replace(b"length: 0", b"length: 9000000"), 413),
        (post("other/act", GOOD), 404),
    ],
    ids=range(9),
)
def test_whatever_is_unusual_is_left_to_uvicorn(served, sent, status):
    with Caller(served[0], sent) as caller:
        assert caller.answer()[0] == status


def test_requests_cut_anywhere_or_sent_ahead_are_answered_in_order(served):
    rng = random.Random(0)
    inner = post("plain/act", GOOD)  # as a body, it must never be taken for a request
    for _ in range(20):
        values = [rng.randrange(99) for _ in range(5)]
        sent = [post("plain/act", GOOD | {"observation": [value, 0, 0, 0]}) for value in values]
        sent.insert(2, post("plain/act/", inner))
        whole = b"".join(sent)
        start = whole.index(inner)
        cuts = {start, start + len(inner), len(sent[0]), *rng.sample(range(len(whole)), 4)}
        edges = sorted({0, len(whole), *cuts})
        with Caller(served[0]) as caller:
            for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                caller.send(whole[start:stop])
                time.sleep(0.001)
            found = [json.loads(caller.answer()[2]).get("value") for _ in sent]
        assert found == [*values[:2], None, *values[2:]]


def test_a_slow_body_goes_on_to_the_ordinary_path(served):
    url, ordinary, _ = served
    sent = post("plain/act", GOOD)
    with Caller(url, sent[:-5]) as caller:
        time.sleep(0.4)
        caller.send(sent[-5:])
        assert caller.answer()[0] == 200
        ordinary.clear()
        caller.send(sent)
        assert caller.answer()[0] == 200
    assert not ordinary


def test_an_idle_connection_is_closed_and_so_is_one_that_asks():
    with hosting(policies(), timeout_keep_alive=0.05) as (url, _):
        for headers in ((), ("connection: close",)):
            with Caller(url, post("plain/act", GOOD, *headers)) as caller:
                assert caller.answer()[0] == 200
                assert caller.is_closed()


def test_a_server_that_stops_first_answers_what_the_lane_has():
    policy, free = held_policy("plain")
    with ExitStack() as stack, hosting({"plain": policy}) as (url, ordinary):
        idle = stack.enter_context(Caller(url))
        busy = stack.enter_context(Caller(url, post("plain/act", GOOD)))
        wait_until(lambda: policy.lane.waiting)
        threading.Thread(target=lambda: idle.is_closed() and free.set()).start()
        answers = stack.pop_all()
    with answers:
        status, headers, _ = busy.answer()
    assert (status, headers["connection"], ordinary) == (200, "close", [])


@pytest.mark.parametrize("lane", [True, False])
def test_another_modules_agent_is_answered_counted_and_logged_once(caplog, lane):
    policy = host("plain", linear(), other_agents=("prey",))
    batch = {"observations": [[0] * 4] * 3, "agent_ids": ["prey", "hunter", "prey"]}
    sent = [post("plain/act", GOOD | {"agent_id": it}) for it in ("prey", "hunter", "prey")]
    with hosting({"plain": policy}, lane=lane) as (url, _):
        answers = together(url, policy, [*sent, post("plain/act_batch", batch)])
    assert {status for status, *_ in answers} == {200}
    assert policy.meter.samples()["policyserve_wrong_agent_total", ()] == 4
    [record] = [json.loads(it.message) for it in caplog.records if it.levelno == logging.WARNING]
    assert (record["event"], record["agent_id"]) == ("wrong_agent", "prey")


@pytest.mark.parametrize("cause", ["switched off", "uvicorn moved"])
def test_without_the_lane_requests_take_the_ordinary_path(monkeypatch, caplog, cause):
    if cause == "switched off":
        monkeypatch.setenv("POLICYSERVE_FAST_LANE", "0")
    else:
        monkeypatch.delattr(HttpToolsProtocol, "on_message_begin")
    with hosting(policies(), http="h11") as (url, ordinary):
        for _ in range(2):
            with Caller(url, post("plain/act", GOOD)) as caller:
                assert caller.answer()[0] == 200
    assert len(ordinary) == 2
    assert caplog.text.count("fast lane") == (cause == "uvicorn moved")


def test_guards_hold_in_the_lane_and_refuse_only_the_request_that_is_outside():
    guarded = echo(Box(-5, 5, (1,))).guarded({"high": 1, "strict": True})
    hosted = policies() | {"guarded": host("guarded", guarded)}
    sent = [post("guarded/act", {"observation": [it]}) for it in (0.5, 9, 3, 4)]
    with hosting(hosted) as (url, ordinary):
        answers = [json.loads(body) for *_, body in together(url, hosted["plain"], sent)]
    found = [answer.get("action") or answer["code"] for answer in answers]
    assert (found, ordinary) == ([[0.5], "observation_outside_space", [1], [1]], [])
    samples, name = hosted["guarded"].meter.samples(), "policyserve_guard_interventions_total"
    assert [samples[name, (("guard", kind),)] for kind in ("bounds", "change")] == [2, 0]
    assert hosted["guarded"].app.policy_description["guards"] == {"high": 1, "strict": True}


def test_the_lane_logs_each_decision_under_its_own_key_and_draws_from_it(tmp_path):
    hosted = {"plain": host("plain", linear()), "log": host("log", linear(), log=str(tmp_path))}
    local, sent = Policy(linear()), []
    keys = [{"episode_id": f"e{i % 3}", "step": i} for i in range(24)]
    for key in keys:
        body = {"observation": [0, 0, 0, key["step"] / 99], "explore": True}
        sent.append(post("log/act", body | key, f"x-request-id: r{key['step']}"))
        key["action"] = local.act(**body, **key).action
    sent.append(post("log/rewards", {"episode_id": "e0", "step": 0, "reward": 1}))
    with hosting(hosted) as (url, ordinary):
        *answers, reward = together(url, hosted["plain"], sent)
    asyncio.run(hosted["log"].close())
    assert [json.loads(body)["action"] for *_, body in answers] == [it["action"] for it in keys]
    assert (reward[0], json.loads(reward[2]), ordinary) == (202, {"accepted": 1, "dropped": 0}, [])
    [file] = (tmp_path / "decisions").rglob("*.parquet")
    rows = pq.read_table(file, columns=[*keys[0], "request_id"]).sort_by("step").to_pylist()
    assert rows == [key | {"request_id": f"r{key['step']}"} for key in keys]
