"""Every declared field reaches the policy's checks, whichever way it is sent."""

import asyncio
import dataclasses
import inspect
import json

import httpx
import numpy as np
import pytest
from websockets.sync.client import connect

from api.toy_policies import Site, linear, serving
from policyserve import Agents, AsyncClient, Client, Policy
from policyserve.api.limits import Limits
from policyserve.api.v1.actions import Actions, batching_key
from policyserve.client import AsyncRemotePolicy, RemotePolicy
from policyserve.policy import queries
from policyserve.policy.batch import Batch
from policyserve.wire.fields import ACT, ACT_AGENTS, PLURALS

ROW = [1.0, 2.0, 3.0, 4.0]
FIELDS = [field for field in ACT if field.name != "split"]  # an alias adds that one, not a caller
ONE = {
    "state": "none yet",
    "prev_reward": 0.5,
    "agent_id": "pilot",
    "explore": True,
    "seed": 7,
    "include": ["value"],
    "episode_id": "first",
    "step": 3,
    "tags": {"site": "s07"},
    "prev_action": 1,
}
MANY = {PLURALS.get(name, name): [it] * 2 if name in PLURALS else it for name, it in ONE.items()}
ACT_BODY, BATCH_BODY = {"observation": ROW} | ONE, {"observations": [ROW] * 2} | MANY


@pytest.fixture
def rows(monkeypatch):
    """The fields of each row that has been checked, by their names in `act`."""
    seen, complete = [], queries._complete

    def note(function, batch, request, columns, name):
        shared = {it.name: request.get(it.name) for it in FIELDS if not it.plural}
        seen.extend(
            shared | {field: values[row] for field, values in columns.items()}
            for row in range(batch.size)
        )
        return complete(function, batch, request, columns, name)

    monkeypatch.setattr(queries, "_complete", note)
    return seen


def keywords(method):
    return list(inspect.signature(method).parameters)[2:]


def test_the_methods_take_the_declared_fields():
    assert list(ONE) == [field.name for field in FIELDS]
    for kind in (Policy, RemotePolicy, AsyncRemotePolicy):
        assert keywords(kind.act) == list(ONE) and keywords(kind.act_batch) == list(MANY)
        assert [name for name in ONE if name not in inspect.getdoc(kind.act)] == []
    for kind in (Agents, RemotePolicy, AsyncRemotePolicy):
        assert keywords(kind.act_agents) == [it.name for it in ACT_AGENTS if it.name != "split"]


def test_openapi_lists_them(site):
    paths = site.gateway.openapi()["paths"]
    for route, body in {"act": ACT_BODY, "act_batch": BATCH_BODY}.items():
        content = paths[f"/v1/policies/{{policy_id}}/{route}"]["post"]["requestBody"]["content"]
        assert content["application/json"]["schema"]["properties"].keys() == {*body, "split"}


def test_in_process(rows):
    Policy(linear()).act(**ACT_BODY)
    Policy(linear()).act_batch(**BATCH_BODY)
    assert rows == [ONE] * 3


def test_over_http_and_a_stream(http, url, rows):
    http.post("/v1/policies/plain/act", json=ACT_BODY).raise_for_status()
    http.post("/v1/policies/plain/act_batch", json=BATCH_BODY).raise_for_status()
    with connect(f"ws{url.removeprefix('http')}/v1/policies/plain/stream", proxy=None) as stream:
        stream.send(json.dumps(ACT_BODY))
        stream.recv()
    assert rows == [ONE] * 4


def test_joined_in_the_lane(rows):
    requests = [dict(ACT_BODY), dict(ACT_BODY)]
    assert batching_key(requests[0]) == batching_key(requests[1])
    assert Actions(linear(), Limits()).read_acts(requests).size == 2
    assert rows == [ONE] * 2


@pytest.mark.parametrize("name", [field.name for field in ACT if not field.plural])
def test_the_lane_keeps_apart_requests_that_differ_in_a_field_of_the_whole_batch(name):
    values = [True, 1, False, None, "a", "b", ["a"], ["b"], [], {"a": 1}, {"a": 2}]
    requests = [ACT_BODY | {name: value} for value in values]
    assert len(set(map(batching_key, requests))) == len(values)


def test_as_tensors(http, rows):
    def tensor(name, datatype, data, *shape):
        return {"name": name, "datatype": datatype, "shape": [2, *shape], "data": data}

    data = MANY | {"tags": [json.dumps(ONE["tags"])] * 2}
    inputs = [tensor(it.name, it.tensor or "INT64", data[it.plural]) for it in FIELDS if it.plural]
    body = {
        "inputs": [tensor("observation", "FP32", ROW * 2, 4), *inputs],
        "outputs": [{"name": name} for name in ONE["include"]],
        "parameters": {it: ONE[it] for it in ONE.keys() - PLURALS.keys() - {"include"}},
    }
    http.post("/v2/models/plain/infer", json=body).raise_for_status()
    assert rows == [ONE] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_from_the_clients(url, rows, stream):
    async def ask():
        async with AsyncClient(url) as client:
            policy = await client.policy("plain", stream=stream)
            await policy.act(**ACT_BODY)
            await policy.act_batch(**BATCH_BODY)

    asyncio.run(ask())
    with Client(url) as client:
        policy = client.policy("plain", stream=stream)
        policy.act(**ACT_BODY)
        policy.act_batch(**BATCH_BODY)
    assert rows == [ONE] * 6


def test_in_a_batch_that_an_alias_divides(rows):
    site = Site({"a": linear(), "b": linear(1)}, {"live": {"a": 1, "b": 1}})
    names = [f"episode {number}" for number in range(16)]
    body = BATCH_BODY | {name: BATCH_BODY[name] * 8 for name in ("observations", *PLURALS.values())}
    body |= {"episode_ids": names}
    with serving(site) as url, Client(url) as client:
        assert "+" in client.policy("live").act_batch(**body).version
        answer = httpx.post(f"{url}/v1/policies/live/act_batch", json=body, trust_env=False)
        assert "+" in answer.json()["version"]
    assert sorted(row["episode_id"] for row in rows) == sorted(names * 2)
    assert [row | {"episode_id": "first"} for row in rows] == [ONE] * 32


def test_joined_batches_keep_every_column():
    names = [it.name for it in dataclasses.fields(Batch) if it.name not in ("size", "include")]
    batch = Batch(size=1, **dict.fromkeys(names, np.ones(1)))
    joined = Batch.join([batch, batch])
    assert {name: list(getattr(joined, name)) for name in names} == {it: [1, 1] for it in names}
