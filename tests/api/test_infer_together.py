"""`/v2` requests that arrive together are one batch, and each is answered as if alone."""

import asyncio
import json
import random
import struct

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box

from api.hosted import Caller, host, hosting, post
from api.toy_policies import echo, linear
from policyserve import Policy, UnavailableError
from policyserve.api.calls import INFER, Head, ask
from policyserve.api.limits import Limits
from policyserve.api.v2.relay import Relay
from policyserve.serving.local_fleet import LocalFleet

TOKEN = Policy(linear(1, recurrent=True)).act([1, 2, 3, 4], state=None).state
FORMATS = {"FP32": "<f", "UINT64": "<Q"}


def infer(name, tensors, its_id=b"r", binary=False, **fields):
    """`tensors` gives each one's datatype, shape and items."""
    inputs, raw = [], b""
    for tensor, (datatype, shape, items) in tensors.items():
        inputs.append({"name": tensor, "datatype": datatype, "shape": shape})
        if not binary:
            inputs[-1]["data"] = items
            continue
        if datatype == "BYTES":
            part = b"".join(struct.pack("<I", len(it)) + it.encode() for it in items)
        else:
            part = b"".join(struct.pack(FORMATS[datatype], it) for it in items)
        inputs[-1]["parameters"], raw = {"binary_data_size": len(part)}, raw + part
    text = json.dumps({"inputs": inputs, **fields}).encode()
    return Head(name, INFER, "/v2", json_length=str(len(text))), its_id, text + raw


def plain(name, value=1, its_id=b"r", **fields):
    return infer(name, {"observation": ("FP32", [1, 4], [value, 0, 0, 0])}, its_id, **fields)


def fleet_of(aliases=(), **hosted):
    fleet = LocalFleet()
    fleet._hosted, fleet._aliases = hosted, dict(aliases)
    return fleet


def mixed_requests(rng):
    """Mostly of one layout, with a few bad ones among them."""
    name, rows, binary = (
        rng.choice(["plain", "memory", "live"]),
        rng.choice([1, 2]),
        rng.random() < 0.5,
    )
    outputs = rng.choice([None, [{"name": "value"}, {"name": "action"}], [{"name": "other"}]])
    shared = {"explore": rng.random() < 0.5, "binary_data_output": rng.random() < 0.5}
    for index in range(10):
        items = [rng.randrange(-3, 3) for _ in range(4 * rows + rng.choice([0] * 18 + [-1, 1]))]
        items[0] = rng.choice([0] * 20 + [float("nan"), 3e38] + [True, "1", [1]] * (not binary))
        tensors = {"observation": ("FP32", [rows, 4], items)}
        if name != "plain":
            states = [rng.choice([TOKEN] * 9 + ["", TOKEN[:-1] + "A"]) for _ in range(rows)]
            tensors["state"] = "BYTES", [rows], states
        if name == "live":
            tensors["episode_id"] = "BYTES", [rows], [f"e{rng.randrange(9)}" for _ in range(rows)]
        key = {
            "episode_id": rng.choice(["a", "b"] * 9 + [""]),
            "step": rng.choice([1, 2] * 9 + [-1]),
        }
        fields = {"id": rng.choice([None, "a", "bc"] * 9 + [7]), "outputs": outputs}
        yield infer(name, tensors, b"r%d" % index, binary, parameters=shared | key, **fields)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_gets_the_answer_or_the_error_that_it_gets_alone():
    async def compare():
        relay, rng, seen = Relay(fleet, Limits()), random.Random(0), set()
        for _ in range(150):
            requests = list(mixed_requests(rng))
            alone = [(await ask(relay, [request]))[0] for request in requests]
            assert await ask(relay, requests) == alone
            seen |= {it["code"] if isinstance(it, dict) else "ok" for it in alone}
        await asyncio.sleep(0.01)
        assert relay.mean_waiting() == 0
        return seen

    functions = {"plain": linear(), "memory": linear(1, True), "new": linear(2, True)}
    hosted = {name: host(name, function) for name, function in functions.items()}
    fleet = fleet_of({"live": {"memory": 1, "new": 1}}, **hosted)
    assert asyncio.run(compare()) >= {"ok", "invalid_input"}


@pytest.mark.parametrize("name", ["a", "live"])
@pytest.mark.parametrize("binary", [True, False])
def test_they_cross_the_gateway_once_and_are_read_once(name, binary, monkeypatch):
    policy = host("a", linear())
    fleet, crossings, sizes = fleet_of({"live": {"a": 1}}, a=policy), [], []
    relay, compute = fleet.relay, policy.batcher.compute
    monkeypatch.setattr(fleet, "relay", lambda *it: crossings.append(it) or relay(*it))
    monkeypatch.setattr(policy.batcher, "compute", lambda *it: sizes.append(it[1]) or compute(*it))
    requests = [
        plain(name, value, binary=binary, id=f"{value:02}", outputs=[{"name": "value"}])
        for value in range(20)
    ]
    answers = [json.loads(body) for _, body in asyncio.run(ask(Relay(fleet, Limits()), requests))]
    assert [(int(it["id"]), *it["outputs"][0]["data"]) for it in answers] == [
        (value, value) for value in range(20)
    ]
    assert (len(crossings), sizes) == (1, [20])


