"""Put a module and its transforms together as a policy function."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from gymnasium.spaces import Dict

from policyserve import spaces
from policyserve.checkpoints.onnx import from_torch
from policyserve.checkpoints.remedies import IncurableError
from policyserve.checkpoints.rllib.code_identity import identify_files
from policyserve.checkpoints.rllib.connectors.connector_probe import settle_connectors
from policyserve.checkpoints.rllib.connectors.user_connector import UserConnector
from policyserve.checkpoints.rllib.examples import Examples
from policyserve.checkpoints.rllib.modules import probes
from policyserve.checkpoints.rllib.modules.device_arrays import choose_device
from policyserve.checkpoints.rllib.modules.members import MemberRecipe
from policyserve.checkpoints.rllib.modules.restoring import Recipe
from policyserve.checkpoints.rllib.modules.torch_network import Habits, TorchNetwork
from policyserve.envs import EnvSpec
from policyserve.errors import (
    ActionError,
    CheckpointError,
    PolicyServeError,
    UnsupportedError,
    summarize,
)
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution, EpsilonGreedy
from policyserve.policy.fingerprint import fingerprint, former_fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks import onnx_network
from policyserve.policy.networks.network import Network
from policyserve.policy.transforms import Transform
from policyserve.spaces import MASK_KEY, Space

_TRIAL_ROWS = 32


@dataclass(frozen=True)
class Parts:
    recipe: Recipe
    _: KW_ONLY
    observation_space: Space
    action_space: Space
    input_transforms: Sequence[Transform]
    action_transforms: Sequence[Transform]
    masked: bool
    algorithm: str
    timestep: int | None
    env: EnvSpec
    """Made only if the module fails on every made-up observation."""
    several_agents: bool = False
    """Whether RLlib may have given it more than one agent's rows at once."""


def assemble_first(ways: Iterable[Parts], device: str, runtime: str) -> PolicyFunction:
    """The first way that works, or the first one's error."""
    errors = []
    for parts in ways:
        try:
            return assemble(parts, device, runtime)
        except CheckpointError as error:
            errors.append(error)
    raise errors[0]


def assemble(parts: Parts, device: str, runtime: str) -> PolicyFunction:
    recipe = parts.recipe
    habits = Habits(mixes_rows=isinstance(recipe, MemberRecipe) and bool(recipe.headcount))
    torch_device = "cpu" if runtime == "onnx" else choose_device(device)
    module = TorchNetwork(recipe, habits, parts.timestep or 0, torch_device)
    for connector in _user_connectors(parts):
        connector.attach(module, ragged=spaces.is_ragged(parts.observation_space))
    examples = Examples(module, parts.observation_space, parts.input_transforms)
    try:
        return _assemble(parts, examples, device, runtime)
    except ActionError as error:
        failure = error
    module.habits = habits
    samples: Nest = examples.find_samples(parts.env)
    try:
        if samples is not None:
            return _assemble(parts, replace(examples, samples=samples), device, runtime)
    except ActionError as error:
        failure = error
    raise CheckpointError(
        f"{recipe.name} cannot act on a made-up member of its observation space, "
        f"{spaces.shorthand(parts.observation_space)}. {failure} If it takes only what its env "
        "gives, name that with --env. Otherwise check that the checkpoint's parts are from one run."
    ) from failure


def has_mask(space: Space) -> bool:
    return isinstance(space, Dict) and bool(getattr(space.spaces.get(MASK_KEY), "shape", None))


def _assemble(parts: Parts, examples: Examples, device: str, runtime: str) -> PolicyFunction:
    module, recipe = examples.network, parts.recipe
    try:
        rule = probes.study(module, examples, parts.timestep)
    except PolicyServeError:
        raise
    except Exception as error:
        raise ActionError(f"It failed with {summarize(error)}.") from error
    transforms = [*parts.input_transforms, *parts.action_transforms]
    identity = [parts.observation_space, parts.action_space, transforms, rule]
    identity.append(recipe.identity(module.critic))
    previous, former = fingerprint(identity), former_fingerprint(identity)
    named = [connector.cls for connector in _user_connectors(parts)]
    is_stock = recipe.known and not named
    files = {} if is_stock else identify_files(recipe.classes + named, module.critic, identity)
    function = PolicyFunction(
        observation_space=parts.observation_space,
        action_space=parts.action_space,
        input_transforms=parts.input_transforms,
        network=module,
        distribution=rule,
        action_transforms=parts.action_transforms,
        version=fingerprint([previous, files]) if files else previous,
        previous_version=previous if files else None,
        former_version=None if former == previous else former,
        algorithm=parts.algorithm,
        masked=parts.masked,
        cannot_explore=module.habits.cannot_explore or _why_no_exploring(rule),
        samples=examples.samples,
    )
    if not recipe.known:
        function(function.example_batch(_TRIAL_ROWS))
    if connectors := _user_connectors(parts):
        settle_connectors(function, connectors)
    _note_traits(function, parts, module)
    _choose_runtime(function, examples, device, runtime)
    return replace(function)  # works out its memory and its extras anew


