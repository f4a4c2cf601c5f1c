"""Restore a plan's torch network, probe how it acts, and choose the runtime for it."""

from collections.abc import Callable
from dataclasses import replace

from policyserve import spaces
from policyserve.checkpoints.plan import ModulePlan, TorchSource
from policyserve.checkpoints.rllib import onnx_export
from policyserve.checkpoints.rllib.code_identity import identify_files
from policyserve.checkpoints.rllib.connectors.connector_probe import settle_connectors
from policyserve.checkpoints.rllib.connectors.user_connector import UserConnector
from policyserve.checkpoints.rllib.examples import Examples
from policyserve.checkpoints.rllib.modules import probes
from policyserve.checkpoints.rllib.modules.device_arrays import choose_device
from policyserve.checkpoints.rllib.modules.members import MemberRecipe
from policyserve.checkpoints.rllib.modules.network import TorchNetwork, Traits
from policyserve.checkpoints.rllib.modules.restoring import Recipe
from policyserve.errors import (
    ActionError,
    CheckpointError,
    Cure,
    IncurableError,
    InputError,
    PolicyServeError,
    UnsupportedError,
    summarize,
)
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution, EpsilonGreedy
from policyserve.policy.fingerprint import fingerprint, fingerprint_by_types
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks import onnx_network
from policyserve.policy.networks.network import Network
from policyserve.policy.versions import Versions

_TRIAL_ROWS = 32


Assemble = Callable[[ModulePlan, Network, str], PolicyFunction]
"""From a plan, its network and its version."""


def restore(plan: ModulePlan, device: str, runtime: str, assemble: Assemble) -> PolicyFunction:
    """By the first recipe that works, or with the first one's error."""
    source, errors = plan.network, []
    assert isinstance(source, TorchSource)
    if source.cpu_only and runtime != "onnx":
        if device.startswith("cuda"):
            raise InputError(
                f"device: RLlib runs {plan.network_name} on the CPU here. Try runtime='onnx'."
            )
        device = "cpu"
    for recipe in source.recipes():
        try:
            return _restore(plan, source, recipe, device, runtime, assemble)
        except CheckpointError as error:
            errors.append(error)
    raise errors[0]


def _restore(
    plan: ModulePlan,
    source: TorchSource,
    recipe: Recipe,
    device: str,
    runtime: str,
    assemble: Assemble,
) -> PolicyFunction:
    traits = Traits(mixes_rows=isinstance(recipe, MemberRecipe) and bool(recipe.headcount))
    torch_device = "cpu" if runtime == "onnx" else choose_device(device)
    module = TorchNetwork(recipe, traits, source.timestep or 0, torch_device)
    for connector in _user_connectors(plan):
        connector.attach(module, ragged=spaces.is_ragged(plan.observation_space))
    examples = Examples(module, plan.observation_space, plan.input_transforms)

    def finish(examples: Examples) -> PolicyFunction:
        function = _probed(plan, source, examples, assemble)
        _choose_runtime(function, examples, device, runtime)
        return replace(function)  # works out its memory and its extras anew

    try:
        return finish(examples)
    except ActionError as error:
        failure = error
    module.traits = traits
    samples: Nest = examples.find_samples(source.env)
    try:
        if samples is not None:
            return finish(replace(examples, samples=samples))
    except ActionError as error:
        failure = error
    raise CheckpointError(
        f"{recipe.name} cannot act on a made-up member of its observation space, "
        f"{spaces.shorthand(plan.observation_space)}. {failure} If it takes only what its env "
        "gives, name that with --env. Otherwise check that the checkpoint's parts are from one "
        "run.",
        Cure.ENV,
    ) from failure


def _probed(
    plan: ModulePlan, source: TorchSource, examples: Examples, assemble: Assemble
) -> PolicyFunction:
    module, recipe = examples.network, examples.network.recipe
    try:
        rule = probes.study(module, examples, source.timestep)
    except PolicyServeError:
        raise
    except Exception as error:
        raise ActionError(f"It failed with {summarize(error)}.") from error
    transforms = [*plan.input_transforms, *plan.action_transforms]
    identity = [plan.observation_space, plan.action_space, transforms, rule]
    identity.append(recipe.identity(module.critic))
    named = [connector.cls for connector in _user_connectors(plan)]
    is_stock = recipe.known and not named
    files = {} if is_stock else identify_files(recipe.classes + named, module.critic, identity)
    cannot_explore = module.traits.cannot_explore or _why_no_exploring(rule) or plan.cannot_explore
    plan = replace(plan, rule=rule, cannot_explore=cannot_explore, samples=examples.samples)
    known = Versions.of_code(fingerprint(identity), files, fingerprint_by_types(identity))
    function = assemble(plan, module, known.current)
    function.earlier_versions = known.earlier
    if not recipe.known:
        function(function.example_batch(_TRIAL_ROWS))
    if connectors := _user_connectors(plan):
        settle_connectors(function, connectors)
    _note_traits(function, module, connectors, source.several_agents)
    return function


def _user_connectors(plan: ModulePlan) -> list[UserConnector]:
    transforms = (*plan.input_transforms, *plan.action_transforms)
    return [transform for transform in transforms if isinstance(transform, UserConnector)]


def _note_traits(
    function: PolicyFunction,
    module: TorchNetwork,
    connectors: list[UserConnector],
    several_agents: bool,
) -> None:
    recipe, notes = module.recipe, []
    random = [recipe.name] * module.traits.draws_when_greedy
    random += [connector.class_name for connector in connectors if connector.random]
    notes += [f"{name} samples even when it is not exploring, as in RLlib." for name in random]
    joint = [f"the connector {c.class_name} reads the other agents" for c in connectors if c.joint]
    if isinstance(recipe, MemberRecipe) and recipe.headcount:
        joint.append(f"{recipe.cls.__name__} runs its modules together")
    mixes_agents = several_agents and module.traits.mixes_agents and not joint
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
            raise onnx_export.ExportError(function.needs_all_agents)
        greedy_only = onnx_export.why_greedy_only(module, examples)
        if greedy_only and runtime == "auto":
            raise onnx_export.ExportError(greedy_only)
        exported = onnx_export.export_network(module, examples)
    except Exception as error:
        why = _export_failure(error)
        if runtime == "onnx":
            lasting = module.traits.draws_when_greedy or function.needs_all_agents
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
    if module.traits.chooses_actions:
        function.distribution = onnx_export.read_actions(module, examples, function.action_space)
    function.network, notes = _placed(exported, device if runtime == "onnx" else "cpu")
    function.notes = [*notes, *function.notes]


def _placed(exported: onnx_network.OnnxNetwork, device: str) -> tuple[Network, list[str]]:
    device, notes = onnx_network.choose_device(device)
    if device != "cpu":
        exported = onnx_network.OnnxNetwork(exported.graphs, exported.initial_state, device)
    return exported, notes


def _export_failure(error: Exception) -> str:
    if isinstance(error, onnx_export.ExportError):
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
