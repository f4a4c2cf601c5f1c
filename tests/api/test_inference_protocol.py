import json

import numpy as np
import pytest
import tritonclient.http as triton
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from api.toy_policies import Site, echo, linear
from policyserve import Policy, nests, spaces

ROWS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
NESTED = {
    "dict": Dict(eye=Box(0, 255, (2, 3, 1), np.uint8), arm=Tuple([Discrete(3), Box(-1, 1, ())])),
    "tuple": Tuple([Box(-1, 1, (2,), np.float64), MultiBinary(2)]),
}


@pytest.fixture(scope="module")
def site():
    functions = {name: echo(space) for name, space in NESTED.items()}
    functions |= {"plain": linear(), "old": linear(1, True), "new": linear(2, True)}
    return Site(functions, {"live": {"new": 1}})


@pytest.fixture
def client(url):
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        yield client


def inputs(arrays, binary=True):
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def outputs(names, binary=True):
    return [triton.InferRequestedOutput(name, binary) for name in names]


def test_health_and_metadata(client, site, monkeypatch):
    version = linear(1, True).version
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("old") and client.is_model_ready("old", version)
    assert not client.is_model_ready("old", "1") and not client.is_model_ready("unknown")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    state = {"name": "state", "datatype": "BYTES", "shape": [-1]}
    assert client.get_model_metadata("old") == {
        "name": "old",
        "versions": [version],
        "platform": "policyserve",
        "inputs": [{"name": "observation", "datatype": "FP32", "shape": [-1, 4]}, state],
        "outputs": [{"name": "action", "datatype": "INT64", "shape": [-1]}, state],
    }
    monkeypatch.setattr(site, "loading", ["next"])
    assert not client.is_server_ready() and not client.is_model_ready("next")


@pytest.mark.parametrize("binary", [True, False])
def test_exploring_with_extra_outputs(client, binary):
    seeds = np.array([[2**64 - 1], [1], [2], [3], [4]], np.uint64)
    steps = Policy(linear()).act_batch(
        ROWS, explore=True, seeds=seeds[:, 0], include=["probabilities"]
    )
    result = client.infer(
        "plain",
        inputs({"observation": ROWS, "seed": seeds}, binary),
        outputs=outputs(["probabilities", "action"], binary),
        parameters={"explore": True},
        request_id="r7",
    )
    assert result.get_response()["id"] == "r7"
    assert ("data" in result.get_output("action")) != binary
    np.testing.assert_array_equal(result.as_numpy("action"), steps.actions, strict=True)
    np.testing.assert_array_equal(
        result.as_numpy("probabilities"), steps.probabilities, strict=True
    )


@pytest.mark.parametrize("binary", [True, False])
def test_state_is_a_tensor_and_keeps_its_policy_behind_an_alias(client, binary):
    local, tokens, state = Policy(linear(1, True)), None, np.array([""] * 5, object)
    for model in ("old", "live", "live"):
        steps = local.act_batch(ROWS, states=tokens)
        result = client.infer(model, inputs({"observation": ROWS, "state": state}, binary))
        tokens, state = steps.states, result.as_numpy("state")
        assert [token.decode() for token in state] == tokens
        assert result.as_numpy("action").tolist() == steps.actions.tolist()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("model", NESTED)
def test_a_nested_space_has_a_tensor_a_leaf(client, model, binary, count):
    batch = spaces.examples(NESTED[model], count)
    sent, expected = (nests.named_leaves(batch, name) for name in ("observation", "action"))
    metadata = client.get_model_metadata(model)
    assert [tensor["name"] for tensor in metadata["inputs"]] == list(sent)
    result = client.infer(model, inputs(sent, binary), outputs=outputs(expected, binary))
    for name, array in expected.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


@pytest.mark.parametrize(
    ("model", "arrays", "options", "told"),
    [
        ("plane", {"observation": ROWS}, {}, "Did you mean 'plain'"),
        ("plain", {"obs": ROWS}, {}, r"expected \['observation'\]"),
        ("plain", {"observation": ROWS[0]}, {}, r"axis first, as in \[1, 4\]"),
        ("plain", {"observation": ROWS * np.nan}, {}, "finite"),
        ("plain", {"observation": ROWS, "seed": np.zeros(2, int)}, {}, "5 rows"),
        ("plain", {"observation": ROWS}, {"outputs": outputs(["q_values"])}, "outputs: expected"),
        ("plain", {"observation": ROWS}, {"parameters": {"explor": True}}, "'explore'"),
        ("plain", {"observation": ROWS}, {"model_version": "1"}, "version: expected"),
        ("old", {"observation": ROWS}, {"sequence_id": 7}, "empty string"),
    ],
)
def test_errors_reach_the_client(client, model, arrays, options, told):
    with pytest.raises(InferenceServerException, match=told):
        client.infer(model, inputs(arrays), **options)


@pytest.mark.parametrize(
    ("changes", "raw", "status"),
    [
        ({"data": [[1, 2, 3, 4]]}, b"", 200),
        ({"data": [1, 2, 3]}, b"", 422),
        ({"data": [1, 2, 3, "4"]}, b"", 422),
        ({"data": [1, 2, 3, 1e39]}, b"", 422),
        ({"data": [1, 2, 3, 4.5], "datatype": "INT32"}, b"", 422),
        ({"data": [1, 2, 3, 256], "datatype": "UINT8"}, b"", 422),
        ({"data": [1, 2, 3, 4], "datatype": "BF16"}, b"", 422),
        ({"data": [1, 2, 3, 4], "shape": [-1, 4]}, b"", 422),
        ({"data": [1, 2, 3, 4], "shape": [1, 2**40]}, b"", 413),
        ({"data": [1, 2, 3, 4]}, b"extra", 422),
        ({"parameters": {"binary_data_size": 16}}, bytes(16), 200),
        ({"parameters": {"binary_data_size": 16}}, bytes(15), 422),
        ({"parameters": {"binary_data_size": 15}}, bytes(15), 422),
        ({"parameters": {"binary_data_size": 6}, "datatype": "BYTES"}, b"\xff" * 6, 422),
    ],
)
def test_tensors_are_checked(http, changes, raw, status):
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4]} | changes
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = http.post("/v2/models/plain/infer", content=head + raw, headers=headers)
    assert response.status_code == status
    assert ("error" in response.json()) == (status != 200)
