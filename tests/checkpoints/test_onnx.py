"""The graph builder, and the graphs that are made of traced networks."""

import hashlib

import numpy as np
import onnx
import pytest

from policyserve import UnsupportedError
from policyserve.checkpoints.onnx.batching import choose_graph, fed_with
from policyserve.policy.graph.builder import Graph
from policyserve.policy.networks.onnx_network import Session

ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)


def run(model, rows):
    onnx.checker.check_model(model, full_check=True)
    return Session(model, "cpu", 1).run({"obs": rows})[0]


@pytest.mark.parametrize("opset", [11, 15, 17, 18])
def test_axes_go_where_the_opset_has_them(opset):
    graph = Graph(opset)
    pairs = graph.reshape(graph.input("obs", (4,)), 2, 2)
    means = graph.reduce("ReduceMean", pairs, 1, keep=False)
    model = graph.export({"total": graph.reduce("ReduceSum", means, 0)})
    assert run(model, ROWS[:2]).tolist() == [[3], [11]]


def test_each_export_holds_only_what_its_outputs_need():
    graph = Graph()
    x = graph.input("obs", (4,))
    doubled = graph.op("Mul", x, graph.constant(2))
    other = graph.op("Add", graph.input("other", (4,)), graph.constant(1))
    graph.export({"out": other})
    model = graph.export({"out": doubled})
    assert len(onnx.load_from_string(model).graph.initializer) == 1
    np.testing.assert_equal(run(model, ROWS), 2 * ROWS)


def traced(shape):
    """TensorFlow's operations as the helper lists them: the sum of each row's first half."""

    def node(op, inputs, outputs, **attributes):
        plain = {"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}
        return plain | {"dtype": "float32", "ranks": [2] * len(inputs)}

    nodes = [
        node("Reshape", ["obs", "shape"], ["flat"]),
        node("Split", ["one", "flat"], ["left", "right"], num_split=2),
        node("Sum", ["left", "one"], ["sum"], keep_dims=True),
        node("Max", ["sum", "one"], ["max"], keep_dims=True),
    ]
    constants = {"shape": np.int32(shape), "one": np.int32(1)}
    return {"row": {"nodes": nodes, "constants": constants, "outputs": {"out": "max"}}}


@pytest.mark.parametrize(
    ("shape", "takes_batches", "digest"),
    [([-1, 4], True, "b029c2fc4947"), ([1, 4], False, "14bbe0c731de")],
)
def test_a_traced_graph_keeps_the_bytes_that_its_version_hashes(shape, takes_batches, digest):
    expected = ROWS[:, :2].sum(1, keepdims=True)
    model, whole = choose_graph(traced(shape), {"obs": ROWS}, expected)
    data = fed_with(model, {"obs": ROWS.astype(np.int64)})
    np.testing.assert_equal(run(data, ROWS.astype(np.int64)), expected)
    assert (whole, hashlib.sha256(data).hexdigest()[:12]) == (takes_batches, digest)


def test_a_traced_graph_that_differs_is_refused():
    with pytest.raises(UnsupportedError, match="does not give the model's outputs"):
        choose_graph(traced([-1, 4]), {"obs": ROWS}, ROWS[:, :1])
