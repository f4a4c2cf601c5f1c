"""Read a checkpoint of the old API stack into ONNX. It takes no Ray, torch or TensorFlow."""

import pickle
from dataclasses import dataclass
from functools import cached_property

import gymnasium
import numpy as np

from policyserve.checkpoints.base import (
    DEFAULT_MODULE,
    AgentMapping,
    Checkpoint,
    ModuleSummary,
    SourceOptions,
)
from policyserve.checkpoints.pickles.inert import parse_inert, reading
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.rllib.new_stack.saved_modules import holds_code
from policyserve.checkpoints.rllib.new_stack.training import Training
from policyserve.checkpoints.rllib.old_stack import pipeline
from policyserve.checkpoints.rllib.old_stack.action_rules import has_sorted_keys, why_not_explore
from policyserve.checkpoints.rllib.old_stack.contents import SavedPolicy, SavedRun, explaining
from policyserve.checkpoints.rllib.old_stack.graphs.algorithms import (
    Actor,
    algorithm_of,
    build_actor,
)
from policyserve.checkpoints.rllib.old_stack.graphs.layers import Layers
from policyserve.checkpoints.rllib.old_stack.graphs.models import Catalog
from policyserve.checkpoints.rllib.old_stack.refusals import RETRAIN, check_config
from policyserve.errors import CheckpointError, InputError, UnsupportedError
from policyserve.nests import Array
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS, Q_VALUES, STATE_OUT, VALUE
from policyserve.policy.transforms import OBSERVATIONS, Transform
from policyserve.spaces import Space
from policyserve.storage import Location


@dataclass(frozen=True)
class _Blueprint:
    policy: SavedPolicy
    input_transforms: list[Transform]
    action_transforms: list[Transform]
    catalog: Catalog
    actor: Actor
    weights: list[Array]


