"""Runs inside Triton's Python backend: one ONNX Runtime call for each dynamic batch."""

import numpy as np
import triton_python_backend_utils as triton
from bare_graph import from_environment


class TritonPythonModel:
    def initialize(self, args):
        self._graph = from_environment()

    def execute(self, requests):
        """Each request of the benchmark has one row."""
        rows = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        actions = self._graph.act(rows).reshape(len(rows), 1, -1)
        return [triton.InferenceResponse([triton.Tensor("action", it)]) for it in actions]
