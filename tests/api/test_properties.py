"""Any member of any space comes back exactly, and no body whatever is answered with a 5xx."""

import json

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from api.toy_policies import Site, echo, linear
from policyserve import Client, Policy, nests, spaces
from policyserve.wire.packing import pack

quick = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
shapes = hnp.array_shapes(min_dims=0, max_dims=3, max_side=3)


def whole_box(shape, dtype):
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, dtype.type)
    return Box(0, 1, shape, dtype.type)


DTYPES = map(np.dtype, ["f2", "f4", "f8", "u1", "i2", "i4", "i8", "u8", "?"])
leaf_spaces = st.one_of(
    st.builds(whole_box, shapes, st.sampled_from(list(DTYPES))),
    st.builds(Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(MultiBinary, st.integers(1, 4)),
)
keys = st.sampled_from(["a", "nd", "data", "é:[", "b c"])
any_space = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(keys, parts, min_size=1, max_size=3).map(Dict)
    ),
    max_leaves=5,
)


def batch_of(space, count, draw):
    def leaf(part):
        if not isinstance(part, Box):
            return spaces.examples(part, count, draw(st.integers(0, 99)))
        elements = None
        if part.dtype.kind == "f":
            most = float(np.finfo("f2" if part.dtype == "f2" else "f4").max)
            elements = st.floats(-most, most, width=8 * part.dtype.itemsize)
        elif part.dtype == "u8":  # JSON cannot mix larger ones with small ones in one array
            elements = st.integers(0, 2**63 - 1)
        return draw(hnp.arrays(part.dtype, (count, *part.shape), elements=elements))

    return nests.map_leaves(leaf, spaces.structure(space))


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes() and ours.flags.writeable
    else:
        assert repr(ours) == repr(theirs)


@pytest.fixture(scope="module")
def site():
    nested = echo(Dict(a=Tuple([Discrete(3), Box(0, 9, (2,), np.uint8)])))
    return Site({"memory": linear(recurrent=True), "nested": nested}, {"live": {"echo": 1}})


@settings(quick, max_examples=40)
@given(space=any_space, count=st.integers(1, 3), data=st.data())
def test_round_trips_are_exact(site, url, http, space, count, data):
    function = echo(space)
    site.add("echo", function)
    stacked = batch_of(space, count, data.draw)
    rows = [nests.take(stacked, row) for row in range(count)]
    local = Policy(function).act_batch(rows).actions
    first = Policy(function).act(rows[0]).action
    assert nests.to_plain(local) == nests.to_plain(rows)

    with Client(url) as client:
        for remote in (client.policy("echo", stream=True), client.policy("live")):
            assert remote.observation_space == space
            assert_identical(remote.act(rows[0]).action, first)
            assert_identical(remote.act_batch(rows).actions, local)
            assert_identical(remote.act_batch(stacked).actions, local)

    plain = nests.to_plain(rows)
    answer = http.post("/v1/policies/echo/act_batch", json={"observations": plain})
    assert answer.json()["actions"] == plain
    example = http.get("/v1/policies/echo").json()["example_request"]
    assert http.post("/v1/policies/echo/act", json=example).status_code == 200


WORDS = "observation state seed include explore prev_reward agent_id a nd type shape data <f4 value"
words = st.sampled_from(WORDS.split())
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | words
json_values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=4) | st.dictionaries(words, v, max_size=4), max_leaves=8
)
packed_values = st.recursive(
    scalars | st.binary(max_size=8) | hnp.arrays(st.sampled_from(["f2", "u8", "?", "i1"]), shapes),
    lambda v: st.lists(v, max_size=4) | st.dictionaries(words | st.integers(0, 2), v, max_size=4),
    max_leaves=8,
)
SOUND = {
    "memory/act": {"observation": [0] * 4, "state": None},
    "memory/act_batch": {"observations": [[0] * 4], "states": [None]},
    "nested/act": {"observation": {"a": [0, [1, 2]]}},
    "nested/act_batch": {"observations": [{"a": [0, [1, 2]]}]},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(quick, max_examples=200)
@given(route=st.sampled_from(list(SOUND)), packed=st.booleans(), data=st.data())
def test_no_value_of_any_field_is_a_5xx(http, route, packed, data):
    field = data.draw(st.sampled_from(WORDS.split()[:7]))
    if "batch" in route and field not in ("include", "explore"):
        field += "s"
    body = {**SOUND[route], field: data.draw(packed_values if packed else json_values)}
    headers = {"content-type": "application/msgpack"} if packed else {}
    content = pack(body) if packed else json.dumps(body)
    assert http.post(f"/v1/policies/{route}", content=content, headers=headers).status_code < 500


TENSOR = {"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}
STATE = {"name": "state", "datatype": "BYTES", "shape": [1], "data": [""]}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(quick, max_examples=120)
@given(
    which=st.integers(0, 1),
    field=st.sampled_from([*TENSOR, "parameters"]),
    value=json_values | st.sampled_from(["BYTES", "BOOL", "FP16", "UINT64"]),
)
def test_no_tensor_is_a_5xx(http, which, field, value):
    tensors = [TENSOR, STATE]
    tensors[which] = {**tensors[which], field: value}
    body = json.dumps({"inputs": tensors})
    assert http.post("/v2/models/memory/infer", content=body).status_code < 500


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["json", "msgpack"])
def test_no_damaged_body_is_a_5xx(http, kind):
    request = {"observation": np.arange(4.0), "state": None, "include": ["value"]}
    sound = pack(request) if kind == "msgpack" else json.dumps(nests.to_plain(request)).encode()
    rng, statuses = np.random.default_rng(0), set()
    headers = {"content-type": f"application/{kind}"}
    for _ in range(150):
        body = bytearray(sound)
        start = rng.integers(len(body))
        body[start : start + rng.integers(3)] = rng.bytes(rng.integers(3))
        answer = http.post("/v1/policies/memory/act", content=bytes(body), headers=headers)
        statuses.add(answer.status_code)
    assert statuses == {200, 422}
