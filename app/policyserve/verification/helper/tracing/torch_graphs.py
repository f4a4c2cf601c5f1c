"""Trace a torch pass to ONNX, with torch's own exporter and without the onnx package.

A trace keeps only the side of an `if` that it took. So each condition on the data is built into
the graph, which holds every path that the real calls took, and gives NaN for any other.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import io
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any

import torch

from ..failures import Refusal, owners_line
from ..patching import replaced
from ..progress import tick
from .passes import VALUE, ForwardPass

_ROWS, _MOST_PATHS = 5, 8
_TO_PYTHON = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy")
_OF_SHAPES = (
    "aten::size",
    "aten::numel",
    "aten::ones_like",
    "aten::zeros_like",
    "aten::new_zeros",
)


def concatenate(tensors: list[Any]) -> Any:
    return torch.cat(tensors, 1)


def joined(leaves: list[Any]) -> Any:
    return concatenate([leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves])


def graphs(forward: ForwardPass) -> dict[str, Any]:
    """For one row, and for a batch where that can be traced. The caller compares the two."""
    for value in gc.get_objects():
        if issubclass(type(value), torch.nn.Parameter):
            value.requires_grad_(False)  # then a trace takes it as a constant
    with torch.no_grad(), _exportable():
        names = list(forward.compute(dict(zip(forward.rows, _tensors(forward, [0])))))
        acting = _Traced(forward, [name for name in names if name != VALUE])
        found = {"act": acting.export(), "branches": sorted(acting.places)}
        if VALUE in names:
            with suppress(Exception):
                found["value"] = _Traced(forward, [VALUE]).export()
    return found


def _tensors(forward: ForwardPass, rows: list[int]) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(a[[row % len(a) for row in rows]]) for a in forward.rows.values())


class _Traced(torch.nn.Module):
    def __init__(self, forward: ForwardPass, outputs: list[str]) -> None:
        super().__init__()
        self._pass, self._outputs = forward, outputs
        self._paths: list[list[Any]] = []
        self._taken: list[Any] = []
        self.places: set[str] = set()

    def export(self) -> dict[str, Any]:
        if not self._path_of(0):
            found = {"row": self._onnx([0])}
            with suppress(Exception):
                found["batch"] = self._onnx(list(range(_ROWS)))
            return found
        count = len(next(iter(self._pass.rows.values())))
        paths = {repr(path): path for path in map(self._path_of, range(count))}
        if len(paths) > _MOST_PATHS:
            raise Refusal(
                f"its model takes more than {_MOST_PATHS} ways through Python code that depends "
                f"on the data, at {', '.join(sorted(self.places))}. Use torch.where there"
            )
        self._paths = list(paths.values())
        return {"row": self._onnx([0])}

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        if not self._paths:
            return tuple(self._follow(tensors, None)[0])
        results: list[Any] = []
        for path in self._paths:
            outputs, holds = self._follow(tensors, path)
            others = results or [output * float("nan") for output in outputs]
            results = [torch.where(holds, own, other) for own, other in zip(outputs, others)]
        return tuple(results)

    def _follow(self, tensors: tuple[Any, ...], path: list[Any] | None) -> tuple[list[Any], Any]:
        """The outputs on this path, or on the data's own, and whether the data would take it."""
        taken: list[Any] = []
        conditions = [torch.tensor(True)]

        def watch(method: Callable[..., Any]) -> Callable[..., Any]:
            def watched(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
                value = method(tensor, *arguments, **keywords)
                if not _depends_on_inputs(tensor):
                    return value
                place = owners_line(traceback.extract_stack()) or "a line of RLlib"
                if not isinstance(value, int):
                    raise Refusal(
                        f"its model takes numbers out of torch at {place}, and a graph cannot "
                        "follow them there. Keep them in tensors, or drop that line if it only logs"
                    )
                self.places.add(place)
                taken.append(value if path is None else path[len(taken)])
                number = tensor.bool() if isinstance(value, bool) else tensor
                conditions.append(number.long().sum() == int(taken[-1]))
                return taken[-1]

            return watched

        inputs = {name: tensor.clone() for name, tensor in zip(self._pass.rows, tensors)}
        watched = {name: watch(getattr(torch.Tensor, name)) for name in _TO_PYTHON}
        mute = dict.fromkeys(("__repr__", "__format__"), lambda *_, **__: "")
        with replaced(torch.Tensor, **watched, **mute):
            outputs = self._pass.compute(inputs)
        self._taken, holds = taken, conditions[0]
        for condition in conditions[1:]:
            holds = holds & condition
        return [outputs[name] for name in self._outputs], holds

    def _path_of(self, row: int) -> list[Any]:
        tick()
        torch.jit.trace(lambda *x: self(*x), _tensors(self._pass, [row]), check_trace=False)
        return self._taken

    def _onnx(self, rows: list[int]) -> bytes:
        tick()
        opsets = (((1, 13), 17), ((1, 10), 14), ((1, 8), 13), ((0,), 11))
        takes_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
        file, names = io.BytesIO(), [*self._pass.rows, *self._outputs]
        torch.onnx.export(
            self,
            _tensors(self._pass, rows),
            file,  # type: ignore[arg-type]
            input_names=list(self._pass.rows),
            output_names=self._outputs,
            dynamic_axes={name: {0: "batch"} for name in names} if len(rows) > 1 else None,
            opset_version=next(opset for since, opset in opsets if _release() >= since),
            **({"dynamo": False} if takes_dynamo else {}),  # type: ignore[arg-type]
        )
        return file.getvalue()


def _depends_on_inputs(tensor: Any) -> bool:
    """While tracing, a tensor's sizes are tensors too, and those do not count."""
    if not torch._C._get_tracing_state():
        return False
    seen, pending = set(), [torch._C._get_value_trace(tensor)]  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        kind = value.node().kind()
        if kind == "prim::Param":
            return True
        if value.unique() not in seen and kind not in _OF_SHAPES:
            seen.add(value.unique())
            pending += value.node().inputs()
    return False


def _release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def _nanmean(values: Any, *axes: Any, **keywords: Any) -> Any:
    """DQN's dueling head uses it, and the exporter lacks it."""
    counted = ~values.isnan()
    total = torch.where(counted, values, torch.zeros_like(values)).sum(*axes, **keywords)
    return total / counted.to(values.dtype).sum(*axes, **keywords)


def _spelt_out() -> dict[str, Any]:
    """Operations of RLlib's own models that early exporters lack, or get wrong."""
    cat, tensordot = torch.cat, torch.tensordot

    def promoting(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        common = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        return cat([tensor.to(common) for tensor in tensors], *arguments, **keywords)

    def broadcast(*tensors: Any) -> Any:
        zeros = sum(map(torch.zeros_like, tensors), torch.tensor(0))
        return [tensor + zeros.to(tensor.dtype) for tensor in tensors]

    def product(a: Any, b: Any, dims: Any = 2) -> Any:
        return a @ b if dims == 1 and b.dim() == 2 else tensordot(a, b, dims)

    return {"cat": promoting, "broadcast_tensors": broadcast, "tensordot": product}


@contextmanager
def _exportable() -> Iterator[None]:
    torch.distributions.Distribution.set_default_validate_args(False)
    if hasattr(torch.backends, "mha"):  # its fused kernels have no ONNX form
        torch.backends.mha.set_fastpath_enabled(False)
    with ExitStack() as stack:
        stack.enter_context(replaced(torch.Tensor, nanmean=_nanmean))
        if _release() < (1, 12):
            stack.enter_context(replaced(torch, **_spelt_out()))
        # From torch 2.0 the exporter ends by importing onnx, for functions that we do not use.
        for name in ("torchscript_exporter.onnx_proto_utils", "onnx_proto_utils"):
            with suppress(ImportError):
                module = importlib.import_module(f"torch.onnx._internal.{name}")
                stack.enter_context(replaced(module, _add_onnxscript_fn=lambda data, *_: data))
        yield
