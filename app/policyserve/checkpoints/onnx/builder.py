"""Build ONNX graphs node by node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve.nests import Array
from policyserve.process.installs import require

_OPSET = 18
_IR_VERSION = 9


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """Less the batch axis."""
    trail: tuple[Any, ...] = ()
    """The layers that led here, in order."""


class Graph:
    """One pool of nodes, from which `export` takes what the given outputs need."""

    def __init__(self) -> None:
        # Imported where it is used, since the light install opens bundles without it.
        require("onnx", "An RLlib checkpoint", otherwise="export a bundle where it is")
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: dict[str, Array] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> Tensor:
        """Whatever is fed, the tensor is float32."""
        from onnx import TensorProto, helper

        dtype = np.dtype(np.float32 if dtype == np.float64 else dtype)
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self._inputs.append(helper.make_tensor_value_info(name, element, ["batch", *shape]))
        fed = Tensor(name, shape)
        return fed if dtype == np.float32 else self.op("Cast", fed, to=TensorProto.FLOAT)

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = self.reserve()
        self.define(name, np.asarray(value, dtype))
        return name

    def reserve(self) -> str:
        """A name for a constant that is defined later."""
        name = f"constant_{len(self._constants)}"
        self._constants[name] = np.empty(0)
        return name

    def define(self, name: str, value: Array) -> None:
        self._constants[name] = value

    def op(
        self,
        kind: str,
        first: Tensor,
        *others: Tensor | str,
        shape: tuple[int, ...] | None = None,
        **attributes: Any,
    ) -> Tensor:
        """The result has the first operand's trail and, unless told otherwise, its shape."""
        from onnx import helper

        name = f"{kind.lower()}_{len(self._nodes)}"
        operands = [o if isinstance(o, str) else o.name for o in (first, *others)]
        self._nodes.append(helper.make_node(kind, operands, [name], **attributes))
        return Tensor(name, first.shape if shape is None else shape, first.trail)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if x.shape == shape:
            return x
        return self.op("Reshape", x, self.constant([0, *shape], np.int64), shape=shape)

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, int(np.prod(x.shape)))

    def transpose(self, x: Tensor, *axes: int) -> Tensor:
        shape = tuple(x.shape[axis] for axis in axes)
        return self.op("Transpose", x, shape=shape, perm=[0, *(axis + 1 for axis in axes)])

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        bounds = (self.constant([n], np.int64) for n in (start, start + count, 1))
        return self.op("Slice", x, *bounds, shape=(count,))

    def join(self, *parts: Tensor) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return self.op("Concat", *parts, shape=(sum(p.shape[0] for p in parts),), axis=1)

    def reduce(self, kind: str, x: Tensor, axis: int, *, keep: bool = True) -> Tensor:
        shape = (*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :])
        return self.op(kind, x, self.constant([axis + 1], np.int64), shape=shape, keepdims=keep)

    def export(self, outputs: Mapping[str, Tensor]) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        needed = {tensor.name for tensor in outputs.values()}
        nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        nodes.reverse()
        nodes += [helper.make_node("Identity", [t.name], [name]) for name, t in outputs.items()]
        graph = helper.make_graph(
            nodes,
            "policy",
            [fed for fed in self._inputs if fed.name in needed],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *t.shape])
                for name, t in outputs.items()
            ],
            [numpy_helper.from_array(v, k) for k, v in self._constants.items() if k in needed],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())
