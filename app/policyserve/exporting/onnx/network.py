"""Make a network's graph fit into another: standard operators of one opset, and no control flow."""

import logging
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from policyserve.errors import UnsupportedError, summarize
from policyserve.policy.graph.builder import Graph

_ROW = ":row"  # ends the names inside the Scan of a network that takes one row at a time


def plain_network(data: bytes, opset: int) -> tuple[onnx.ModelProto, bool]:
    """The graph, and whether it takes one row only."""
    model = onnx.load_from_string(data)
    scans = [node for node in model.graph.node if node.op_type == "Scan"]
    one_row = len(scans) == 1 and (body := _attributes(scans[0])["body"]).input[0].name.endswith(
        _ROW
    )
    if one_row:
        model = helper.make_model(
            body, opset_imports=model.opset_import, ir_version=model.ir_version
        )
    model = simplified(model)
    if _odd_operators(model):  # torch branches on an axis that might have size 1
        model, one_row = simplified(for_one_row(model)), True
    if odd := _odd_operators(model):
        raise UnsupportedError(
            f"Its network uses {', '.join(odd)}, and this file holds standard operators with no "
            "control flow. Export a bundle, or write that step with torch.where."
        )
    own = next(each.version for each in model.opset_import if not each.domain)
    try:
        model = (
            _lowered(model, own, opset)
            if own > opset
            else version_converter.convert_version(model, opset)
        )
        onnx.checker.check_model(model)
    except (RuntimeError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise UnsupportedError(
            f"Its network does not fit opset {opset} ({summarize(error)}). Give --opset {own}."
        ) from error
    return model, one_row


def fed_name(tensor: onnx.ValueInfoProto) -> str:
    """What `feeds` calls an input of that graph."""
    return tensor.name.removesuffix(_ROW)


def for_one_row(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    return model


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants folded, and whatever follows from the shapes."""
    from onnxscript import optimizer

    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    return optimizer.optimize(model)


def _odd_operators(model: onnx.ModelProto) -> list[str]:
    nodes = model.graph.node
    return sorted({n.op_type for n in nodes if n.domain or any(a.g.node for a in n.attribute)})


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _lowered(model: onnx.ModelProto, own: int, opset: int) -> onnx.ModelProto:
    """onnx's converter gives up on several operators that only gained a type, such as Identity."""
    graph = Graph(opset)
    graph.inputs += model.graph.input
    graph.constants |= {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    for node in model.graph.node:
        kind, inputs, attributes = node.op_type, list(node.input), _attributes(node)
        if kind == "Constant" and "value" in attributes:
            graph.constant(numpy_helper.to_array(attributes["value"]), None, name=node.output[0])
            continue
        if not onnx.defs.has(kind, opset) and kind in _SPELT_OUT:
            graph(
                "Identity", _SPELT_OUT[kind](graph, *inputs, **attributes), outputs=node.output[:1]
            )
            continue
        new, old = (onnx.defs.get_schema(kind, version) for version in (own, opset))
        for name in attributes.keys() - old.attributes.keys():
            default = new.attributes[name].default_value
            if default.name and attributes[name] == helper.get_attribute_value(default):
                del attributes[name]
        if kind == "Split" and "num_outputs" not in old.attributes:
            attributes.pop("num_outputs", None)
        if "axes" in old.attributes and len(inputs) == 2 and inputs[1] in graph.constants:
            attributes["axes"] = inputs.pop()
        graph(kind, *inputs, outputs=list(node.output), **attributes)
    return graph.model(list(model.graph.output))


def _layer_norm(graph: Graph, x: str, scale: str, bias: str = "", **given: Any) -> str:
    if (axis := given.get("axis", -1)) >= 0:
        axis = -graph.constants[scale].ndim
    axes = list(range(axis, 0))
    centred = graph("Sub", x, graph("ReduceMean", x, axes=axes))
    variance = graph("ReduceMean", graph("Mul", centred, centred), axes=axes)
    deviation = graph("Sqrt", graph("Add", variance, np.float32(given.get("epsilon", 1e-5))))
    scaled: str = graph("Mul", graph("Div", centred, deviation), scale)
    return graph("Add", scaled, bias) if bias else scaled


def _gelu(graph: Graph, x: str, approximate: bytes = b"none") -> Any:
    if approximate == b"tanh":
        cubic = graph("Mul", graph("Mul", graph("Mul", x, x), x), np.float32(0.044715))
        step = graph("Tanh", graph("Mul", graph("Add", x, cubic), np.float32(np.sqrt(2 / np.pi))))
    else:
        step = graph("Erf", graph("Mul", x, np.float32(np.sqrt(0.5))))
    return graph("Mul", graph("Mul", x, np.float32(0.5)), graph("Add", step, np.float32(1)))


def _mish(graph: Graph, x: str) -> Any:
    return graph("Mul", x, graph("Tanh", graph("Softplus", x)))


_SPELT_OUT: dict[str, Any] = {"LayerNormalization": _layer_norm, "Gelu": _gelu, "Mish": _mish}
