"""Build ONNX graphs node by node.

onnx is imported where it is used, since the light install opens bundles without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from policyserve.nests import Array
from policyserve.process.installs import require

if TYPE_CHECKING:
    import onnx

Shape = tuple[int, ...]

# The opset from which an operator's axes are an input. For all other reductions it is 18.
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_IR_VERSION = 8  # covers the opsets up to 18


@dataclass(frozen=True)
class Tensor:
    """A batch of rows of a known shape."""

    name: str
    shape: Shape
    """Less the batch axis."""
    layers: tuple[Any, ...] = ()
    """Those that led here, in order, for a caller that tracks them."""


T = TypeVar("T", bound=Tensor)


class Graph:
    """A traced policy's version hashes its graph, so the names and order given here must stay."""

    def __init__(self, opset: int = 18) -> None:
        require("onnx", "An RLlib checkpoint", otherwise="export a bundle where it is")
        self.opset = opset
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, Array] = {}
        self._nodes: list[onnx.NodeProto] = []

    def __call__(
        self, kind: str, /, *inputs: Any, outputs: int | list[str] = 0, **attributes: Any
    ) -> Any:
        """Add a node, and return its output's name, or a list if `outputs` counts or names them.

        An input is a Tensor, a name or a value. `axes` goes where the opset has it.
        """
        from onnx import helper

        if "axes" in attributes and self.opset >= _AXES_AS_INPUT.get(kind, 18):
            inputs = (*inputs, attributes.pop("axes"))
        elif isinstance(attributes.get("axes"), str):
            attributes["axes"] = self.constants[attributes["axes"]].tolist()
        if isinstance(attributes.get("to"), np.dtype):
            attributes["to"] = helper.np_dtype_to_tensor_dtype(attributes["to"])
        given = [each.name if isinstance(each, Tensor) else each for each in inputs]
        given = [each if isinstance(each, str) else self.constant(each, None) for each in given]
        names = outputs
        if isinstance(names, int):
            names = [f"node.{len(self._nodes)}.{index}" for index in range(names or 1)]
        self._nodes.append(helper.make_node(kind, given, names, **attributes))
        return names if outputs else names[0]

    def constant(self, value: Any, dtype: Any = np.float32, *, name: str | None = None) -> str:
        name = name or f"value.{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> Tensor:
        """Whatever is fed, the tensor is float32."""
        dtype = np.dtype(np.float32 if dtype == np.float64 else dtype)
        self.inputs.append(declare(name, shape, dtype))
        fed = Tensor(name, shape)
        return fed if dtype == np.float32 else self.op("Cast", fed, to=np.dtype(np.float32))

    def op(self, kind: str, x: T, *others: Any, shape: Shape | None = None, **attributes: Any) -> T:
        """Add a node whose output has the shape of `x`, unless told otherwise."""
        name = self(kind, x, *others, **attributes)
        return replace(x, name=name, shape=x.shape if shape is None else shape)

    def reshape(self, x: T, *shape: int) -> T:
        return x if x.shape == shape else self.op("Reshape", x, [0, *shape], shape=shape)

    def flatten(self, x: T) -> T:
        return self.reshape(x, int(np.prod(x.shape)))

    def transpose(self, x: Tensor, *axes: int) -> Tensor:
        shape = tuple(x.shape[axis] for axis in axes)
        return self.op("Transpose", x, shape=shape, perm=[0, *(axis + 1 for axis in axes)])

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        return self.op("Slice", x, [start], [start + count], [1], shape=(count,))

    def join(self, *parts: T, axis: int = 0) -> T:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("Concat", *parts, shape=tuple(shape), axis=axis % len(shape) + 1)

    def reduce(self, kind: str, x: T, axis: int, *, keep: bool = True) -> T:
        shape = (*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :])
        return self.op(kind, x, shape=shape, axes=[axis + 1], keepdims=keep)

    def include_constants(self, graph: "onnx.GraphProto") -> None:
        """Those of a graph that was made elsewhere."""
        from onnx import numpy_helper

        self.constants |= {each.name: numpy_helper.to_array(each) for each in graph.initializer}

    def include_node(self, node: "onnx.NodeProto") -> None:
        self._nodes.append(node)

    def export(self, outputs: Mapping[str, Tensor]) -> bytes:
        """A model of only the nodes that these float32 outputs need."""
        declared = [declare(name, tensor.shape) for name, tensor in outputs.items()]
        return bytes(self.model(declared, self.leading_to(outputs)).SerializeToString())

    def leading_to(self, outputs: Mapping[str, Tensor]) -> "list[onnx.NodeProto]":
        for name, tensor in outputs.items():
            self("Identity", tensor, outputs=[name])
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        del self._nodes[-len(outputs) :]
        return nodes[::-1]

    def model(
        self, outputs: "list[onnx.ValueInfoProto]", nodes: "list[onnx.NodeProto] | None" = None
    ) -> "onnx.ModelProto":
        """Of these nodes, or of all, with the inputs and constants that they read."""
        from onnx import helper, numpy_helper

        nodes = nodes or self._nodes
        read = {name for node in nodes for name in node.input}
        inputs = [each for each in self.inputs if each.name in read]
        constants = [numpy_helper.from_array(v, k) for k, v in self.constants.items() if k in read]
        graph = helper.make_graph(nodes, "policy", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(_IR_VERSION, helper.find_min_ir_version_for(opsets))
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def prepend_to(self, graph: "onnx.GraphProto") -> None:
        """Put every node and constant into a graph that was made elsewhere."""
        from onnx import numpy_helper

        graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in self.constants.items())
        for index, node in enumerate(self._nodes):
            graph.node.insert(index, node)


def declare(
    name: str, shape: Shape, dtype: Any = np.float32, batch: int | str = "batch"
) -> "onnx.ValueInfoProto":
    """A graph's input or output, whose rows have this shape."""
    from onnx import helper

    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, [batch, *shape])
