"""Make one graph, for batches of any size, of those that the helper traced."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from policyserve.checkpoints.onnx.check import find_difference, is_close
from policyserve.checkpoints.onnx.from_tensorflow import to_onnx
from policyserve.errors import UnsupportedError, summarize
from policyserve.nests import Array
from policyserve.policy.graph.builder import Graph, declare
from policyserve.policy.networks.onnx_network import Session


def choose_graph(
    traced: Mapping[str, Any], rows: Mapping[str, Array], expected: Array
) -> tuple[onnx.ModelProto, bool]:
    """The graph, and whether it takes a whole batch at once and not row after row."""
    for_one = _model(traced["row"], rows)
    try:
        session = Session(for_one.SerializeToString(), "cpu", 1)
        singly = [_run(session, rows, [row]) for row in range(len(expected))]
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot run its graph ({summarize(error)})") from error
    outputs = [np.concatenate(parts) for parts in zip(*singly, strict=True)]
    if outputs[0].size != expected.size or not is_close(outputs[0], expected).all():
        raise UnsupportedError(
            "the graph of its model does not give the model's outputs. The model may compute "
            "outside its framework, draw random numbers, mix rows, or keep a memory of its own"
        )

    def both_outputs(session: Session, size: int) -> Iterable[tuple[str, Array, Array]]:
        pick = np.arange(size) * 5 % len(expected)
        theirs = (output[pick] for output in outputs)
        return zip(session.outputs, _run(session, rows, pick), theirs, strict=True)

    for whole in (True, False):
        with suppress(Exception):
            model = _model(traced.get("batch", traced["row"]), rows) if whole else for_one
            _declare(model.graph.output, outputs, "batch" if whole else 1)
            if not whole:
                model = _row_after_row(model, rows, outputs)
            session = Session(model.SerializeToString(), "cpu", 1)
            if not find_difference(partial(both_outputs, session)):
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
        dtype = helper.tensor_dtype_to_np_dtype(theirs.elem_type)
        if (dtype, shape) != (ours[name].dtype, list(ours[name].shape[1:])):
            _rename(graph, name, f"{name}:fed")
            front = Graph(model.opset_import[0].version)
            sizes = front.constant([-1, *shape], np.int64, name=f"{name}:to")
            cast = front("Cast", name, to=dtype, outputs=[f"{name}:cast"])
            front("Reshape", *cast, sizes, outputs=[f"{name}:fed"])
            front.prepend_to(graph)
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
    scan = Graph(model.opset_import[0].version)
    axis = scan.constant([1], np.int64, name="row_axis")
    stacked = [[f"{name}:rows" for name in side] for side in (inputs, results)]
    for name in inputs:
        scan("Unsqueeze", name, axes=axis, outputs=[f"{name}:rows"])
    scan("Scan", *stacked[0], body=body, num_scan_inputs=len(inputs), outputs=stacked[1])
    for name in results:
        scan("Squeeze", f"{name}:rows", axes=axis, outputs=[name])
    graph = onnx.GraphProto(name="policy")
    graph.input.extend(declare(name, rows[name].shape[1:], rows[name].dtype) for name in inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    _declare(graph.output, outputs, "batch")
    scan.prepend_to(graph)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _declare(tensors: Any, arrays: list[Array], batch: int | str) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.type.CopyFrom(declare(tensor.name, array.shape[1:], array.dtype, batch).type)


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            _rename(attribute.g, old, new)


def _run(session: Session, rows: Mapping[str, Array], pick: Any) -> list[Array]:
    return session.run({name: column[pick] for name, column in rows.items()})
