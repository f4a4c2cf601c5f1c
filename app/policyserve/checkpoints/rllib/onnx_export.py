"""Turn an RLModule into ONNX graphs, and prove that they compute what it does."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from policyserve import nests
from policyserve.checkpoints.onnx.check import find_difference
from policyserve.checkpoints.rllib.modules import forward
from policyserve.checkpoints.rllib.modules.device_arrays import close, to_tensors
from policyserve.checkpoints.rllib.modules.network import TorchNetwork
from policyserve.checkpoints.rllib.modules.probes import Examples, explores_with_other_logits
from policyserve.checkpoints.rllib.process_state import hushed
from policyserve.checkpoints.rllib.rllib_private import batch_size_left_open
from policyserve.nests import Array, Nest
from policyserve.policy.distributions import ReadActions
from policyserve.policy.networks.network import ACTIONS, LOGITS, Q_VALUES, STATE_OUT, VALUE
from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, feeds
from policyserve.spaces import Space

_EXPORT_ROWS = 5


class ExportError(Exception):
    """Says why the module stays in torch."""


def why_greedy_only(network: TorchNetwork, examples: Examples) -> str | None:
    """Why a graph of the module could not explore as the module does."""
    if network.traits.chooses_actions:
        return "it picks its actions itself, or with a distribution of its own"
    if network.traits.cannot_explore:
        return None
    if network.traits.draws_when_exploring or explores_with_other_logits(network, examples):
        return "it has another forward pass for exploring"
    return None


def read_actions(network: TorchNetwork, examples: Examples, space: Space) -> ReadActions:
    """The rule for the graph of a module that chooses its actions."""
    leaves = nests.leaves(network.repeatably(examples(1))[ACTIONS])
    return ReadActions(space, *zip(*((x.shape[1:], x.dtype.name) for x in leaves), strict=True))


def export_network(network: TorchNetwork, examples: Examples) -> OnnxNetwork:
    """Of its greedy pass. `network` must be on the CPU."""
    chooses = network.traits.chooses_actions
    if network.traits.draws_when_greedy:
        raise ExportError("it draws random numbers even when it does not explore")
    if network.traits.mixes_rows:
        raise ExportError("it takes one row at a time, or a row's output depends on the others")

    def act(inputs: dict[str, Nest]) -> list[torch.Tensor]:
        outputs = forward.forward(network.actor, inputs, choose=chooses)
        state = nests.leaves(outputs[STATE_OUT]) if network.initial_state else []
        return [_joined(outputs[ACTIONS]) if chooses else outputs[LOGITS], *state]

    def value(inputs: dict[str, Nest]) -> list[torch.Tensor]:
        return [forward.values(network.critic, inputs)]

    names = [Q_VALUES if Q_VALUES in network.extras and not chooses else LOGITS]
    names += nests.named_leaves(network.initial_state, STATE_OUT)
    inputs = examples(_EXPORT_ROWS)
    export = _trace if network.recipe.known else _capture
    with hushed(), torch.no_grad(), _unchecked_distributions():
        graphs = Graphs(
            export(_Flat(network.actor, act, inputs), names),
            export(_Flat(network.critic, value, inputs), [VALUE])
            if VALUE in network.extras
            else None,
        )
    exported = OnnxNetwork(graphs, network.initial_state)
    if found := find_difference(partial(_both_outputs, exported, network, examples), close):
        raise ExportError(f"ONNX Runtime's {found[0]} differs from torch's on {found[1]} rows")
    return exported


def _joined(actions: Nest) -> torch.Tensor:
    leaves = map(torch.as_tensor, nests.leaves(actions))
    return torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves], dim=1)


@contextlib.contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """torch checks their arguments, which is a branch on the data."""
    base = torch.distributions.Distribution
    before = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)


class _Flat(torch.nn.Module):
    """A forward pass with flat tensors in and out, as the exporters want it."""

    def __init__(
        self, module: Any, compute: Callable[[Nest], list[torch.Tensor]], inputs: dict[str, Nest]
    ) -> None:
        super().__init__()
        self.module, self._compute, self._template = module, compute, inputs
        self.names = list(feeds(dict(sorted(inputs.items()))))
        self.arguments = tuple(nests.leaves(to_tensors(inputs, "cpu")))
        self.eval()

    def forward(self, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _ExportableOperations():
            return tuple(self._compute(nests.rebuild(self._template, leaves)))


def _trace(flat: _Flat, outputs: list[str]) -> bytes:
    """Takes a fraction of a second, but would freeze a branch on the data without a word."""
    buffer = io.BytesIO()
    with batch_size_left_open(flat.module):
        torch.onnx.export(
            flat,
            flat.arguments,
            buffer,  # type: ignore[arg-type]
            input_names=flat.names,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in (*flat.names, *outputs)},
            opset_version=18,
            dynamo=False,
        )
    return buffer.getvalue()


def _capture(flat: _Flat, outputs: list[str]) -> bytes:
    """Takes seconds, and fails on a branch on the data."""
    batch = torch.export.Dim("batch", min=1, max=2**16)
    shapes = (tuple({0: batch} for _ in flat.arguments),)
    with contextlib.redirect_stderr(io.StringIO()), batch_size_left_open(flat.module):
        try:
            program = torch.export.export(flat, flat.arguments, dynamic_shapes=shapes)
        except Exception as error:
            if "Constraints violated (batch)" not in str(error):
                raise
            # It met no branch on the data, only a `len(batch)`. The check shows if that mattered.
            return _trace(flat, outputs)
        exported = torch.onnx.export(
            program, input_names=flat.names, output_names=outputs, verbose=False
        )
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return bytes(model.SerializeToString())


class _ExportableOperations(TorchFunctionMode):
    """Spells out `nanmean`, which the dueling head uses and the tracing exporter lacks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.nanmean:
            values, *rest = args
            counted = ~values.isnan()
            total = torch.where(counted, values, torch.zeros_like(values)).sum(
                *rest, **kwargs or {}
            )
            return total / counted.to(values.dtype).sum(*rest, **kwargs or {})
        return func(*args, **kwargs or {})


def _both_outputs(
    exported: OnnxNetwork, original: TorchNetwork, examples: Examples, rows: int
) -> Iterator[tuple[str, Array, Array]]:
    inputs = examples(rows)
    ours, theirs = (n.run(inputs, None, VALUE in original.extras) for n in (exported, original))
    if original.traits.chooses_actions:
        theirs[LOGITS] = _joined(theirs[ACTIONS]).numpy()
    if VALUE in ours:  # it can be in the hundreds, and its rounding errors grow with it
        scale = max(1.0, np.abs(theirs[VALUE]).max())
        ours[VALUE], theirs[VALUE] = ours[VALUE] / scale, theirs[VALUE] / scale
    for name in ours:
        for pair in zip(nests.leaves(ours[name]), nests.leaves(theirs[name]), strict=True):
            yield name, *pair
