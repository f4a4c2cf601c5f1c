"""Seeded tests of what reads a stranger's bytes: JSON, msgpack, `/v2` tensors and state tokens."""

import asyncio
import json
import random
import re
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import msgpack_numpy
import numpy as np
import pytest

from api import bad_bodies
from api.toy_policies import Site
from policyserve import InputError, PolicyServeError, nests
from policyserve.api.calls import INFER, Head
from policyserve.api.limits import Limits
from policyserve.api.v2 import tensors
from policyserve.policy.agents import agent_states
from policyserve.policy.state import tokens
from policyserve.wire.json_reader import read_json
from policyserve.wire.packing import pack, unpack

BUDGET = Limits().tensor_budget()
PIECES = [*(bytes([it]) for it in b'[]{},:"\\ -.e0\x00\xff\x90\x81\xc1\xdd'), b"true", b"[]", b""]


def damaged(sound, count):
    rng = random.Random(0)
    for _ in range(count):
        body = bytearray(sound)
        for _ in range(rng.choice([1, 1, 2, 4])):
            start = rng.randrange(len(body))
            body[start : start + rng.randrange(3)] = rng.choice([*PIECES, rng.randbytes(1)])
        yield bytes(body)


def strictly(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a repeated key")
    return dict(pairs)


def outcome(read, refusal):
    try:
        return [nests.to_plain(read())]
    except refusal:
        return None


SHORT = {"a": [1, -2.5e3, True, None], "b": {"a": 'x":\\é', "aa": []}, "bb": ":"}
PIXELS = {"a": np.arange(18000).reshape(30, 200, 3) % 256, "b": "[1,2]"}
FLOATS = {"a": {"b": np.linspace(-1, 1e20, 4200).reshape(-1, 2)}}


@pytest.mark.parametrize(("document", "count"), [(SHORT, 4000), (PIXELS, 50), (FLOATS, 50)])
def test_json_is_read_as_the_standard_library_reads_it_or_refused(document, count):
    sound, seen = json.dumps(nests.to_plain(document)).encode(), set()
    assert (type(nests.leaves(read_json(sound, BUDGET))[0]) is np.ndarray) == (count == 50)
    for body in damaged(sound, count):
        ours = outcome(lambda body=body: read_json(body, BUDGET), InputError)
        theirs = outcome(lambda body=body: json.loads(body, object_pairs_hook=strictly), ValueError)
        assert ours == theirs
        seen.add(ours is None)
    assert seen == {True, False}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_is_read_in_each_encoding_that_editors_and_shells_write(encoding):
    text = json.dumps(SHORT, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    for form in (text, json.dumps(SHORT)):
        assert read_json(form.encode(encoding), BUDGET) == SHORT


def test_msgpack_is_read_as_msgpack_numpy_reads_it_or_refused():
    sound, read = pack({"a": np.arange(6, dtype="u1").reshape(2, 3), "b": [1.5, "x", None]}), 0
    for body in damaged(sound, 4000):
        with suppress(InputError):
            ours = unpack(body, budget=BUDGET)
            if b"nd\xc3" not in body:  # we take any true value for `nd`
                continue
            # What we accept holds no object array, so nothing is unpickled here.
            theirs = msgpack_numpy.unpackb(body, strict_map_key=False)
            assert repr(ours) == repr(theirs)
            read += 1
    assert read > 100


def test_a_damaged_tensor_request_is_refused_or_has_the_shapes_that_it_states():
    inputs = [
        {"name": "a", "datatype": "INT8", "shape": [2, 2], "data": [[1, 2], [3, 4]]},
        {"name": "b", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 10}},
    ]
    head, read = json.dumps({"inputs": inputs}).encode(), 0
    for body in damaged(head + b"\1\0\0\0x\1\0\0\0y", 4000):
        with suppress(InputError):
            head = Head("a", INFER, "", json_length=str(len(body) - 10))
            request = tensors.InferRequest(head, body, BUDGET)
            arrays, stated = (
                tensors.read_inputs([request], Limits()),
                request.document.get("inputs"),
            )
            assert {it["name"]: tuple(it["shape"]) for it in stated or ()} == {
                name: array.shape for name, array in arrays.items()
            }
            read += 1
    assert read > 50


def test_a_damaged_token_never_gives_another_state():
    version, record = "0" * 16, bytes(range(40))
    for token in damaged(tokens.encode(version, record).encode(), 4000):
        with suppress(PolicyServeError):
            assert tokens.decode(token.decode("latin-1"), [version], 40, "state") == record


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


async def costly_refusals(size):
    """Those whose peak is above ten times the body, and a few megabytes."""
    site, costly = Site(bad_bodies.policies(), {"live": {"vector": 1}}), {}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://a") as http:
        for name, path, kind, body in bad_bodies.requests(size):
            Path("/proc/self/clear_refs").write_text("5")  # forgets the last peak
            before = resident("VmRSS")
            answer = await http.post(path, content=body, headers={"content-type": f"a/{kind}"})
            if (peak := resident("VmHWM") - before) > max(10 * size, 16 * 2**20):
                costly[name, path, kind] = peak
            assert answer.status_code in (307, 413, 422) and len(answer.content) < 1000, name
    return costly


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("size", [90_000, pytest.param(8_000_000, marks=pytest.mark.slow)])
def test_a_refusal_takes_little_memory(size):
    assert asyncio.run(costly_refusals(size)) == {}


def test_a_forged_token_of_act_agents_is_never_unpickled(monkeypatch):
    """RLlib patches msgpack like this, for the whole process, when it reads some checkpoints."""
    monkeypatch.setattr("msgpack.unpackb", msgpack_numpy.unpackb)
    monkeypatch.setattr("pickle.loads", lambda data: pytest.fail("unpickled"))
    version = "0" * 16
    forged = msgpack_numpy.packb({"agent": np.array([None], object)})
    with pytest.raises(InputError, match="a token of another kind"):
        agent_states.from_token(tokens.encode(version, forged), version, {})
