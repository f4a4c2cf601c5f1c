"""TensorFlow's operations in ONNX. The helper lists them, so neither side needs tf2onnx."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from policyserve.errors import UnsupportedError
from policyserve.nests import Array
from policyserve.policy.graph.builder import Graph, declare

_OPSET = 17
_FAR = 2**62
_SAME = "Abs Add Atan Ceil Cos Elu Equal Erf Exp Floor Greater Less Log LogSoftmax Mul Neg Pow"
_SAME += " Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Sub Tan Tanh"
_RENAMED = {name: name for name in _SAME.split()} | {
    "AddN": "Sum",
    "AddV2": "Add",
    "ClipByValue": "Clip",
    "GreaterEqual": "GreaterOrEqual",
    "IsInf": "IsInf",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "Range": "Range",
    "RealDiv": "Div",
    "SelectV2": "Where",
}


def to_onnx(listing: Mapping[str, Any], rows: Mapping[str, Array]) -> onnx.ModelProto:
    graph = _Converter(_OPSET)
    graph.inputs += [declare(name, array.shape[1:], array.dtype) for name, array in rows.items()]
    graph.constants |= {name: np.asarray(value) for name, value in listing["constants"].items()}
    for node in listing["nodes"]:
        graph.convert(node)
    for name, tensor in listing["outputs"].items():
        graph("Identity", tensor, outputs=[name])
    return graph.model([onnx.ValueInfoProto(name=name) for name in listing["outputs"]])


class _Converter(Graph):
    """`node` is the TensorFlow operation that is being converted."""

    def convert(self, node: Mapping[str, Any]) -> None:
        self.node, self.attributes, kind = node, node["attributes"], node["op"]
        if kind in _RENAMED:
            made = self(_RENAMED[kind], *node["inputs"])
        elif kind in _RULES:
            made = _RULES[kind](self, *node["inputs"])
        else:
            raise self.refusal()
        for name, tensor in zip(node["outputs"], np.atleast_1d(made), strict=False):
            self("Identity", str(tensor), outputs=[name])

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"its model uses TensorFlow's {self.node['op']}, at {self.node['outputs'][0]}, in a "
            "way that is not converted. Write that step with more common operations"
        )

    def known(self, name: str) -> Any:
        if name not in self.constants:
            raise self.refusal()
        return self.constants[name].tolist()

    def axes(self, name: str) -> list[int]:
        return [int(axis) for axis in np.ravel(self.known(name))]

    def number(self, value: float) -> Array:
        return np.array(value, self.node["dtype"])

    def cast(self, tensor: str, dtype: Any = None) -> Any:
        return self("Cast", tensor, to=np.dtype(dtype or self.node["dtype"]))

    def long(self, tensor: str) -> Any:
        return self.cast(tensor, np.int64)

    def rank(self, index: int = 0) -> int:
        if self.node["ranks"][index] is None:
            raise self.refusal()
        return int(self.node["ranks"][index])


def _matmul(g: _Converter, *sides: str) -> Any:
    def turned(index: int, *flags: str) -> Any:
        if not any(g.attributes.get(flag) for flag in flags):
            return sides[index]
        *outer, rows, columns = range(g.rank(index))
        return g("Transpose", sides[index], perm=[*outer, columns, rows])

    return g("MatMul", turned(0, "transpose_a", "adj_x"), turned(1, "transpose_b", "adj_y"))


def _reduce(kind: str, *, logical: bool = False) -> Callable[..., Any]:
    def rule(g: _Converter, x: str, axes: str) -> Any:
        x, keep = g.cast(x, np.int32) if logical else x, int(g.attributes.get("keep_dims", 0))
        if not g.axes(axes):
            return g.cast(x)
        reduced = g(kind, x, axes=g.axes(axes), keepdims=keep)
        return reduced if kind == "ReduceSum" else g.cast(reduced)

    return rule


def _strided_slice(g: _Converter, x: str, begin: str, end: str, strides: str) -> Any:
    """Each entry is a range, an index, a new axis or an ellipsis, as the masks tell."""
    steps = g.known(strides)

    def marked(mask: str) -> Array:
        return np.array([g.attributes.get(f"{mask}_mask", 0) >> i & 1 for i in range(len(steps))])

    dots, new, single = (marked(m).astype(bool) for m in ("ellipsis", "new_axis", "shrink_axis"))

    def axes(counted: Array) -> Array:
        """After an ellipsis, axes count from the end."""
        from_start = np.cumsum(counted) - 1
        return np.asarray(from_start - counted.sum() * (np.cumsum(dots) > 0))

    forward, cut = np.array(steps) > 0, ~dots & ~new
    whole = (marked("begin") > 0) & ~single
    starts = g("Where", whole, np.where(forward, 0, _FAR), g.long(begin))
    ends = g("Where", marked("end") > 0, np.where(forward, _FAR, -_FAR), g.long(end))
    after = g("Add", starts, 1)
    ends = g("Where", single, g("Where", g("Equal", after, 0), _FAR, after), ends)
    if cut.any():
        bounds = (g("Gather", side, np.flatnonzero(cut)) for side in (starts, ends))
        x = g("Slice", x, *bounds, axes(cut)[cut], np.where(single, 1, steps)[cut])
    if single.any():
        x = g("Squeeze", x, axes(cut)[single])
    return g("Unsqueeze", x, axes(~dots & ~single)[new]) if new.any() else x


def _slice(g: _Converter, x: str, begin: str, size: str) -> Any:
    starts, sizes = g.long(begin), g.long(size)
    return g("Slice", x, starts, g("Where", g("Less", sizes, 0), _FAR, g("Add", starts, sizes)))


def _split_sizes(g: _Converter, x: str, sizes: str, axis: str) -> Any:
    given = np.array(g.known(sizes))
    rest = g("Sub", g("Gather", g("Shape", x), g.known(axis)), given[given >= 0].sum())
    return g("Split", x, g("Where", given < 0, rest, given), axis=g.known(axis), outputs=len(given))


def _unpack(g: _Converter, x: str) -> Any:
    axis = g.attributes.get("axis", 0)
    return [g("Gather", x, index, axis=axis) for index in range(g.attributes["num"])]


def _pack(g: _Converter, *parts: str) -> Any:
    axis = g.attributes.get("axis", 0)
    return g("Concat", *(g("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def _select(g: _Converter, condition: str, a: str, b: str) -> Any:
    if g.rank(0) == 1 and g.rank(1) > 1:  # it chooses whole rows
        condition = g("Unsqueeze", condition, list(range(1, g.rank(1))))
    return g("Where", condition, a, b)


def _one_hot(g: _Converter, x: str, depth: str, on: str, off: str) -> Any:
    if g.attributes.get("axis", -1) != -1:
        raise g.refusal()
    hits = g("Equal", g("Unsqueeze", g.long(x), [-1]), np.arange(g.known(depth)))
    return g("Where", hits, on, off)


def _gather(g: _Converter, x: str, indices: str, axis: str) -> Any:
    if g.attributes.get("batch_dims"):
        raise g.refusal()
    return g("Gather", x, indices, axis=g.known(axis))


def _windows(kind: str) -> Callable[..., Any]:
    """Convolutions and pools. TensorFlow has the channels last, and ONNX first."""

    def rule(g: _Converter, x: str, kernel: str | None = None) -> Any:
        given, last = g.attributes, len(g.attributes["strides"]) - 1
        if not given.get("data_format", "C").endswith("C") or given["padding"] == "EXPLICIT":
            raise g.refusal()
        padding = "SAME_UPPER" if given["padding"] == "SAME" else "VALID"
        settings = {"strides": given["strides"][1:-1], "auto_pad": padding}
        x = g("Transpose", x, perm=[0, last, *range(1, last)])
        if kernel is None:
            x = g(kind, x, kernel_shape=given["ksize"][1:-1], **settings)
        else:
            kernel = g("Transpose", kernel, perm=[last, last - 1, *range(last - 1)])
            spread = given.get("dilations", [1] * (last + 1))[1:-1]
            x = g(kind, x, kernel, dilations=spread, **settings)
        return g("Transpose", x, perm=[0, *range(2, last + 1), 1])

    return rule


def _channels(g: _Converter, values: str) -> Any:
    if g.attributes.get("data_format", "C").endswith("C"):
        return values
    return g("Unsqueeze", values, list(range(1, g.rank() - 1)))


def _batch_norm(g: _Converter, x: str, scale: str, offset: str, mean: str, variance: str) -> Any:
    if g.attributes.get("is_training", True):  # as Keras computes a layer normalization
        axes = [0, 1, 2] if g.attributes.get("data_format", "C").endswith("C") else [0, 2, 3]
        x = g("Sub", x, g("ReduceMean", x, axes=axes))
        variance = g("ReduceMean", _square(g, x), axes=axes)
    else:
        x, variance = g("Sub", x, _channels(g, mean)), _channels(g, variance)
    x = g("Div", x, g("Sqrt", g("Add", variance, g.number(g.attributes.get("epsilon", 1e-4)))))
    return g("Add", g("Mul", x, _channels(g, scale)), _channels(g, offset))


def _square(g: _Converter, x: str) -> Any:
    return g("Mul", x, x)


def _floor_divide(g: _Converter, a: str, b: str) -> Any:
    return g.cast(g("Floor", g("Div", g.cast(a, np.float64), g.cast(b, np.float64))))


def _pad(g: _Converter, x: str, sizes: str, *value: str) -> Any:
    return g("Pad", x, g("Reshape", g("Transpose", g.long(sizes)), [-1]), *value)


def _squeeze(g: _Converter, x: str) -> Any:
    axes = g.attributes.get("squeeze_dims")
    return g("Squeeze", x, axes) if axes else g("Squeeze", x)


_RULES: dict[str, Callable[..., Any]] = {
    "All": _reduce("ReduceMin", logical=True),
    "Any": _reduce("ReduceMax", logical=True),
    "ArgMax": lambda g, x, axis: g.cast(g("ArgMax", x, axis=g.known(axis), keepdims=0)),
    "ArgMin": lambda g, x, axis: g.cast(g("ArgMin", x, axis=g.known(axis), keepdims=0)),
    "AvgPool": _windows("AveragePool"),
    "BatchMatMul": _matmul,
    "BatchMatMulV2": _matmul,
    "BiasAdd": lambda g, x, bias: g("Add", x, _channels(g, bias)),
    "BroadcastTo": lambda g, x, shape: g("Expand", x, g.long(shape)),
    "Cast": _Converter.cast,
    "ConcatV2": lambda g, *parts: g("Concat", *parts[:-1], axis=g.known(parts[-1])),
    "Conv2D": _windows("Conv"),
    "Conv3D": _windows("Conv"),
    "DivNoNan": lambda g, a, b: g("Where", g("Equal", b, g.number(0)), g.number(0), g("Div", a, b)),
    "Einsum": lambda g, *parts: g("Einsum", *parts, equation=g.attributes["equation"]),
    "ExpandDims": lambda g, x, axis: g("Unsqueeze", x, g.axes(axis)),
    "Fill": lambda g, shape, value: g("Expand", value, g.long(shape)),
    "FloorDiv": _floor_divide,
    "FloorMod": lambda g, a, b: g("Sub", a, g("Mul", _floor_divide(g, a, b), b)),
    "FusedBatchNorm": _batch_norm,
    "FusedBatchNormV3": _batch_norm,
    "GatherNd": lambda g, x, indices: g("GatherND", x, g.long(indices)),
    "GatherV2": _gather,
    "LeakyRelu": lambda g, x: g("LeakyRelu", x, alpha=g.attributes.get("alpha", 0.2)),
    "Log1p": lambda g, x: g("Log", g("Add", x, g.number(1))),
    "MatMul": _matmul,
    "Max": _reduce("ReduceMax"),
    "MaxPool": _windows("MaxPool"),
    "Mean": _reduce("ReduceMean"),
    "Min": _reduce("ReduceMin"),
    "NotEqual": lambda g, a, b: g("Not", g("Equal", a, b)),
    "OneHot": _one_hot,
    "OnesLike": lambda g, x: g("Expand", g.number(1), g("Shape", x)),
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad,
    "Prod": _reduce("ReduceProd"),
    "Relu6": lambda g, x: g("Clip", x, g.number(0), g.number(6)),
    "Reshape": lambda g, x, shape: g("Reshape", x, g.long(shape)),
    "ResourceGather": lambda g, x, indices: g("Gather", x, indices),
    "Rsqrt": lambda g, x: g("Reciprocal", g("Sqrt", x)),
    "Select": _select,
    "Shape": lambda g, x: g.cast(g("Shape", x)),
    "Size": lambda g, x: g.cast(g("Size", x)),
    "Slice": _slice,
    "Split": lambda g, at, x: g("Split", x, axis=g.known(at), outputs=g.attributes["num_split"]),
    "SplitV": _split_sizes,
    "Square": _square,
    "SquaredDifference": lambda g, a, b: _square(g, g("Sub", a, b)),
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Sum": _reduce("ReduceSum"),
    "Tile": lambda g, x, counts: g("Tile", x, g.long(counts)),
    "Transpose": lambda g, x, order: g("Transpose", x, perm=g.known(order)),
    "Unpack": _unpack,
    "ZerosLike": lambda g, x: g("Expand", g.number(0), g("Shape", x)),
}
