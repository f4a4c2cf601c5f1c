"""Arrays that stand for a graph's tensors, so that a graph is written as arithmetic.

Every number is held in one float type, whole ones too, since small runtimes have few integer
operators. A scalar is broadcast along its row, and a constant along the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from policyserve.policy.graph.builder import Graph, Tensor

LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True, kw_only=True)
class _Rows(Tensor):
    graph: Graph
    held_as: np.dtype[Any]
    """The float type of the graph's numbers."""

    __array_ufunc__ = None  # so that `array + symbol` comes here

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def reshape(self, *shape: int) -> Self:
        return self.graph.reshape(self, *shape)

    def flatten(self) -> Self:
        return self.graph.flatten(self)

    def _node(self, kind: str, *operands: Any) -> dict[str, Any]:
        """The fields of the result of an operator that works number by number."""
        shapes = [it.shape if isinstance(it, Tensor) else np.shape(it) for it in operands]
        shape = np.broadcast_shapes(*shapes)
        inputs = [
            it.reshape(*[1] * (len(shape) - len(it.shape)), *it.shape)
            if isinstance(it, _Rows)
            else self.graph.constant(it, self.held_as)
            for it in operands
        ]
        name = self.graph(kind, *inputs)
        return {"name": name, "shape": shape, "graph": self.graph, "held_as": self.held_as}

    def _arithmetic(self, kind: str, *operands: Any) -> "Symbol":
        numbers = [it for it in operands if not isinstance(it, Condition)]
        dtype = np.result_type(*(getattr(it, "dtype", it) for it in numbers))
        if kind == "Div" and dtype.kind != "f":
            dtype = np.dtype(float)
        return Symbol(**self._node(kind, *operands), dtype=dtype)


@dataclass(frozen=True, kw_only=True)
class Condition(_Rows):
    def where(self, then: Any, otherwise: Any) -> "Symbol":
        return self._arithmetic("Where", self, then, otherwise)

    def numbers(self) -> "Symbol":
        return Symbol.of(self.graph, self, np.float32, self.held_as, given_as=bool)

    def any(self) -> "Condition":
        """Of each row."""
        return self.numbers().flatten().reduce("ReduceMax") > 0


@dataclass(frozen=True, kw_only=True)
class Symbol(_Rows):
    dtype: np.dtype[Any]
    """The type that the NumPy form has here."""

    @classmethod
    def of(cls, graph: Graph, tensor: Tensor, dtype: Any, held_as: Any, given_as: Any) -> "Symbol":
        held_as = np.dtype(held_as)
        name = tensor.name if held_as == given_as else graph("Cast", tensor, to=held_as)
        return cls(name, tensor.shape, graph=graph, held_as=held_as, dtype=np.dtype(dtype))

    def given_as(self, dtype: Any) -> Tensor:
        """For a network, or as an output."""
        dtype = np.dtype(dtype)
        return self if dtype == self.held_as else self.graph.op("Cast", self, to=dtype)

    def __add__(self, other: Any) -> "Symbol":
        return self._arithmetic("Add", self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Symbol":
        return self._arithmetic("Sub", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return self._arithmetic("Mul", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self._arithmetic("Div", self, other)

    def __abs__(self) -> "Symbol":
        return self.apply("Abs")

    def __neg__(self) -> "Symbol":
        return self.apply("Neg")

    def __gt__(self, other: Any) -> Condition:
        return Condition(**self._node("Greater", self, other))

    def __ge__(self, other: Any) -> Condition:
        return Condition(**self._node("GreaterOrEqual", self, other))

    def __lt__(self, other: Any) -> Condition:
        return Condition(**self._node("Less", self, other))

    def __le__(self, other: Any) -> Condition:
        return Condition(**self._node("LessOrEqual", self, other))

    def equals(self, other: Any) -> Condition:
        return Condition(**self._node("Equal", self, other))

    def within(self, low: Any, high: Any) -> Condition:
        return Condition(**self._node("And", self >= low, self <= high))

    def apply(self, kind: str, *others: Any) -> "Symbol":
        """An ONNX operator that works number by number, such as `Tanh` or `Min`."""
        return self._arithmetic(kind, self, *others)

    def clip(self, low: Any, high: Any) -> "Symbol":
        return self.apply("Max", low).apply("Min", high)

    def astype(self, dtype: Any) -> "Symbol":
        """As NumPy casts: fractions are dropped, and a small integer type wraps around."""
        dtype, value = np.dtype(dtype), self
        if dtype.kind == "f":
            if dtype.itemsize < min(self.held_as.itemsize, self.dtype.itemsize):
                return Symbol.of(self.graph, self.given_as(dtype), dtype, self.held_as, dtype)
        elif dtype.kind == "b":
            value = self.equals(0).where(0.0, 1.0)
        elif not np.can_cast(self.dtype, dtype):
            if self.dtype.kind == "f":
                value = self.apply("Sign") * abs(self).apply("Floor")
            if dtype.itemsize <= 2:
                span, least = 256.0**dtype.itemsize, float(np.iinfo(dtype).min)
                value = value - ((value - least) / span).apply("Floor") * span
        return replace(value, dtype=dtype)

    def part(self, start: int, stop: int | None = None) -> "Symbol":
        """`[start:stop]` of each row's first axis."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        shape = (stop - start, *self.shape[1:])
        return self.graph.op("Slice", self, [start], [stop], [1], shape=shape)

    def split(self, sizes: Sequence[int]) -> list["Symbol"]:
        ends = np.cumsum(sizes).tolist()
        return [self.part(end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def take(self, indices: Any) -> "Symbol":
        """`[indices]` of each row's first axis."""
        indices = np.arange(self.shape[0], dtype=np.int64)[indices]
        shape = (*np.shape(indices), *self.shape[1:])
        return self.graph.op("Gather", self, indices, axis=1, shape=shape)

    def reduce(self, kind: str) -> "Symbol":
        """Over each row's first axis."""
        return self.graph.reduce(kind, self, 0, keep=False)

    def argmax(self) -> "Symbol":
        index = self.graph.op("ArgMax", self, axis=1, keepdims=0, shape=())
        return Symbol.of(self.graph, index, np.int64, self.held_as, np.int64)

    def rows_of(self, constant: Any) -> "Symbol":
        """That constant in each of this batch's rows."""
        graph, constant = self.graph, np.asarray(constant)
        rows = graph("Slice", graph("Shape", self), [0], [1])
        shape = graph("Concat", rows, list(constant.shape), axis=0) if constant.ndim else rows
        name = graph("Expand", graph.constant(constant, self.held_as), shape)
        return replace(self, name=name, shape=constant.shape, dtype=constant.dtype)


def join(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    """`axis` counts within a row."""
    joined = parts[0].graph.join(*parts, axis=axis)
    return replace(joined, dtype=np.result_type(*(part.dtype for part in parts)))
