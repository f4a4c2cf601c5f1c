"""List the operations of a TensorFlow pass, with everything that no input reaches as a constant."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from ..failures import Refusal
from ..patching import replaced
from .passes import VALUE, ForwardPass

tf1 = tf.compat.v1


class LoopError(Refusal):
    pass


def concatenate(tensors: list[Any]) -> Any:
    return tf.concat(tensors, 1)


def joined(leaves: list[Any]) -> Any:
    rows = tf.shape(leaves[0])[0]
    return concatenate([tf.cast(tf.reshape(leaf, [rows, -1]), tf.float32) for leaf in leaves])


def from_function(forward: ForwardPass, rows: int | None) -> dict[str, Any]:
    """For an eager policy."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    names: list[str] = []

    def flat(*tensors: Any) -> list[Any]:
        outputs = forward.compute(dict(zip(forward.rows, tensors)))
        names[:] = outputs
        return list(outputs.values())

    specs = [tf.TensorSpec((rows, *a.shape[1:]), a.dtype) for a in forward.rows.values()]
    with unrolled():
        traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(traced)
    with tf.Graph().as_default() as graph, tf1.Session(graph=graph) as session:
        tf.import_graph_def(frozen.graph.as_graph_def(), name="")
        inputs, outputs = (
            {name: graph.get_tensor_by_name(tensor.name) for name, tensor in zip(*side)}
            for side in ((forward.rows, frozen.inputs), (names, frozen.outputs))
        )
        return from_graph(session, inputs, outputs, {})


def from_graph(
    session: Any, inputs: dict[str, Any], outputs: dict[str, Any], fixed: dict[Any, Any]
) -> dict[str, Any]:
    """`fixed` gives values to placeholders that are no inputs."""
    acting = {name: tensor for name, tensor in outputs.items() if name != VALUE}
    found = {"act": _Listing(session, inputs, fixed).of(acting)}
    if VALUE in outputs:
        with suppress(Refusal):
            found["value"] = _Listing(session, inputs, fixed).of({VALUE: outputs[VALUE]})
    return found


class _Listing:
    def __init__(self, session: Any, inputs: dict[str, Any], fixed: dict[Any, Any]) -> None:
        # A constant may still wait for an input, through a control dependency.
        zeros = {t: np.zeros([n or 1 for n in t.shape.as_list()]) for t in inputs.values()}
        self._session, self._fixed = session, {**fixed, **zeros}
        session.graph._unfetchable_ops.clear()  # those inside a tf.cond, whose side we know
        self._names = {tensor.name: name for name, tensor in inputs.items()}
        self._varies: dict[str, bool] = {tensor.op.name: True for tensor in inputs.values()}
        self._alive: dict[str, bool] = {}
        self._nodes: list[dict[str, Any]] = []
        self._constants: dict[str, Any] = {}

    def of(self, outputs: dict[str, Any]) -> dict[str, Any]:
        sys.setrecursionlimit(max(20_000, sys.getrecursionlimit()))
        names = {name: self._name(tensor) for name, tensor in outputs.items()}
        values = self._session.run(self._constants, self._fixed)
        constants = {name: np.asarray(value) for name, value in values.items()}
        return {"nodes": self._nodes, "constants": constants, "outputs": names}

    def _name(self, tensor: Any) -> str:
        """Lists the tensor's operation, after those that it needs."""
        if tensor.name in self._names:
            return self._names[tensor.name]
        op = tensor.op
        if op.type == "Merge":
            return self._name(next(filter(self._is_alive, op.inputs)))
        if op.type in ("Switch", "Identity", "StopGradient", "EnsureShape", "CheckNumerics"):
            return self._name(op.inputs[0])
        if op.type == "IdentityN":
            return self._name(op.inputs[tensor.value_index])
        if not self._depends(op):
            self._constants[tensor.name] = tensor
            return str(tensor.name)
        node = {
            "op": op.type,
            "inputs": [self._name(each) for each in op.inputs],
            "ranks": [each.shape.rank for each in op.inputs],
            "outputs": [each.name for each in op.outputs],
            "dtype": np.dtype(tensor.dtype.as_numpy_dtype).name,
            "attributes": {key: _plain(op.get_attr(key)) for key in op.node_def.attr},
        }
        self._nodes.append(node)
        self._names.update((each.name, each.name) for each in op.outputs)
        return str(tensor.name)

    def _depends(self, op: Any) -> bool:
        if op.type in ("Enter", "Exit", "While", "StatelessWhile"):
            raise LoopError(f"its model has a loop, {op.name}, which is not converted")
        if op.name not in self._varies:
            is_random = "Random" in op.type or op.type == "Multinomial"
            sources = list(filter(self._is_alive, op.inputs)) if op.type == "Merge" else op.inputs
            reached = [self._depends(each.op) for each in sources]
            self._varies[op.name] = is_random or any(reached)
            if op.type == "Placeholder" and not any(op is each.op for each in self._fixed):
                raise Refusal(f"its model reads {op.name}, which a served policy is not given")
        return self._varies[op.name]

    def _is_alive(self, tensor: Any) -> bool:
        """Of `tf.cond`, only the side that greedy acting takes is kept."""
        op = tensor.op
        if op.type == "Exit":  # of a loop, such as that of an exploration's schedule
            return True
        if tensor.name not in self._alive:
            before = [*op.inputs, *(c.outputs[0] for c in op.control_inputs if c.outputs)]
            alive = (any if op.type == "Merge" else all)(map(self._is_alive, before))
            if alive and op.type in ("Switch", "RefSwitch"):
                if self._depends(op.inputs[1].op):
                    raise Refusal(f"its model has a tf.cond on the data, {op.name}. Use tf.where")
                alive = bool(self._session.run(op.inputs[1], self._fixed)) == tensor.value_index
            self._alive[tensor.name] = alive
        return self._alive[tensor.name]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, (bool, int, float)) else None


@contextmanager
def unrolled() -> Iterator[None]:
    """Keras's recurrent layers make no loop. A time axis of unknown length has one step."""

    def without_loop(call: Any) -> Any:
        def one_by_one(layer: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
            first = tf.nest.flatten(inputs)[0]
            axis = 0 if getattr(layer, "time_major", False) else 1
            shape = first.shape.as_list()
            if shape[axis] is None:
                first.set_shape([*shape[:axis], 1, *shape[axis + 1 :]])
                if tf.nest.flatten(keywords.get("mask"))[0] is not None:
                    keywords["mask"] = None
            with replaced(layer, unroll=True):
                return call(layer, inputs, *arguments, **keywords)

        return one_by_one

    layers = tf.keras.layers
    plain = without_loop(layers.RNN.call)
    with ExitStack() as stack:
        for cls in (layers.RNN, layers.LSTM, layers.GRU):
            stack.enter_context(replaced(cls, call=plain))
        yield
