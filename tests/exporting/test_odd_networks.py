"""Networks and spaces that RLlib's own models never have, as one file and as C."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from exporting.linear_policies import Runner, drafted, linear_policy
from exporting.unity import UNITY_OPERATORS
from policyserve import UnsupportedError
from policyserve.exporting.c.drafting import draft_c
from policyserve.policy.distributions import Deterministic, ReadActions
from policyserve.policy.graph.builder import Graph, Tensor
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork
from policyserve.policy.transforms import Flatten

TOKENS, VECTOR = Box(0, 2, (3,), np.int64), Box(-1, 1, (3,))
TABLE = np.float32([0.5, -0.25, 1])
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")


def policy_of(space, write):
    graph = Graph()
    logits = Tensor(write(graph, graph.input("obs", (3,), space.dtype)), (3,))
    network = OnnxNetwork(Graphs(graph.export({LOGITS: logits})), {})
    return replace(linear_policy(space, VECTOR, Deterministic(), 3), network=network)


def whole(graph, x):
    return graph("Cast", x, to=np.dtype(np.int64))


LOOKUPS = {
    "embedding": lambda g, x: g("Gather", TABLE, whole(g, x)),
    "time first": lambda g, x: g("Transpose", g("Gather", TABLE, g("Transpose", whole(g, x)))),
    "elements": lambda g, x: g("GatherElements", x, whole(g, x), axis=1),
    "coordinates": lambda g, x: g("GatherND", TABLE, g("Unsqueeze", whole(g, x), axes=[2])),
    "scatter": lambda g, x: g("ScatterElements", x, whole(g, x), g("Neg", x), axis=1),
    "folded": lambda g, x: g(
        "Reshape", g("Gather", TABLE, g("Reshape", whole(g, x), [-1])), [-1, 3]
    ),
}


@pytest.mark.parametrize("opset", [15, 18])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_gets_no_action(name, opset):
    file = drafted(policy_of(TOKENS, LOOKUPS[name]), opset)
    runner = Runner(file.to_bytes())
    rows = np.array([[0, 1, 2], [-3, 1, 2], [0, 1, 3], [-4, 1, 2], [0, 2**40, 2]])
    assert np.isfinite(runner(rows[:2])["action"]).all()
    refused = np.isnan(runner(rows)["action"]).all(axis=1).tolist()
    assert refused == [name == "folded"] * 2 + [True] * 3
    assert {node.op_type for node in file.model.graph.node} <= UNITY_OPERATORS


@needs_cc
@pytest.mark.parametrize("name", LOOKUPS)
def test_the_c_refuses_an_index_out_of_range(name, tmp_path):
    for file, data in draft_c(drafted(policy_of(TOKENS, LOOKUPS[name]))).files.items():
        (tmp_path / file).write_bytes(data)
    (tmp_path / "main.c").write_text("""
        #include "policy.h"
        int main(void) {
            policy_state state = {{0}};
            policy_input near = {{0, 1, 3}}, far = {{0, 1 << 30, 2}};
            policy_output out;
            return policy_step(&state, &near, &out) + policy_step(&state, &far, &out);
        }""")
    subprocess.run(["cc", "-std=c99", "main.c", "policy.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode == 2


@needs_cc
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_each_recurrent_layer_passes_its_self_test_in_c(kind, gates):
    def write(graph, x):
        weights = np.random.default_rng(0).normal(size=(2, 1, 3 * gates, 3)).astype(np.float32)
        steps = graph("Unsqueeze", x, axes=[0])
        layer = graph(kind, steps, *weights, hidden_size=3, direction="forward")
        return graph("Reshape", layer, [-1, 3])

    assert draft_c(drafted(policy_of(VECTOR, write))).notes == []


def test_two_parts_with_one_name_are_refused():
    twins = Dict({"a.b": VECTOR, "a": Dict(b=VECTOR)})
    with pytest.raises(UnsupportedError, match=r"'observation\.a\.b'"):
        drafted(linear_policy(twins, VECTOR, Deterministic(), 3, [Flatten(twins)]))
    with pytest.raises(UnsupportedError, match=r"'action\.a\.b'"):
        drafted(linear_policy(VECTOR, twins, ReadActions(twins, ((3,),) * 2, ("float32",) * 2), 6))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_integer_action_past_its_type_is_no_action(dtype):
    space = Box(-9, 9, (2,), dtype)
    file = drafted(linear_policy(VECTOR, space, ReadActions(space, ((2,),), (dtype,)), 2))
    actions = Runner(file.to_bytes())(np.array([[1.0] * 3, [1e30] * 3]))["action"]
    assert (actions == -(2**31)).all(axis=1).tolist() == [False, True]
