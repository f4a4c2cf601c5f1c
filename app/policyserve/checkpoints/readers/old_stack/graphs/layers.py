"""Lay a network out from its config, then fill it with the saved weights, every one accounted for.

Torch's weights have names. Eager TensorFlow's are a bare list, so TensorFlow's are always taken in
Keras's order, and checked by shape and by whatever names they have.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.nests import Array
from policyserve.policy.graph.builder import Graph, Tensor

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "elu": "Elu"}
_WEIGHTS_DO_NOT_FIT = (
    "It was not trained with RLlib's built-in model as its config describes it. Load it with the "
    "Ray that wrote it, or train it again on the new API stack."
)


class WeightsError(UnsupportedError):
    """They are not those of the network that the config describes."""


@dataclass(frozen=True)
class _Parameter:
    constant: str
    """In the graph. `fill` gives it its value."""
    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None
    """From the saved layout to ONNX's."""


@dataclass(frozen=True, eq=False)
class _Layer:
    parameters: Sequence[_Parameter]


class Layers(Graph):
    """Each method takes the layer's torch name and its Keras name."""

    def __init__(self, torch: bool, *, trained_swish: bool, hard_gates: bool) -> None:
        """`trained_swish` is for the releases whose torch swish had a slope among the weights."""
        super().__init__()
        self.torch, self._trained_swish = torch, trained_swish
        self._gate = "HardSigmoid" if hard_gates else "Sigmoid"
        self.recipe: list[Any] = ["hard gates"] * hard_gates
        """What determines the outputs, besides the weights; it is part of the policy's version."""
        self._ordered: list[_Layer] = []
        self._pending: list[_Layer] = []

    def dense(
        self, x: Tensor, units: int, activation: Any, torch: str, keras: str = "", bias: bool = True
    ) -> Tensor:
        x = self.flatten(x)
        shape = (units, *x.shape) if self.torch else (*x.shape, units)
        parameters = self._kernel_and_bias(torch, keras, shape, units)[: 1 + bias]
        y = self.op("Gemm", x, *(p.constant for p in parameters), shape=(units,), transB=self.torch)
        return self._activate(self._record(y, parameters), activation, torch)

    def conv(
        self, x: Tensor, spec: Sequence[Any], same: bool, activation: Any, torch: str, keras: str
    ) -> Tensor:
        """`spec` is (filters, kernel, stride), and `x` has its channels first."""
        filters, kernel, stride = int(spec[0]), _pair(spec[1]), _pair(spec[2])
        channels, *size = x.shape
        sides = list(zip(size, kernel, stride, strict=True))
        # Negative where the stride exceeds the kernel: torch then crops, and Keras does not.
        excess = [(math.ceil(n / s) - 1) * s + k - n if same else 0 for n, k, s in sides]
        if not self.torch:
            excess = [max(e, 0) for e in excess]
        before, after = [e // 2 for e in excess], [e - e // 2 for e in excess]
        if min(excess) < 0:
            x = self.op("Pad", x, [0, 0, *before, 0, 0, *after])
            before = after = [0, 0]
        shape = (filters, channels, *kernel) if self.torch else (*kernel, channels, filters)
        parameters = self._kernel_and_bias(torch, keras, shape, filters)
        if not self.torch:
            parameters[0] = replace(parameters[0], axes=(3, 2, 0, 1))
        out = [(n + e - k) // s + 1 for (n, k, s), e in zip(sides, excess, strict=True)]
        self.recipe.append([stride, same])
        y = self.op(
            "Conv",
            x,
            *(p.constant for p in parameters),
            shape=(filters, *out),
            strides=stride,
            pads=before + after,
        )
        return self._activate(self._record(y, parameters), activation, torch)

    def lstm(self, x: Tensor, h: Tensor, c: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """One step: the next h, which is also the output, and the next c."""
        (size,), (width,) = h.shape, x.shape
        if self.torch:
            shapes = {"weight_ih_l0": (4 * size, width), "bias_ih_l0": (4 * size,)}
            shapes |= {"weight_hh_l0": (4 * size, size), "bias_hh_l0": (4 * size,)}
            parameters = [self._parameter(f"{name}.{key}", shape) for key, shape in shapes.items()]
            from_x, from_h = parameters[:2], parameters[2:]
        else:
            shapes = {"kernel": (width, 4 * size), "recurrent_kernel": (size, 4 * size)}
            shapes |= {"bias": (4 * size,)}
            parameters = [self._parameter(f"/{key}", shape) for key, shape in shapes.items()]
            from_x, from_h = parameters[::2], parameters[1:2]
        products = (
            self.op("Gemm", t, *(p.constant for p in used), shape=(4 * size,), transB=self.torch)
            for t, used in ((x, from_x), (h, from_h))
        )
        gates = self._record(self.op("Add", *products), parameters)
        admit, keep, new, emit = (
            self.op(kind, self.columns(gates, index * size, size))
            for index, kind in enumerate((self._gate, self._gate, "Tanh", self._gate))
        )
        c = self.op("Add", self.op("Mul", keep, c), self.op("Mul", admit, new))
        return self.op("Mul", emit, self.op("Tanh", c)), c

    def vector(self, size: int, torch: str, keras: str = "") -> str:
        """A weight that belongs to no layer."""
        parameter = self._parameter(torch if self.torch else keras, (size,))
        self._ordered.append(_Layer([parameter]))
        return parameter.constant

    def append_to_rows(self, x: Tensor, constant: str, size: int) -> Tensor:
        zeros = self.op("Pad", self.columns(x, 0, 0), [0, 0, 0, size], shape=(size,))
        return self.join(x, self.op("Add", zeros, constant))

    def _activate(self, x: Tensor, activation: Any, torch: str) -> Tensor:
        name = activation.lower() if isinstance(activation, str) else activation
        self.recipe.append(name or "linear")
        if name in (None, "linear"):
            return x
        if name in ("swish", "silu"):
            container, _, index = torch.rpartition(".")
            gate = x
            if self._trained_swish:
                slope = self._parameter(f"{container}.{int(index) + 1}._beta", ())
                gate = self._record(self.op("Mul", x, slope.constant), [slope])
            return self.op("Mul", x, self.op("Sigmoid", gate))
        if isinstance(name, str) and name in _ACTIVATIONS:
            return self.op(_ACTIVATIONS[name], x)
        raise UnsupportedError(
            f"its activation {activation!r} is none of tanh, relu, elu, swish and linear. Train it "
            "again on the new API stack, whose modules run as they are."
        )

    def weightless(self, x: Tensor) -> Tensor:
        """Marks a Keras layer that has no weights but counts towards the depth of the others."""
        return replace(x, layers=(*x.layers, None))

    def end_model(self, *outputs: Tensor) -> None:
        """Keras lists a model's layers farthest from an output first, and ties in output order."""
        depths: dict[_Layer, int] = {}
        for output in outputs:
            for depth, layer in enumerate(reversed(output.layers)):
                if layer in self._pending:
                    depths[layer] = max(depth, depths.get(layer, 0))
        self._ordered += sorted(depths, key=lambda layer: -depths[layer])
        self._pending = [layer for layer in self._pending if layer not in depths]

    def fill(self, weights: dict[str, Any] | list[Any], unused: str) -> list[Array]:
        """Returns the arrays taken. `unused` matches the names that only training needs."""
        parameters = [p for layer in self._ordered + self._pending for p in layer.parameters]
        if isinstance(weights, dict):
            saved = {str(name): array for name, array in weights.items()}
        else:
            saved = {f"number {index}": array for index, array in enumerate(weights)}
        named = isinstance(weights, dict)
        in_order = iter(list(saved))
        taken = []
        for parameter in parameters:
            name = parameter.name if self.torch else next(in_order, "")
            if name not in saved or (named and not self._is_called(parameter, name)):
                raise WeightsError(f"it has no weight {parameter.name}. {_WEIGHTS_DO_NOT_FIT}")
            array = _checked(name, saved.pop(name), parameter.shape)
            axes = parameter.axes or range(array.ndim)
            self.constants[parameter.constant] = array.transpose(axes)
            taken.append(array)
        spare = [n for n in saved if not (unused and (re.search(unused, n) or not named))]
        if spare:
            raise WeightsError(
                f"it has weights that its config does not explain: {', '.join(spare[:4])}. "
                + _WEIGHTS_DO_NOT_FIT
            )
        return taken

    def _is_called(self, parameter: _Parameter, name: str) -> bool:
        """TensorFlow numbers repeated names, and names a layer that was given none."""
        layer, slash, part = parameter.name.rpartition("/")
        pattern = f"{layer}(_[0-9]+)?/{part}" if layer else f"{slash}{part}(_[0-9]+)?"
        return self.torch or re.search(f"{pattern}$", name) is not None

    def _kernel_and_bias(
        self, torch: str, keras: str, shape: tuple[int, ...], units: int
    ) -> list[_Parameter]:
        if self.torch:
            names = f"{torch}.weight", f"{torch}.bias"
        else:
            names = f"{keras}/kernel", f"{keras}/bias"
        return [self._parameter(names[0], shape), self._parameter(names[1], (units,))]

    def _parameter(self, name: str, shape: tuple[int, ...]) -> _Parameter:
        return _Parameter(self.constant(0), name, tuple(map(int, shape)))

    def _record(self, y: Tensor, parameters: Sequence[_Parameter]) -> Tensor:
        layer = _Layer(parameters)
        self._pending.append(layer)
        return replace(y, layers=(*y.layers, layer))


def _checked(name: str, array: Any, shape: tuple[int, ...]) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        raise CheckpointError(f"its weight {name} is no array of floats. Copy it again.")
    if array.shape != shape:
        raise WeightsError(
            f"its weight {name} has the shape {array.shape}, where its config and spaces call for "
            f"{shape}. If you gave an env, check it and its config. Otherwise: "
            + _WEIGHTS_DO_NOT_FIT
        )
    if not np.isfinite(array).all():
        raise CheckpointError(
            f"its weight {name} is not finite: training diverged. Use an earlier checkpoint."
        )
    return array.astype(np.float32)


def _pair(value: Any) -> list[int]:
    return [int(side) for side in value] if isinstance(value, list | tuple) else [int(value)] * 2
