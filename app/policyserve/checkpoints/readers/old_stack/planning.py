"""Plan an old-stack policy: first its transforms, and then a way to run its network."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Tuple

from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.pickles.inert import holds_code, parse_inert, reading
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.checkpoints.readers.old_stack import left_out
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy, SavedRun
from policyserve.checkpoints.readers.old_stack.graphs.layers import WeightsError
from policyserve.checkpoints.readers.old_stack.networks.as_graph import as_graph
from policyserve.checkpoints.readers.old_stack.networks.as_module import as_module
from policyserve.checkpoints.readers.old_stack.networks.as_policy import as_policy, runs_as_policy
from policyserve.checkpoints.readers.old_stack.pipeline import plan_transforms
from policyserve.checkpoints.readers.old_stack.refusals import check_config
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.env_samples import EnvSamples, Sample
from policyserve.checkpoints.training.required_keys import has_bounds
from policyserve.envs import EnvSpec
from policyserve.errors import CheckpointError, Cure, EnvError, UnsupportedError
from policyserve.spaces import Space
from policyserve.storage import Location


class Planner:
    def __init__(
        self, folder: Location, run: SavedRun, agents: AgentMap, env: EnvSpec, given: SourceOptions
    ) -> None:
        self._folder, self._run, self._agents, self._options = folder, run, agents, given
        self._env = env.overridden(given.env, given.env_config)
        self._samples = EnvSamples(self._env)
        self._env_spaces: tuple[Space, Space] | None = None

    def __call__(self, module_id: str, run_code: bool) -> ModulePlan:
        """Where no file names the release, every reading that the weights fit must act alike."""
        policy = self._run.policies[module_id]()
        if policy.lacks_config:
            raise self._lacks_config(policy)
        subject = f"{module_id} of " * self._agents.multi_agent + str(self._folder)
        plans, misfits = [], []
        for each in (policy, *policy.other_readings):
            try:
                with _naming(subject):
                    plans.append(self._plan(module_id, each, subject, run_code))
            except WeightsError as error:
                misfits.append(error)
        if not plans:
            raise WeightsError(f"{misfits[0]}{left_out.about_shapes(policy)}") from misfits[0]
        graphs = [plan.network for plan in plans if isinstance(plan.network, GraphSource)]
        if len(graphs) > 1 and len({graph.version() for graph in graphs}) > 1:
            raise CheckpointError(
                f"No file of {self._folder} names the Ray release that wrote it, and its actions "
                'depend on that. Add a line such as `ray_version: "1.10"` to a YAML file, and give '
                "that with --training-config. It amends any config that is beside the checkpoint.",
                Cure.TRAINING_CONFIG,
            )
        return plans[0]

    def _plan(self, module_id: str, policy: SavedPolicy, name: str, run_code: bool) -> ModulePlan:
        may_make_env = run_code or bool(self._options.imports)
        check_config(policy.config)
        observations, actions = self._spaces(policy, may_make_env)
        nested = isinstance(actions, Dict | Tuple)
        left_out.require_stated(policy, bounded_actions=has_bounds(actions), nested_actions=nested)

        def sampler() -> list[Sample]:
            if not (may_make_env and policy.by_rollout_worker):
                return []
            return self._samples.of(observations, self._agents, module_id)

        plan = plan_transforms(policy, observations, actions, sampler)
        if policy.module:
            return as_module(plan, policy, self._env, name, self._run.ray_version)
        try:
            return as_graph(plan, policy)
        except UnsupportedError as error:
            if isinstance(error, WeightsError) or not runs_as_policy(policy):
                raise
        return as_policy(plan, policy, self._env, run_code=run_code)

    def _lacks_config(self, policy: SavedPolicy) -> CheckpointError:
        why = (
            f"{self._folder} lacks its config, which Ray 1 kept in the trial's folder. Copy that "
            "folder's result.json and params.pkl into this folder or the one above, or give "
            "params.json, params.pkl or a YAML file with --training-config."
        )
        if policy.action_space is None and self._options.env is None:
            why += " It stores no spaces either, so name its env with --env."
            return CheckpointError(why, Cure.TRAINING_CONFIG, Cure.ENV)
        return CheckpointError(why, Cure.TRAINING_CONFIG)

    def _spaces(self, policy: SavedPolicy, may_make_env: bool) -> tuple[Space, Space]:
        observations, actions = policy.observation_space, policy.action_space
        if observations is not None and actions is not None:
            return observations, actions
        if self._env_spaces is None:
            env = self._make_env(may_make_env)
            try:
                own = _as_gymnasium(env.observation_space), _as_gymnasium(env.action_space)
                self._env_spaces = own
            finally:
                getattr(env, "close", lambda: None)()
        return (
            self._env_spaces[0] if observations is None else observations,
            self._env_spaces[1] if actions is None else actions,
        )

    def _make_env(self, may_make_env: bool) -> Any:
        env = self._env
        # A name from the checkpoint could import anything; one that Gymnasium has cannot.
        if self._options.env is not None or (env.name in gymnasium.registry and not env.rebuild):
            # `inspect` comes here too, so the checkpoint's own objects are left out.
            plain = {k: v for k, v in env.config.items() if not (env.rebuild and holds_code(v))}
            return env.overridden(None, plain).make()
        cause, cures = "Name the env that it trained on with --env.", [Cure.ENV]
        if env.name and not may_make_env:
            cause = f"Its env, {env.name}, would tell them with --load or --env."
        elif env.name:
            try:
                return env.make()
            except EnvError as error:
                cures.append(Cure.IMPORT)  # it may be a name that their code registers
                cause = (
                    f"Its env would tell them, but cannot be made. {error} Or name it with --env."
                )
        raise UnsupportedError(
            f"it stores no spaces, as Ray saved none before 1.6. {cause} Or give "
            "observation_space and action_space in its training config.",
            *cures,
        )


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    """The refusals below here say only "it"."""
    with reading(subject):
        try:
            yield
        except CheckpointError as error:
            raise error.reworded(f"Cannot act with {subject}: {error.reason}") from error


def _as_gymnasium(space: object) -> Space:
    """An env of that age may still be written for Gym."""
    if isinstance(space, gymnasium.Space):
        return space
    return rebuild_space(parse_inert(pickle.dumps(space), "the env's space"))
