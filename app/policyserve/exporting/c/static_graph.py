"""The ONNX file for one row, with every shape known, as a code generator needs it."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyserve.errors import UnsupportedError
from policyserve.nests import Array
from policyserve.policy.graph.builder import Graph, Shape
from policyserve.policy.networks.onnx_network import Session

_SIZED_BY_DATA = {"NonZero", "Compress", "Unique"}
_PRODUCT = re.compile(r"(\w+),(\w+)->(\w*)")


def static_graph(model: onnx.ModelProto, fed: Mapping[str, Array]) -> onnx.ModelProto:
    """One run shows the shapes. The names are our own, since they end up in C."""
    if unknown := _SIZED_BY_DATA.intersection(node.op_type for node in model.graph.node):
        raise UnsupportedError(
            f"Its network uses {min(unknown)}, whose size depends on the data, and this C "
            "allocates nothing. Use --format onnx, or write that step with torch.where."
        )
    values = _every_value(model, fed)
    graph, numbers = Graph(model.opset_import[0].version), count()
    varying = {each.name: f"in{index}" for index, each in enumerate(model.graph.input)}
    outputs = {each.name: f"out{index}" for index, each in enumerate(model.graph.output)}
    graph.inputs += [_declare(own, values[name]) for name, own in varying.items()]
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size") or not varying.keys() & set(node.input):
            continue
        inputs = [varying.get(name, values.get(name, "")) for name in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if attributes.get("direction") == b"forward":  # the generator takes it only as a default
            del attributes["direction"]
        if node.op_type == "Reshape":
            inputs[1] = np.array(values[node.output[0]].shape, np.int64)
        if node.op_type == "Gemm" and attributes.get("transB") and node.input[1] not in varying:
            inputs[1] = values[node.input[1]].T  # so that a compiler can work on outputs at once
            del attributes["transB"]
        varying |= {name: outputs.get(name, f"t{next(numbers)}") for name in node.output if name}
        named = [varying.get(name, "") for name in node.output]
        if node.op_type == "Einsum" and (
            axes := _PRODUCT.fullmatch(attributes["equation"].decode())
        ):
            shapes = [values[name].shape for name in node.input]
            graph("Identity", _product(graph, inputs, shapes, *axes.groups()), outputs=named)
        else:
            graph(node.op_type, *inputs, outputs=named, **attributes)
    static = graph.model([_declare(own, values[name]) for name, own in outputs.items()])
    del static.graph.input[:]
    static.graph.input.extend(graph.inputs)
    inner = (name for name in varying if name not in fed and name not in outputs)
    static.graph.value_info.extend(_declare(varying[name], values[name]) for name in inner)
    return onnx.shape_inference.infer_shapes(static)


def _product(graph: Graph, inputs: list[Any], shapes: list[Shape], *equation: str) -> Any:
    """An Einsum as a product and a sum, since the generator knows only a few equations."""
    *sides, result = equation
    axes = [*result, *sorted(set("".join(sides)) - set(result))]
    aligned = []
    for given, side, shape in zip(inputs, sides, shapes, strict=True):
        ordered = graph("Transpose", given, perm=[side.index(it) for it in axes if it in side])
        sizes = [shape[side.index(it)] if it in side else 1 for it in axes]
        aligned.append(graph("Reshape", ordered, sizes))
    summed = np.arange(len(result), len(axes))
    return graph(
        "ReduceSum", graph("Mul", *aligned), axes=summed, keepdims=0, noop_with_empty_axes=1
    )


def memory_of(static: onnx.ModelProto) -> tuple[int, int]:
    """The bytes of the constants, and of all that a step computes on its way."""
    constants = sum(numpy_helper.to_array(each).nbytes for each in static.graph.initializer)
    computed = 0
    for each in (*static.graph.value_info, *static.graph.output):
        kind = each.type.tensor_type
        size = helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        size *= int(np.prod([axis.dim_value for axis in kind.shape.dim]))
        computed += size + -size % 16  # as a compiler may align it
    return constants, computed


def _every_value(model: onnx.ModelProto, fed: Mapping[str, Array]) -> dict[str, Array]:
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    del opened.graph.output[:]
    names = [name for node in model.graph.node for name in node.output if name]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    computed = Session(opened.SerializeToString(), "cpu", 1).run(dict(fed))
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return {**constants, **fed, **dict(zip(names, computed, strict=True))}


def _declare(name: str, value: Array) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape)
