"""Read a checkpoint of the old API stack: into ONNX, with no Ray, or else through RLlib."""

import pickle
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np

from policyserve.checkpoints.base import (
    DEFAULT_MODULE,
    AgentMapping,
    Checkpoint,
    ModuleSummary,
    Outline,
    SourceOptions,
)
from policyserve.checkpoints.pickles.inert import attributes, parse_inert, reading
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.readers.new_stack.saved_modules import holds_code
from policyserve.checkpoints.readers.new_stack.training import Training
from policyserve.checkpoints.readers.old_stack import left_out, pipeline
from policyserve.checkpoints.readers.old_stack.action_rules import has_sorted_keys, why_not_explore
from policyserve.checkpoints.readers.old_stack.contents import (
    SavedPolicy,
    SavedRun,
    class_name,
    explaining,
)
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import (
    Actor,
    algorithm_of,
    build_actor,
)
from policyserve.checkpoints.readers.old_stack.graphs.gates import has_hard_gates
from policyserve.checkpoints.readers.old_stack.graphs.layers import Layers, WeightsError
from policyserve.checkpoints.readers.old_stack.graphs.models import Catalog
from policyserve.checkpoints.readers.old_stack.live.plan import Plan, plan_for
from policyserve.checkpoints.readers.old_stack.refusals import RETRAIN, check_config
from policyserve.checkpoints.required_keys import has_bounds
from policyserve.checkpoints.rllib.env_samples import EnvSamples, Sample
from policyserve.checkpoints.rllib.sampling import has_callbacks, old_stack_rules
from policyserve.errors import CheckpointError, EnvError, InputError, UnsupportedError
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
    observing: pipeline.Observing
    input_transforms: list[Transform]
    action_transforms: list[Transform]
    catalog: Catalog
    actor: Actor
    weights: list[Array]

    @property
    def version(self) -> str:
        spaces = [self.catalog.observation_space, self.catalog.action_space]
        steps = [self.input_transforms, self.actor.rule, self.action_transforms]
        return fingerprint([spaces, steps, self.catalog.net.recipe, self.weights])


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
            rules = old_stack_rules(first.config, first.release)
            self.trained_env = replace(training.env, deepmind=_atari_wrapping(first), rules=rules)
            self.has_callbacks = has_callbacks(first.config)
            self.evaluation = training.evaluation
        self.unsaved_modules, self.partial = run.unsaved, run.partial
        self.uses_given_config = run.uses_given_config
        self._may_make_env = bool(options.imports)
        self.env = self.trained_env.overridden(options.env, options.env_config)

    def summarize(self, module_id: str) -> ModuleSummary:
        plan = self._plan(module_id)
        if isinstance(plan, Plan):
            steps = plan.observing.transforms + plan.action_transforms
            return ModuleSummary(
                network=f"{plan.name} (torch)",
                observation_space=plan.observing.space,
                action_space=plan.action_space,
                transforms=[transform.describe() for transform in steps],
                rllib_runs=plan.own_code or (plan.name,),
                scripted=not plan.policy.weights,
            )
        return ModuleSummary(
            network=f"{plan.actor.model.kind} ({plan.policy.config['framework']})",
            observation_space=plan.catalog.observation_space,
            action_space=plan.catalog.action_space,
            transforms=[t.describe() for t in plan.input_transforms + plan.action_transforms],
        )

    def outline(self, module_id: str) -> Outline:
        policy = self._run.policies[module_id]()
        custom = attributes(policy.config.get("model")).get("custom_model")
        network = f"the custom model {class_name(custom)}" if custom else None
        return Outline(network, policy.observation_space, policy.action_space)

    def agent_mapping(self) -> AgentMapping:
        if len(self.module_ids) == 1 and not self.unsaved_modules:
            only = self.module_ids[0]
            return lambda _agent, _episode: only
        name_them = f"Give each agent one of {list(self.module_ids)} with --agent AGENT=MODULE."
        if self._run.mapping is None or not find_spec("ray"):
            raise CheckpointError(
                f"The policy_mapping_fn of {self.location} is code for Ray {self.ray_version}, "
                f"and is not run. {name_them}"
            )
        from policyserve.checkpoints.rllib.agent_code import SavedMapping

        try:
            return SavedMapping(
                repickle(self._run.mapping, "The policy_mapping_fn"), old_stack=True
            )
        except CheckpointError as error:
            raise CheckpointError(f"{error} {name_them}") from error

    def playing_modules(self, without: Collection[str] = ()) -> tuple[str, ...]:
        """This stack saves no agents. Whoever names some is taken to name them all."""
        return () if without else self.module_ids

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        from policyserve.policy.networks.onnx_network import Graphs, OnnxNetwork, choose_device

        self._may_make_env = True
        plan = self._plan(module_id)
        if isinstance(plan, Plan):
            from policyserve.checkpoints.readers.old_stack.live.building import build

            with explaining(self._subject(module_id)):
                return build(plan, self.algorithm, self.env, device, runtime)
        if runtime == "torch":
            raise InputError(
                f"runtime: {self.location} is of the old API stack, whose networks are rebuilt "
                "for ONNX Runtime alone. Use auto or onnx."
            )
        device, notes = choose_device(device)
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
        with explaining(self._subject(module_id)):
            return PolicyFunction(
                observation_space=catalog.observation_space,
                action_space=catalog.action_space,
                input_transforms=plan.input_transforms,
                network=OnnxNetwork(graphs, initial_state, device),
                distribution=actor.rule,
                action_transforms=plan.action_transforms,
                version=plan.version,
                algorithm=self.algorithm,
                cannot_explore=why_not_explore(plan.policy, actor.rule)
                or left_out.why_exploration_is_unknown(plan.policy),
                notes=[*notes, *plan.observing.notes, *_notes(plan.policy)],
                assumes_order=plan.observing.assumes_order,
            )

    def _plan(self, module_id: str) -> _Blueprint | Plan:
        """A graph of our own if there can be one, or else RLlib's own Policy."""
        try:
            return self._blueprint(module_id)
        except WeightsError:
            raise
        except UnsupportedError:
            with explaining(self._subject(module_id)):
                policy = self._run.policies[module_id]()
                sampler = partial(self._samples, module_id, policy.observation_space)
                if plan := plan_for(policy, sampler):
                    return plan
            raise

    def _blueprint(self, module_id: str) -> _Blueprint:
        """Where no file names the release, every reading that the weights fit must act alike."""
        policy = self._run.policies[module_id]()
        if policy.lacks_config:
            no_spaces = " It stores no spaces either, so name its env with --env."
            raise CheckpointError(
                f"{self.location} lacks its config, which Ray 1 kept in the trial's folder. Copy "
                "that folder's result.json and params.pkl into this folder or the one above, or "
                "give params.json, params.pkl or a YAML file with --training-config."
                + no_spaces
                * (policy.action_space is None and self._options.env is None)
            )
        plans, misfits = [], []
        for reading_of_it in (policy, *policy.other_readings):
            try:
                plans.append(self._lay_out(module_id, reading_of_it))
            except WeightsError as error:
                misfits.append(error)
        if not plans:
            raise WeightsError(f"{misfits[0]}{left_out.about_shapes(policy)}") from misfits[0]
        if len(plans) > 1 and len({plan.version for plan in plans}) > 1:
            raise CheckpointError(
                f"No file of {self.location} names the Ray release that wrote it, and its actions "
                'depend on that. Add a line such as `ray_version: "1.10"` to a YAML file, and give '
                "that with --training-config. It amends any config that is beside the checkpoint."
            )
        return plans[0]

    def _lay_out(self, module_id: str, policy: SavedPolicy) -> _Blueprint:
        with explaining(self._subject(module_id)):
            check_config(policy.config)
            observations, actions = self._spaces(policy)
            left_out.require_stated(
                policy,
                bounded_actions=has_bounds(actions),
                nested_actions=isinstance(actions, gymnasium.spaces.Dict | gymnasium.spaces.Tuple),
            )
            observing = pipeline.observing(
                policy, observations, partial(self._samples, module_id, observations)
            )
            slopes = policy.torch and any(str(name).endswith("._beta") for name in policy.weights)
            net = Layers(policy.torch, trained_swish=slopes, hard_gates=has_hard_gates(policy))
            catalog = Catalog(net, policy.release, observing.space, actions, observing.preprocessed)
            if not has_sorted_keys(observations) and (
                catalog.needs_branches() or algorithm_of(policy) == "SAC"
            ):
                raise UnsupportedError(f"its observation Dict's keys are not sorted. {RETRAIN}")
            x = net.input(OBSERVATIONS, observing.shape, observing.dtype)
            actor = build_actor(policy, catalog, x)
            return _Blueprint(
                policy,
                observing,
                observing.transforms + pipeline.recurrent_inputs(policy, actions),
                pipeline.action_transforms(policy, actions),
                catalog,
                actor,
                net.fill(policy.weights, actor.unused),
            )

    def _samples(self, module_id: str, space: Space | None) -> list[Sample]:
        if space is None or not self._may_make_env:
            return []
        return self._env_samples.of(space, partial(self.may_play, module_id))

    @cached_property
    def _env_samples(self) -> EnvSamples:
        return EnvSamples(self.env)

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
        env = self._make_env()
        try:
            return _as_gymnasium(env.observation_space), _as_gymnasium(env.action_space)
        finally:
            getattr(env, "close", lambda: None)()

    def _make_env(self) -> Any:
        # A name from the checkpoint could import anything; one that Gymnasium has cannot.
        harmless = self.env.name in gymnasium.registry and self.env.rebuild is None
        if self._options.env is not None or harmless:
            # `inspect` comes here too, so the checkpoint's own objects are left out.
            config = self.env.config.items()
            plain = {k: v for k, v in config if not (self.env.rebuild and holds_code(v))}
            return self.env.overridden(None, plain).make()
        cause = " Name the env that it trained on with --env."
        if self.env.name and not self._may_make_env:
            cause = f" Its env, {self.env.name}, would tell them with --load or --env."
        elif self.env.name:
            try:
                return self.env.make()
            except EnvError as error:
                cause = (
                    f" Its env would tell them, but cannot be made. {error} Or name it with --env."
                )
        raise UnsupportedError(
            f"it stores no spaces, as Ray saved none before 1.6.{cause} Or give "
            "observation_space and action_space in its training config."
        )


def _as_gymnasium(space: object) -> Space:
    """An env of that age may still be written for Gym."""
    if isinstance(space, gymnasium.Space):
        return space
    return rebuild_space(parse_inert(pickle.dumps(space), "the env's space"))


def _atari_wrapping(policy: SavedPolicy) -> dict[str, Any] | None:
    """RLlib's wrappers have been the installed ones since it moved to Gymnasium."""
    config, model = policy.config, attributes(policy.config.get("model"))
    if config.get("preprocessor_pref") != "deepmind" or policy.release < (2, 3):
        return None
    return {
        "dim": model.get("dim"),
        "framestack": model.get("framestack") is True,
        "noframeskip": attributes(config.get("env_config")).get("frameskip") == 1,
    }


def _notes(policy: SavedPolicy) -> list[str]:
    notes, config = [], policy.config
    if config.get("_is_atari") and config.get("preprocessor_pref") == "deepmind":
        notes.append(
            "RLlib put its Atari wrappers around the env in training. Give observations as "
            "ray.rllib.env.wrappers.atari_wrappers.wrap_deepmind does."
        )
    return notes
