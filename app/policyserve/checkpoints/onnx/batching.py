"""Make one graph, for batches of any size, of those that the helper traced."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from policyserve.checkpoints.onnx.from_tensorflow import to_onnx
from policyserve.errors import UnsupportedError, summarize
from policyserve.nests import Array

_BATCHES = (1, 2, 7, 33)


def is_close(ours: Array, theirs: Array) -> Array:
    """By row. Rounding errors grow with the largest of a row's numbers, masks apart."""
    ours, theirs = (side.reshape(len(side), -1).astype(float) for side in (ours, theirs))
    scale = np.abs(theirs).max(axis=1, keepdims=True, where=np.abs(theirs) < 1e6, initial=1)
    return np.asarray(np.isclose(ours, theirs, rtol=1e-4, atol=1e-4 * scale).all(axis=1))


def choose_graph(
    traced: Mapping[str, Any], rows: Mapping[str, Array], expected: Array
) -> tuple[onnx.ModelProto, bool]:
    """The graph, and whether it takes a whole batch at once and not row after row."""
    for_one = _model(traced["row"], rows)
    try:
        session = _session(for_one)
        singly = [_run(session, rows, [row]) for row in range(len(expected))]
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot run its graph ({summarize(error)})") from error
    outputs = [np.concatenate(parts) for parts in zip(*singly, strict=True)]
    if outputs[0].size != expected.size or not is_close(outputs[0], expected).all():
        raise UnsupportedError(
            "the graph of its model does not give the model's outputs. The model may compute "
            "outside its framework, draw random numbers, mix rows, or keep a memory of its own"
        )
    for whole in (True, False):
        with suppress(Exception):
            model = _model(traced.get("batch", traced["row"]), rows) if whole else for_one
            _declare(model.graph.output, outputs, "batch" if whole else 1)
            if not whole:
                model = _row_after_row(model, rows, outputs)
            session = _session(model)
            picks = (np.arange(size) * 5 % len(expected) for size in _BATCHES)
            if all(
                ours.shape == theirs[pick].shape and is_close(ours, theirs[pick]).all()
                for pick in picks
                for ours, theirs in zip(_run(session, rows, pick), outputs, strict=True)
            ):
                return model, whole
    raise UnsupportedError("the graph of its model cannot be run on a batch")


def fed_with(model: onnx.ModelProto, ours: Mapping[str, Array]) -> bytes:
    """The graph, taking each input in the type and shape that our transforms give it."""
    graph = model.graph
    for given in graph.input:
        name, theirs = given.name, given.type.tensor_type
        if name not in ours:
            raise UnsupportedError(f"its model reads {name}, which a served policy is not given")
        shape = [size.dim_value for size in theirs.shape.dim[1:]]
        if (theirs.elem_type, shape) != (_type(ours[name]), list(ours[name].shape[1:])):
            _rename(graph, name, f"{name}:fed")
            graph.initializer.append(numpy_helper.from_array(np.array([-1, *shape]), f"{name}:to"))
            cast = helper.make_node("Cast", [name], [f"{name}:cast"], to=theirs.elem_type)
            reshape = helper.make_node("Reshape", [f"{name}:cast", f"{name}:to"], [f"{name}:fed"])
            graph.node.insert(0, reshape)
            graph.node.insert(0, cast)
            _declare([given], [ours[name]], "batch")
    return bytes(model.SerializeToString())


def _model(traced: Any, rows: Mapping[str, Array]) -> onnx.ModelProto:
    if not isinstance(traced, bytes):
        return to_onnx(traced, rows)
    model = onnx.load_from_string(traced)
    del model.graph.value_info[:]
    for node in model.graph.node:
        node.doc_string = ""  # stack traces, with the paths of the owner's machine
    return model


def _row_after_row(
    model: onnx.ModelProto, rows: Mapping[str, Array], outputs: list[Array]
) -> onnx.ModelProto:
    """A Scan over the batch, for a graph that is right for a batch of one only."""
    body = model.graph
    inputs, results = ([each.name for each in side] for side in (body.input, body.output))
    _declare(body.input, [rows[name] for name in inputs], 1)
    for each in (*body.input, *body.output):
        _rename(body, each.name, f"{each.name}:row")
        each.name += ":row"

    def axis(kind: str, source: str, target: str) -> onnx.NodeProto:
        if model.opset_import[0].version < 13:
            return helper.make_node(kind, [source], [target], axes=[1])
        return helper.make_node(kind, [source, "row_axis"], [target])

    stacked = [[f"{name}:rows" for name in side] for side in (inputs, results)]
    nodes = [
        *(axis("Unsqueeze", name, f"{name}:rows") for name in inputs),
        helper.make_node("Scan", stacked[0], stacked[1], body=body, num_scan_inputs=len(inputs)),
        *(axis("Squeeze", f"{name}:rows", name) for name in results),
    ]
    ends = [[onnx.ValueInfoProto(name=name) for name in side] for side in (inputs, results)]
    _declare(ends[0], [rows[name] for name in inputs], "batch")
    _declare(ends[1], outputs, "batch")
    constants = [numpy_helper.from_array(np.array([1]), "row_axis")]
    graph = helper.make_graph(nodes, "policy", ends[0], ends[1], constants)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _declare(tensors: Any, arrays: list[Array], batch: int | str) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.type.CopyFrom(helper.make_tensor_type_proto(_type(array), [batch, *array.shape[1:]]))


def _type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            _rename(attribute.g, old, new)


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _run(session: Any, rows: Mapping[str, Array], pick: Any) -> list[Array]:
    return list(session.run(None, {i.name: rows[i.name][pick] for i in session.get_inputs()}))
