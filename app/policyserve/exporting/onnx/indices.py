"""Check each index that a network computes from its input, as for an embedding.

One that is out of range would fail a runtime's whole batch, and in C it would reach other memory.
"""

from typing import Any

import numpy as np
import onnx

from policyserve.policy.graph.builder import Graph

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_BY_COORDINATES = ("GatherND", "ScatterND")
_FLOAT = np.dtype(np.float32)


def include_checked(graph: Graph, network: onnx.ModelProto) -> list[str]:
    """Add the network, with 0 in place of a bad index.

    Returns a float32 tensor for each check, which is 0 for a row that fails it. Where the indices
    have no batch axis of their own it is a scalar, so that one bad row refuses all.
    """
    graph.include_constants(network.graph)
    varying, flags = {each.name for each in network.graph.input}, []
    for node in network.graph.node:
        if node.op_type in _ALONG_AN_AXIS + _BY_COORDINATES and node.input[1] in varying:
            indices = node.input[1]
            fits = _fits(graph, node)
            node = onnx.NodeProto.FromString(node.SerializeToString())
            node.input[1] = graph("Where", fits, graph("Cast", indices, to=np.dtype(np.int64)), 0)
            flags.append(_of_each_row(graph, graph("Cast", fits, to=_FLOAT), network, indices))
        if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
            varying.update(filter(None, node.output))
        graph.include_node(node)
    return flags


def _fits(graph: Graph, node: onnx.NodeProto) -> Any:
    data, indices = node.input[:2]
    given = {each.name: each.i for each in node.attribute}
    if node.op_type in _ALONG_AN_AXIS:
        sizes = graph("Gather", graph("Shape", data), given.get("axis", 0))
    else:
        first = [given.get("batch_dims", 0)]
        end = graph("Add", graph("Gather", graph("Shape", indices), [-1]), first)
        sizes = graph("Slice", graph("Shape", data), first, end)
    sizes, indices = (graph("Cast", each, to=_FLOAT) for each in (sizes, indices))
    return graph(
        "And", graph("GreaterOrEqual", indices, graph("Neg", sizes)), graph("Less", indices, sizes)
    )


def _of_each_row(graph: Graph, flags: str, network: onnx.ModelProto, indices: str) -> Any:
    known = {it.name: it for it in (*network.graph.input, *network.graph.value_info)}
    batch = network.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    axes = known[indices].type.tensor_type.shape.dim if indices in known else []
    others = [i for i, axis in enumerate(axes) if not (batch and axis.dim_param == batch)]
    if len(others) != len(axes) - 1:
        return graph("ReduceMin", graph("Reshape", flags, [-1]), axes=[0], keepdims=0)
    return graph("ReduceMin", flags, axes=others, keepdims=0) if others else flags
