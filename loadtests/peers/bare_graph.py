"""All that a peer computes: the policy's ONNX graph in one thread, and its greedy action."""

import gc
import os

import numpy as np
import onnxruntime


class BareGraph:
    def __init__(self, model: bytes | str, discrete: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more threads only slow a small network down
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._discrete = discrete

    def act(self, observations: np.ndarray) -> np.ndarray:
        logits = self.session.run(None, {"obs": observations})[0]
        return logits.argmax(1) if self._discrete else logits[:, : logits.shape[1] // 2]


def from_environment() -> BareGraph:
    """For a peer's own process, whose collector is then spared what the imports made."""
    graph = BareGraph(os.environ["GRAPH"], os.environ["DISCRETE"] == "True")
    gc.freeze()
    gc.set_threshold(10_000)
    return graph
