"""Put a saved RLModule and its transforms together as a policy function."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Dict

from policyserve import spaces
from policyserve.checkpoints.rllib.connectors.connector_probe import settle_connectors
from policyserve.checkpoints.rllib.connectors.user_connector import UserConnector
from policyserve.checkpoints.rllib.modules import probes
from policyserve.checkpoints.rllib.modules.device_arrays import choose_device
from policyserve.checkpoints.rllib.modules.onnx_export import ExportError, export_network
from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe
from policyserve.checkpoints.rllib.modules.torch_network import Habits, TorchNetwork
from policyserve.checkpoints.rllib.process_state import hushed
from policyserve.checkpoints.rllib.saved import SavedModule
from policyserve.errors import ActionError, PolicyServeError, UnsupportedError, summarize
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution, EpsilonGreedy
from policyserve.policy.fingerprint import fingerprint, former_fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks import onnx_network
from policyserve.policy.networks.network import Network
from policyserve.policy.state.memory import History
from policyserve.policy.transforms import OBSERVATIONS, Transform, Turn
from policyserve.spaces import MASK_KEY, Space


def assemble(
    saved: SavedModule,
    *,
    observation_space: Space,
    action_space: Space,
    input_transforms: Sequence[Transform],
    action_transforms: Sequence[Transform],
    algorithm: str,
    timestep: int | None,
    device: str,
    runtime: str,
) -> PolicyFunction:
    torch_device = "cpu" if runtime == "onnx" else choose_device(device)
    with hushed():
        recipe = ModuleRecipe.of(saved)
    module = TorchNetwork(recipe, Habits(), timestep or 0, torch_device)
    transforms = [*input_transforms, *action_transforms]
    user_connectors = [t for t in transforms if isinstance(t, UserConnector)]
    for connector in user_connectors:
        connector.attach(module)
    examples = probes.with_random_state(
        lambda count: _first_inputs(observation_space, input_transforms, count),
        module.initial_state,
    )
    try:
        rule = probes.study(module, examples, timestep)
    except PolicyServeError:
        raise
    except Exception as error:
        raise ActionError(f"It failed with {summarize(error)}.") from error
    network, notes = _choose_runtime(module, examples, device, runtime, rule)
    if not recipe.known and probes.is_random_when_greedy(module, examples):
        notes.append(f"{saved.name} samples even when it is not exploring, as it does in RLlib.")
    identity = [observation_space, action_space, transforms, rule, recipe.identity(module.critic)]
    version, former = fingerprint(identity), former_fingerprint(identity)
    function = PolicyFunction(
        observation_space=observation_space,
        action_space=action_space,
        input_transforms=input_transforms,
        network=network,
        distribution=rule,
        action_transforms=action_transforms,
        version=version,
        former_version=None if former == version else former,
        algorithm=algorithm,
        masked=all(map(_has_mask, (observation_space, saved.observation_space))),
        cannot_explore=_why_no_exploring(rule),
        notes=notes,
    )
    if user_connectors:
        settle_connectors(function, user_connectors)
        function = replace(function)  # lays its memory out anew
    return function


def _choose_runtime(
    module: TorchNetwork,
    examples: probes.Examples,
    device: str,
    runtime: str,
    rule: Distribution | None,
) -> tuple[Network, list[str]]:
    name = module.recipe.cls.__name__
    if runtime == "torch" or module.device != "cpu":
        return module, []
    if runtime == "auto" and not module.recipe.known:
        faster = "; runtime='onnx' may be faster" if rule is not None else ""
        return module, [f"{name} holds code of your own, so it runs in torch{faster}."]
    try:
        exported = export_network(module, examples)
    except Exception as error:
        why = str(error) if isinstance(error, ExportError) else _export_failure(error)
        if runtime == "onnx":
            raise UnsupportedError(
                f"{name} cannot be captured as an ONNX graph: {why}. It can run in torch."
            ) from error
        return module, [f"{name} runs in torch, not ONNX Runtime: {why}."]
    onnx_device, notes = onnx_network.choose_device(device if runtime == "onnx" else "cpu")
    if onnx_device != "cpu":
        exported = onnx_network.OnnxNetwork(exported.graphs, exported.initial_state, onnx_device)
    return exported, notes


def _export_failure(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "its forward pass branches on the data"
    return f"the export failed ({summarize(error)})"


def _first_inputs(space: Space, transforms: Sequence[Transform], count: int) -> dict[str, Nest]:
    known = max((transform.agents for transform in transforms), key=len, default=())
    agents = [known[row % len(known)] for row in range(count)] if known else None
    history = History(np.zeros(count, np.int64))
    turn = Turn(spaces.examples(space, count, seed=count), count, history, agents, None)
    for transform in transforms:
        transform.apply(turn)
    return {OBSERVATIONS: turn.observations} | turn.inputs


def _has_mask(space: Space) -> bool:
    return isinstance(space, Dict) and bool(getattr(space.spaces.get(MASK_KEY), "shape", None))


def _why_no_exploring(rule: Distribution | None) -> str | None:
    if isinstance(rule, EpsilonGreedy) and rule.epsilon is None:
        return (
            "DQN's epsilon depends on the timestep, which this source does not hold. Give the "
            "whole checkpoint, or act greedily."
        )
    return None