class OldStackCheckpoint(Checkpoint):
    format = "old API stack"

    def __init__(self, location: Location, run: SavedRun, options: SourceOptions) -> None:
        self._run, self._options = run, options
        self.location, self.ray_version = location, run.ray_version
        self.module_ids = tuple(run.policies)
        self.multi_agent = self.module_ids != (DEFAULT_MODULE,)
        with reading(location):
            first = run.first()
            self.algorithm = run.algorithm or algorithm_of(first)
            training = Training(None, None, first.config)
            self.trained_env, self.evaluation = training.env, training.evaluation
        self.unsaved_modules, self.partial = run.unsaved, run.partial
        self.env = self.trained_env.overridden(options.env, options.env_config)

    def summarize(self, module_id: str) -> ModuleSummary:
        plan = self._blueprint(module_id)
        return ModuleSummary(
            network=f"{plan.actor.model.kind} ({plan.policy.config['framework']})",
            observation_space=plan.catalog.observation_space,
            action_space=plan.catalog.action_space,
            transforms=[t.describe() for t in plan.input_transforms + plan.action_transforms],
        )

    def agent_mapping(self) -> AgentMapping:
        if len(self.module_ids) == 1 and not self.unsaved_modules:
            only = self.module_ids[0]
            return lambda _agent, _episode: only
        raise CheckpointError(
            f"The policy_mapping_fn of {self.location} is code for Ray {self.ray_version}, and is "
            f"not run. Give each agent one of {list(self.module_ids)} with --agent AGENT=MODULE."
        )

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, choose_device

        if runtime == "torch":
            raise InputError(
                f"runtime: {self.location} is of the old API stack, whose networks are rebuilt "
                "for ONNX Runtime alone. Use auto or onnx."
            )
        device, notes = choose_device(device)
        plan = self._blueprint(module_id)
        catalog, actor = plan.catalog, plan.actor
        net, model = catalog.net, actor.model
        state = dict(sorted(model.state.items()))
        outputs = {Q_VALUES if actor.gives_q_values else LOGITS: model.output}
        outputs |= {f"{STATE_OUT}.{name}": tensor for name, tensor in state.items()}
        graphs = Graphs(
            net.export(outputs),
            net.export({VALUE: net.reshape(model.value)}) if model.value else None,
        )
        initial_state = {name: np.zeros(t.shape, np.float32) for name, t in state.items()}
        spaces = [catalog.observation_space, catalog.action_space]
        steps = [plan.input_transforms, actor.rule, plan.action_transforms]
        with explaining(self._subject(module_id)):
            return PolicyFunction(
                observation_space=catalog.observation_space,
                action_space=catalog.action_space,
                input_transforms=plan.input_transforms,
                network=OnnxNetwork(graphs, initial_state, device),
                distribution=actor.rule,
                action_transforms=plan.action_transforms,
                version=fingerprint([spaces, steps, net.recipe, plan.weights]),
                algorithm=self.algorithm,
                cannot_explore=why_not_explore(plan.policy, actor.rule),
                notes=notes + _notes(plan.policy),
            )

    def _blueprint(self, module_id: str) -> _Blueprint:
        policy = self._run.policies[module_id]()
        with explaining(self._subject(module_id)):
            check_config(policy.config)
            observations, actions = self._spaces(policy)
            observing = pipeline.observing(policy, observations)
            slopes = policy.torch and any(str(name).endswith("._beta") for name in policy.weights)
            net = Layers(policy.torch, trained_swish=slopes)
            catalog = Catalog(net, policy.release, observations, actions, observing.preprocessed)
            if not has_sorted_keys(observations) and (
                catalog.needs_branches() or algorithm_of(policy) == "SAC"
            ):
                raise UnsupportedError(f"its observation Dict's keys are not sorted. {RETRAIN}")
            x = net.input(OBSERVATIONS, observing.shape, observing.dtype)
            actor = build_actor(policy, catalog, x)
            return _Blueprint(
                policy,
                observing.transforms + pipeline.recurrent_inputs(policy, actions),
                pipeline.action_transforms(policy, actions),
                catalog,
                actor,
                net.fill(policy.weights, actor.unused),
            )

    def _subject(self, module_id: str) -> str:
        return f"{module_id} of {self.location}" if self.multi_agent else str(self.location)

    def _spaces(self, policy: SavedPolicy) -> tuple[Space, Space]:
        saved = policy.observation_space, policy.action_space
        if saved[0] is not None and saved[1] is not None:
            return saved[0], saved[1]
        from_env = self._env_spaces
        return from_env[0] if saved[0] is None else saved[0], (
            from_env[1] if saved[1] is None else saved[1]
        )

    @cached_property
    def _env_spaces(self) -> tuple[Space, Space]:
        # A name from the checkpoint could import anything; one that Gymnasium has cannot.
        harmless = self.env.name in gymnasium.registry and self.env.rebuild is None
        if self._options.env is None and not harmless:
            trained_on = f" ({self.env.name})" if self.env.name else ""
            raise UnsupportedError(
                f"it stores no spaces, as Ray {self.ray_version} saved none. Name the env that it "
                f"trained on{trained_on} with env= or --env: a Gymnasium ID or module:name."
            )
        # `inspect` comes here too, so the checkpoint's own objects are left out.
        config = self.env.config.items()
        plain = {k: v for k, v in config if not (self.env.rebuild and holds_code(v))}
        env = self.env.overridden(None, plain).make()
        try:
            return _as_gymnasium(env.observation_space), _as_gymnasium(env.action_space)
        finally:
            getattr(env, "close", lambda: None)()


def _as_gymnasium(space: object) -> Space:
    """An env of that age may still be written for Gym."""
    if isinstance(space, gymnasium.Space):
        return space
    return rebuild_space(parse_inert(pickle.dumps(space), "the env's space"))


def _notes(policy: SavedPolicy) -> list[str]:
    notes, config = [], policy.config
    if config.get("_is_atari") and config.get("preprocessor_pref") == "deepmind":
        notes.append(
            "RLlib put its Atari wrappers around the env in training. Give observations as "
            "ray.rllib.env.wrappers.atari_wrappers.wrap_deepmind does."
        )
    if config["model"].get("use_lstm") and not policy.torch and policy.release < (2, 0):
        notes.append(
            "This LSTM is read as TensorFlow 2 runs it. If training used TensorFlow 1, whose "
            "gates differ, the actions will differ too; the checkpoint does not tell."
        )
    return notes