def test_one_requests_items_never_reach_another():
    short, long = ([1, 2, 3], [4, 5, 6, 7, 8])
    requests = [infer("a", {"observation": ("FP32", [1, 4], it)}) for it in (short, long)]
    outcomes = asyncio.run(ask(host("a", linear()).lane, requests))
    assert [it["detail"][-11:] for it in outcomes] == ["received 3.", "received 5."]


def test_an_unknown_output_is_refused_before_anything_is_decided():
    policy = host("a", linear())
    outcomes = asyncio.run(ask(policy.lane, [plain("a", outputs=[{"name": "acton"}])] * 2))
    assert [it["detail"][:40] for it in outcomes] == [
        "outputs: expected names from ['action', "
    ] * 2
    assert policy.meter.samples()["policyserve_observations_total", ()] == 0


def test_an_answers_type_does_not_depend_on_its_neighbours():
    function = echo(Box(-9, 9, (4,), np.float32))
    function.action_space = Box(-9, 9, (4,), np.int64)
    outcomes = asyncio.run(ask(host("a", function).lane, [plain("a", 1.0), plain("a", 1.5)]))
    assert [json.loads(body)["outputs"][0]["datatype"] for _, body in outcomes] == ["INT64", "FP32"]


def test_merged_requests_keep_within_the_largest_batch():
    policy = host("a", linear(), max_batch_size=4)
    request = infer("a", {"observation": ("FP32", [3, 4], [0] * 12)})
    assert all(it[0].status == 200 for it in asyncio.run(ask(policy.lane, [request] * 4)))
    assert policy.meter.samples()["policyserve_batch_size_count", ()] == 4


def test_each_is_logged_under_its_own_key_whether_answered_or_refused(tmp_path):
    async def send():
        await ask(relay, requests[:3])
        policy.lane.limit(0)
        await ask(relay, requests[3:])
        await policy.close()

    policy = host("a", linear(), log=str(tmp_path))
    relay = Relay(fleet_of({"live": {"a": 1}}, a=policy), Limits())
    keys = [{"episode_id": f"e{i}", "step": 0, "tags": f'{{"site": "s{i}"}}'} for i in range(6)]
    requests = [plain("live", its_id=b"r%d" % i, parameters=key) for i, key in enumerate(keys)]
    asyncio.run(send())
    columns = ["request_id", "episode_id", "tags", "alias"]
    files = [next((tmp_path / kind).rglob("*.parquet")) for kind in ("decisions", "refusals")]
    rows = [
        [*row.values()] for it in files for row in pq.read_table(it, columns=columns).to_pylist()
    ]
    assert rows == [[f"r{i}", f"e{i}", [("site", f"s{i}")], "live"] for i in range(6)]


def test_a_batch_that_is_stuck_holds_up_no_other_and_the_gateway_has_a_limit():
    async def send():
        async def stuck_once(policy_id, requests):
            del fleet.relay
            await free.wait()
            raise UnavailableError("Restarting.")

        free, fleet.relay, relay = asyncio.Event(), stuck_once, Relay(fleet, Limits())
        relay.limit(2)
        first = asyncio.create_task(ask(relay, [plain("a")]))
        await asyncio.sleep(0.001)
        answered, full = await ask(relay, [plain("a")] * 2)
        free.set()
        return answered[0].status, full["detail"][:11], (await first)[0]["detail"]

    fleet = fleet_of(a=host("a", linear()))
    assert asyncio.run(send()) == (200, "The gateway", "Restarting.")


def test_from_a_socket_it_is_answered_as_on_the_ordinary_path():
    def sent(path, request):
        head, _, body = request
        headers = f"inference-header-content-length: {head.json_length}", "x-request-id: r"
        return post(path, body, *headers).replace(b"/v1/policies/", b"/v2/models/", 1)

    raw = plain("a", binary=True, parameters={"binary_data_output": True})
    paths = "a", f"a/versions/{linear().version}", "a/versions/1", "b"
    requests = [sent(f"{it}/infer", raw) for it in paths] + [sent("a/infer", plain("a", "x"))]
    seen = {}
    for lane in (True, False):
        with hosting({"a": host("a", linear())}, lane=lane) as (url, ordinary), Caller(url) as it:
            answers = [it.send(request) or it.answer() for request in requests]
        seen[lane] = [(status, head | {"date": ""}, body) for status, head, body in answers]
        assert bool(ordinary) != lane
    assert seen[True] == seen[False]
    assert [status for status, *_ in answers] == [200, 200, 404, 404, 422]