def _user_connectors(parts: Parts) -> list[UserConnector]:
    transforms = (*parts.input_transforms, *parts.action_transforms)
    return [transform for transform in transforms if isinstance(transform, UserConnector)]


def _note_traits(function: PolicyFunction, parts: Parts, module: TorchNetwork) -> None:
    recipe, connectors, notes = parts.recipe, _user_connectors(parts), []
    random = [recipe.name] * module.habits.draws_when_greedy
    random += [connector.class_name for connector in connectors if connector.random]
    notes += [f"{name} samples even when it is not exploring, as in RLlib." for name in random]
    joint = [f"the connector {c.class_name} reads the other agents" for c in connectors if c.joint]
    if isinstance(recipe, MemberRecipe) and recipe.headcount:
        joint.append(f"{recipe.cls.__name__} runs its modules together")
    mixes_agents = parts.several_agents and module.habits.mixes_agents and not joint
    if mixes_agents:
        notes.append(
            f"In {recipe.name} one row's output depends on the other rows. `act` gives it one "
            "agent at a time; `act_agents` gives it a whole env step, as RLlib does."
        )
    function.notes, function.random_when_greedy = notes, bool(random)
    function.joint, function.needs_all_agents = bool(joint) or mixes_agents, next(iter(joint), None)


def _choose_runtime(
    function: PolicyFunction, examples: Examples, device: str, runtime: str
) -> None:
    module = examples.network
    name = module.recipe.name
    if runtime == "torch" or module.device != "cpu":
        return
    if runtime == "auto" and not module.recipe.known:
        faster = "; runtime='onnx' may be faster" if function.distribution is not None else ""
        note = f"{name} has code with no fast path, so it runs in torch{faster}."
        function.notes = [note, *function.notes]
        return
    try:
        if function.needs_all_agents:
            raise from_torch.ExportError(function.needs_all_agents)
        greedy_only = from_torch.why_greedy_only(module, examples)
        if greedy_only and runtime == "auto":
            raise from_torch.ExportError(greedy_only)
        exported = from_torch.export_network(module, examples)
    except Exception as error:
        why = _export_failure(error)
        if runtime == "onnx":
            lasting = module.habits.draws_when_greedy or function.needs_all_agents
            raise (IncurableError if lasting else UnsupportedError)(
                f"{name} cannot be captured as an ONNX graph: {why}. It can run in torch."
            ) from error
        function.notes = [f"{name} runs in torch, not ONNX Runtime: {why}.", *function.notes]
        return
    if greedy_only:
        function.cannot_explore = (
            f"The graph of {name} holds only its greedy action, since {greedy_only}. To explore, "
            "load the checkpoint with runtime='torch'."
        )
    if module.habits.chooses_actions:
        function.distribution = from_torch.read_actions(module, examples, function.action_space)
    function.network, notes = _placed(exported, device if runtime == "onnx" else "cpu")
    function.notes = [*notes, *function.notes]


def _placed(exported: onnx_network.OnnxNetwork, device: str) -> tuple[Network, list[str]]:
    device, notes = onnx_network.choose_device(device)
    if device != "cpu":
        exported = onnx_network.OnnxNetwork(exported.graphs, exported.initial_state, device)
    return exported, notes


def _export_failure(error: Exception) -> str:
    if isinstance(error, from_torch.ExportError):
        return str(error)
    if "DataDependent" in type(error).__name__:
        return "its forward pass branches on the data"
    return f"the export failed ({summarize(error)})"


def _why_no_exploring(rule: Distribution | None) -> str | None:
    if isinstance(rule, EpsilonGreedy) and rule.epsilon is None:
        return (
            "DQN's epsilon depends on the timestep, which this source does not hold. Give the "
            "whole checkpoint, or act greedily."
        )
    return None
