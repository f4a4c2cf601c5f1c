"""Write a policy function as one graph: checks, transforms, network, action rule and guards."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.errors import UnsupportedError
from policyserve.exporting.onnx.indices import include_checked
from policyserve.exporting.onnx.network import fed_name
from policyserve.nests import Nest
from policyserve.policy.function import PolicyFunction
from policyserve.policy.graph.builder import Graph, Shape, Tensor, declare
from policyserve.policy.graph.symbols import LARGEST, Condition, Symbol, join
from policyserve.policy.guards import extent_of, inward
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.state.memory import History
from policyserve.policy.transforms import GraphTurn
from policyserve.spaces import MASK_KEY, Space
from policyserve.verification.file_proofs import NEXT_STATE, REWARD, STATE

NO_ACTION = -(2**31)
"""Stands for NaN among integers. -1 would pass for an index, and some runtimes have 32 bits."""


def whole_policy(
    function: PolicyFunction, network: onnx.ModelProto, held_as: Any, agent: str | None = None
) -> onnx.ModelProto:
    """`held_as` is the float type of the transforms. The last output is the network's, to check."""
    with np.errstate(over="ignore"):  # a float64 bound may become infinite
        return _Writer(function, network, np.dtype(held_as)).write(agent)


class _Writer:
    def __init__(self, function: PolicyFunction, network: onnx.ModelProto, held_as: Any) -> None:
        self._function, self._network, self._held_as = function, network, held_as
        self._graph = Graph(network.opset_import[0].version)
        self._requirements: list[Condition] = []

    def write(self, agent: str | None) -> onnx.ModelProto:
        function, layout, guards = self._function, self._function.memory, self._function.guards
        _refuse_shared_names(function.observation_space, "observation")
        _refuse_shared_names(function.action_space, "action")
        agents = None if agent is None else [agent]
        turn = GraphTurn(
            self._observations(), 1, None, agents, None, requirements=self._requirements
        )
        state = last = None
        if layout:
            state = self._finite_input(STATE, (sum(layout.sizes),))
            reward = self._finite_input(REWARD, ()) if function.lookback.rewards else None
            turn.history, turn.state, last = layout.recall_in_graph(state, reward)
        else:
            turn.history = History(turn.rows_of(np.zeros((), np.int64)))  # type: ignore[arg-type]
        for transform in function.input_transforms:
            transform.apply_in_graph(turn)
        logits, *network_state = self._run_network(turn)
        assert function.distribution is not None
        turn.module_actions = function.distribution.greedy_in_graph(logits)
        for transform in function.action_transforms:
            transform.apply_in_graph(turn)
        actions = turn.module_actions if turn.actions is None else turn.actions
        actions = nests.map_leaves(self._rounded, actions, spaces.structure(function.action_space))
        if guards and guards.limits_actions:
            narrow = nests.map_leaves(
                lambda it: it and _held_as(it, np.float32), [last, turn.history.step]
            )
            actions = guards.limit_in_graph(actions, *narrow)
        flags = [_held_as(each.numbers().flatten(), np.float32) for each in self._requirements]
        sound = join(flags).reduce("ReduceMin") > 0
        outputs = {}
        for name, leaf in nests.named_leaves(actions, "action").items():
            nothing, dtype = (
                (np.nan, np.float32) if leaf.dtype.kind == "f" else (NO_ACTION, np.int64)
            )
            outputs[name] = sound.where(leaf, nothing), dtype
        if layout and state:
            given = nests.map_leaves(lambda leaf: _held_as(leaf, self._held_as), actions)
            following = layout.remember_in_graph(
                turn.history, turn.observations, turn.module_actions, network_state, given
            )
            sides = (_held_as(side, np.float32) for side in (following, state))
            outputs[NEXT_STATE] = sound.where(*sides), np.float32
        return self._model(outputs | {LOGITS: (logits, np.float32)})

    def _input(self, name: str, shape: Shape, given_as: Any, dtype: Any) -> Symbol:
        self._graph.inputs.append(declare(name, shape, given_as))
        return Symbol.of(self._graph, Tensor(name, shape), dtype, self._held_as, given_as)

    def _finite_input(self, name: str, shape: Shape) -> Symbol:
        symbol = self._input(name, shape, np.float32, np.float32)
        self._requirements.append(abs(symbol) <= LARGEST)
        return symbol

    def _observations(self) -> Nest:
        function = self._function
        structure = spaces.structure(function.observation_space)
        parts = nests.named_leaves(structure, "observation").items()
        observations = nests.rebuild(structure, [self._leaf(*part) for part in parts])
        if function.masked:
            mask = observations[MASK_KEY]
            self._requirements += [(mask > 0).any(), mask >= 0]
        if function.guards:
            self._requirements += function.guards.check_in_graph(observations)
        return observations

    def _leaf(self, name: str, part: Space) -> Symbol | None:
        """A number that the server would refuse is replaced, since it might be used as an index."""
        if isinstance(part, spaces.RAGGED):
            return None  # refused later, if the network reads it
        dtype, shape = np.dtype(part.dtype), part.shape or ()
        if dtype.kind == "f":
            given_as = self._held_as if dtype == np.float64 else np.float32
            leaf = self._input(name, shape, given_as, given_as).astype(dtype)
            fits, substitute = abs(leaf) <= LARGEST, np.zeros(())
        elif isinstance(part, Box):
            return self._input(name, shape, dtype, dtype)
        else:
            leaf = self._input(name, shape, dtype, dtype)
            substitute, most = extent_of(part)  # type: ignore[misc]
            fits = leaf.within(substitute, most)
        self._requirements.append(fits)
        return replace(fits.where(leaf, substitute), dtype=dtype)

    def _run_network(self, turn: GraphTurn) -> list[Symbol]:
        graph = self._graph
        fed: dict[str, Any] = {}
        for column, nest in turn.network_inputs().items():
            fed |= nests.named_leaves(nest, column)
        prefixed_model = onnx.compose.add_prefix(self._network, "network.")
        network = prefixed_model.graph
        for own, prefixed in zip(self._network.graph.input, network.input, strict=True):
            if (symbol := fed.get(fed_name(own))) is None:
                raise UnsupportedError(
                    f"Its network reads {fed_name(own)}, which has no fixed size. Export a bundle."
                )
            graph("Identity", symbol.given_as(_dtype(own)), outputs=[prefixed.name])
        shaped = onnx.shape_inference.infer_shapes(prefixed_model, data_prop=True)
        for flag in include_checked(graph, shaped):
            rows = _held_as(turn.rows_of(np.ones(())), np.float32)
            self._requirements.append(graph.op("Mul", rows, flag) > 0)
        shapes = [
            self._function.trial_step().outputs[LOGITS].shape[1:],
            *(leaf.shape for leaf in nests.leaves(turn.state or {})),
        ]
        outputs = [
            Symbol.of(graph, Tensor(each.name, shape), np.float32, self._held_as, _dtype(each))
            for each, shape in zip(network.output, shapes, strict=True)
        ]
        # Minus infinity is how some networks mask an action.
        self._requirements += [outputs[0] <= LARGEST, (outputs[0] >= -LARGEST).any()]
        return outputs

    def _rounded(self, action: Symbol, part: Space) -> Symbol:
        """To float32, where a float64 bound must not be passed."""
        action = _held_as(action, np.float32)
        if action.dtype.kind != "f":
            if isinstance(part, Box) and action.dtype.itemsize >= 4:  # smaller types wrap around
                # What a cast gives past the type's range differs from one chip to the next.
                self._requirements.append(abs(action) < float(np.iinfo(action.dtype).max))
            return action
        self._requirements.append(abs(action) <= LARGEST)
        if isinstance(part, Box) and part.dtype == np.float64 and part.shape == action.shape:
            bounds = part.low, part.high
            for bound, inside in zip(bounds, inward(*bounds, np.dtype(np.float32)), strict=True):
                if (bound.astype(np.float32) != inside).any():
                    action = action.equals(bound).where(inside, action)
        return replace(action, dtype=np.dtype(np.float32))

    def _model(self, outputs: dict[str, tuple[Symbol, Any]]) -> onnx.ModelProto:
        tensors = {name: symbol.given_as(dtype) for name, (symbol, dtype) in outputs.items()}
        declared = [declare(name, it.shape, dtype) for name, (it, dtype) in outputs.items()]
        model = self._graph.model(declared, self._graph.leading_to(tensors))
        del model.graph.input[:]
        model.graph.input.extend(self._graph.inputs)  # also those that nothing reads
        return model


def _names(nest: Nest, prefix: str) -> list[str]:
    """As `named_leaves` gives them, but with repeats."""
    if not isinstance(nest, dict | list | tuple):
        return [prefix]
    parts = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return [name for key, part in parts for name in _names(part, f"{prefix}.{key}")]


def _refuse_shared_names(space: Space, prefix: str) -> None:
    for name, count in Counter(_names(spaces.structure(space), prefix)).items():
        if count > 1:
            raise UnsupportedError(
                f"Two parts of its {prefix} space would both be the tensor {name!r}, since a key "
                "has a dot in it. Rename that key, or export a bundle."
            )


def _held_as(symbol: Symbol, held_as: Any) -> Symbol:
    return Symbol.of(symbol.graph, symbol, symbol.dtype, held_as, symbol.held_as)


def _dtype(tensor: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
