"""A network in ONNX Runtime. It needs neither torch nor Ray, to run or to unpickle."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from policyserve import nests
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import (
    GREEDY_SEEDS,
    LOGITS,
    Q_VALUES,
    STATE_IN,
    STATE_OUT,
    VALUE,
)
from policyserve.policy.networks.padding import PaddedSessions, Runnable, has_convolutions

THREADS_VARIABLE = "POLICYSERVE_THREADS"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class Graphs:
    """Serialized models. Their inputs are named as `feeds` names them.

    `act` gives LOGITS or Q_VALUES, then the leaves of the next state. `value` is a graph apart
    because ONNX Runtime runs all of a graph, and most calls do not need the critic.
    """

    act: bytes
    value: bytes | None = None


def feeds(inputs: dict[str, Nest]) -> dict[str, Array]:
    """Inputs by graph name (`obs`, `obs.position`, `state_in.h`), floats as RLlib casts them."""
    named: dict[str, Array] = {}
    for column, nest in inputs.items():
        if type(nest) is np.ndarray:
            named[column] = nest
        else:
            named |= nests.named_leaves(nest, column)
    named.pop(GREEDY_SEEDS, None)  # a graph draws nothing
    for name, leaf in named.items():
        if leaf.dtype.type is np.float64:
            named[name] = leaf.astype(np.float32)
    return named


def choose_device(device: str) -> tuple[str, list[str]]:
    """Where a graph runs when the caller asks for `device`, and what to tell them about it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_gpu = os.path.exists("/dev/nvidiactl") if visible is None else visible not in ("", "-1")
    if device == "cpu" or (device == "auto" and not has_gpu):
        return "cpu", []
    if _CUDA in onnxruntime.get_available_providers():
        return "cuda" if device == "auto" else device, []
    advice = "this ONNX Runtime has no CUDA provider. Replace onnxruntime with onnxruntime-gpu"
    if device != "auto":
        raise InputError(f"device: {device} was asked for, but {advice}, or use cpu.")
    return "cpu", [f"Running on the CPU although there is a GPU: {advice}."]


class OnnxNetwork:
    runtime = "onnx"

    def __init__(self, graphs: Graphs, initial_state: dict[str, Nest], device: str = "cpu") -> None:
        """`device` is `cpu`, or a CUDA device that `choose_device` gave."""
        self.device = device
        self.graphs = graphs
        self.initial_state = initial_state
        # A thread pool slows small networks down, and rollout workers each want a core.
        self.use_threads(_threads_from_environment())
        self._state_names = list(nests.named_leaves(initial_state, STATE_IN))
        self._gives_q_values = self._act.outputs[0] == Q_VALUES
        self.extras = frozenset(
            ([Q_VALUES] if self._gives_q_values else []) + ([VALUE] if graphs.value else [])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graphs, self.initial_state, self.device)

    def on_cpu(self) -> "OnnxNetwork":
        return OnnxNetwork(self.graphs, self.initial_state)

    def use_threads(self, count: int) -> None:
        self.threads = count
        self._act = self._start(self.graphs.act)
        self._value: Runnable | None = None

    def _start(self, model: bytes) -> Runnable:
        start = partial(Session, model, self.device, self.threads)
        return (
            PaddedSessions(start) if self.device != "cpu" and has_convolutions(model) else start()
        )

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        if self._state_names:
            named = feeds({column: nest for column, nest in inputs.items() if column != STATE_IN})
            named.update(zip(self._state_names, nests.leaves(inputs[STATE_IN]), strict=True))
        else:
            named = feeds(inputs)
        logits, *state = self._act.run(named)
        outputs = {LOGITS: logits}
        if self._gives_q_values:
            outputs[Q_VALUES] = logits
        if state:
            outputs[STATE_OUT] = nests.rebuild(self.initial_state, state)
        if want_value:
            assert self.graphs.value is not None
            self._value = self._value or self._start(self.graphs.value)
            outputs[VALUE] = self._value.run(named)[0]
        return outputs


def _threads_from_environment() -> int:
    given = os.environ.get(THREADS_VARIABLE, "").strip() or "1"
    if not given.isdecimal() or int(given) < 1:
        raise InputError(
            f"{THREADS_VARIABLE}: expected a whole number above 0, received {given!r}."
        )
    return int(given)


class Session:
    def __init__(self, model: bytes, device: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures reach us as exceptions
        options.intra_op_num_threads = threads
        # An idle thread that spins would take a core from the server's event loop.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if device == "cpu":
            self._session = onnxruntime.InferenceSession(model, options, [_CPU])
        else:
            self._session = _start_on_cuda(model, options, device)
        self._run_options = onnxruntime.RunOptions()  # a call without any is slower
        self._inputs = [node.name for node in self._session.get_inputs()]
        self.outputs = [node.name for node in self._session.get_outputs()]

    def run(self, named: dict[str, Array]) -> list[Array]:
        if len(named) != len(self._inputs):  # exporters drop the inputs that a graph ignores
            named = {name: named[name] for name in self._inputs}
        return self._session.run(self.outputs, named, self._run_options)  # type: ignore[no-any-return]


def _start_on_cuda(model: bytes, options: Any, device: str) -> Any:
    # TF32 keeps ten bits of a float, which moves actions by more than we allow.
    cuda = {"device_id": int(device.partition(":")[2] or 0), "use_tf32": 0}
    with redirect_stdout(sys.stderr):  # it prints what it could not load
        onnxruntime.preload_dlls()  # pip's CUDA libraries are on no search path
        session = onnxruntime.InferenceSession(model, options, [(_CUDA, cuda), _CPU])
    if _CUDA not in session.get_providers():
        raise InputError(
            f"device: ONNX Runtime could not start on {device}. Check the driver and the CUDA "
            "libraries that onnxruntime-gpu needs, or use cpu."
        )
    session.disable_fallback()  # or one failed call would move it to the CPU for good
    return session
