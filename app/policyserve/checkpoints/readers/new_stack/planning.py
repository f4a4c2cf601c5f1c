"""Plan a module of the new API stack, from its connectors or from the config."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.layout import (
    ENV_TO_MODULE,
    MODULE_TO_ENV,
    Layout,
)
from policyserve.checkpoints.pickles.inert import name_of, reading
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.plan import ModulePlan, TorchSource, has_mask
from policyserve.checkpoints.readers.new_stack import connectors
from policyserve.checkpoints.readers.new_stack.earlier_modules import input_casts
from policyserve.checkpoints.readers.new_stack.files import (
    read_timestep,
)
from policyserve.checkpoints.readers.new_stack.pipelines import (
    Pipelines,
    default_pipelines,
)
from policyserve.checkpoints.readers.new_stack.saved_modules import (
    read_container,
    read_module,
)
from policyserve.checkpoints.readers.new_stack.user_code import (
    ASSUME,
    UserConnectors,
    unmatched_learner_connector,
)
from policyserve.checkpoints.rllib.saved import SavedModule
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.env_samples import EnvSamples
from policyserve.checkpoints.training.given_types import Given, as_given
from policyserve.checkpoints.training.required_keys import require_module_keys
from policyserve.checkpoints.training.run import Training
from policyserve.errors import CheckpointError, Cure, UnsupportedError
from policyserve.policy.transforms import Transform, Turn
from policyserve.spaces import Space, same_layout
from policyserve.storage import Location


class Planner:
    def __init__(
        self,
        layout: Layout,
        training: Training,
        pipelines: Pipelines | None,
        folders: dict[str, Location],
        agents: AgentMap,
        options: SourceOptions,
    ) -> None:
        self._layout, self._training, self._saved_pipelines = layout, training, pipelines
        self._folders, self._agents, self._options = folders, agents, options
        self._env = training.env.overridden(options.env, options.env_config)
        self._samples = EnvSamples(self._env)

    def __call__(self, module_id: str, run_code: bool) -> ModulePlan:
        with reading(self._layout.given):
            module = read_module(self._folders[module_id])
            pipelines = self._pipelines(module)
            if run_code:
                plan = self._with_user_code(module_id, module, pipelines)
            else:
                plan = _without_user_code(module, pipelines)
        steps = (*plan.input_transforms, *plan.action_transforms)
        own_code = [f"the module {module.name}"] * (module.known_class is None)
        own_code += [f"the connector {it.class_name}" for it in steps if hasattr(it, "class_name")]
        plan = replace(
            plan, network_name=module.name, rllib_runs=own_code, scripted=not module.weights
        )
        return self._with_network(plan, module_id, module, pipelines) if run_code else plan

    def _with_user_code(
        self, module_id: str, module: SavedModule, pipelines: Pipelines
    ) -> ModulePlan:
        user = UserConnectors(pipelines, self._layout.root, module_id)
        if pipelines.folder is None and self._training.offline:
            from_learner = not self._options.assume_default_connectors
            pipelines = user.from_config(self._training.config, from_learner=from_learner)
        everyone = connectors.plans_by_agent(pipelines, user.transform)
        plans = connectors.fitting(everyone, module.observation_space, module.action_space)
        if len(plans) > 1 and (pipelines.has_user_code or not connectors.all_alike(plans)):
            modules = self._agents.fixed() or {}
            plans = {a: p for a, p in everyone.items() if modules.get(str(a)) == module_id} or plans
        user.serve(list(plans))
        return connectors.merge(plans)

    def _with_network(
        self, plan: ModulePlan, module_id: str, module: SavedModule, pipelines: Pipelines
    ) -> ModulePlan:
        given = Given(declared := plan.observation_space)
        if pipelines.multi_agent:  # Gymnasium's vector env casts a lone agent's observations
            sampler = partial(self._samples.of, declared, self._agents, module_id)
            given = as_given(declared, sampler, connectors.raw_filters(plan))

        def recipes() -> Iterable[Any]:
            from policyserve.checkpoints.rllib.modules.members import recipes_for

            return recipes_for(module, read_container(self._layout), module_id, self._headcount)

        return replace(
            plan,
            observation_space=given.space,
            input_transforms=[*plan.input_transforms, *input_casts(module)],
            network=TorchSource(
                recipes, self._env, self._timestep, len(self._agents.agent_ids) > 1
            ),
            masked=has_mask(declared) and has_mask(module.observation_space),
            notes=[*given.notes, *self._runner_notes()],
        )

    def _headcount(self) -> Counter[str]:
        """How many agents each module plays."""
        return Counter((self._agents.fixed() or {}).values() or self._agents.playing())

    def _pipelines(self, module: SavedModule) -> Pipelines:
        if self._saved_pipelines is not None:
            return self._saved_pipelines
        if self._external and not self._options.assume_default_connectors:
            return Pipelines(None, module.observation_space, module.action_space, False, [], [])
        if not self._options.assume_default_connectors:
            self._require_default_connectors()
            require_module_keys(self._training.config, module.action_space)
        elif self._training.config.get("_env_to_module_connector") is not None:
            raise CheckpointError(
                f"The config in {self._layout.given} adds connectors, and they are not in the "
                "checkpoint, so the default ones cannot be assumed. Copy the whole folder again."
            )
        space = self._offline_space
        if space is None or same_layout(space, module.observation_space):
            space = module.observation_space
        return default_pipelines(space, module.action_space, self._training.config)

    def _require_default_connectors(self) -> None:
        root, config = self._layout.root, self._training.config
        if root is None and not config:
            raise CheckpointError(
                f"{self._layout.given} is a module without its connectors, which may filter "
                "its observations or rescale its actions. Give the whole checkpoint, or the run's "
                f"config with --training-config, or {ASSUME}",
                Cure.TRAINING_CONFIG,
            )
        if root is None:
            if any(config.get(f"_{side}") for side in (ENV_TO_MODULE, MODULE_TO_ENV)):
                raise CheckpointError(
                    f"The config of {self._layout.given} adds connectors, and they are not "
                    "beside the module. Give the whole checkpoint."
                )
            return
        if not self._training.offline:
            instead = "." if config.get("_env_to_module_connector") else f", or {ASSUME}"
            raise CheckpointError(
                f"{root / 'env_runner' / ENV_TO_MODULE} is missing. Copy the whole checkpoint "
                f"folder again{instead}"
            )
        unmatched = config.get("_learner_connector") and not config.get("_env_to_module_connector")
        if unmatched and not isinstance(
            self._offline_space, Dict | Tuple | Discrete | MultiDiscrete
        ):
            raise unmatched_learner_connector()  # it cannot have been flattening

    @property
    def _offline_space(self) -> Space | None:
        """That of an offline run's data, where a connector stands between it and the module."""
        config = self._training.config
        by_learner = (
            config.get("_learner_connector") and not self._options.assume_default_connectors
        )
        if not (self._training.offline and (by_learner or config.get("_env_to_module_connector"))):
            return None
        saved = config.get("observation_space")
        return None if saved is None else rebuild_space(saved)

    @cached_property
    def _timestep(self) -> int | None:
        return read_timestep(self._layout.root) if self._layout.root else None

    @property
    def _external(self) -> bool:
        """Whether its env was a client that ran the module itself, so that it had no connectors."""
        config, root = self._training.config, self._layout.root
        if self._saved_pipelines or root is None or not config.get("env_runner_cls"):
            return False
        return config.get("env") is None and not self._training.offline

    def _runner_notes(self) -> list[str]:
        runner = self._training.config.get("env_runner_cls")
        if self._external and not self._options.assume_default_connectors:
            return [
                "This was trained on an external env, whose client ran the module itself. Give "
                "observations as that client did. Actions are the module's own, not rescaled."
            ]
        if not runner or name_of(runner).startswith("ray.rllib."):
            return []
        return [
            f"Training used its own EnvRunner, {name_of(runner)}, which is not run here. If it "
            "changes observations or actions, `policyserve verify` will show it."
        ]


def _without_user_code(module: SavedModule, pipelines: Pipelines) -> ModulePlan:
    plans = connectors.plans_by_agent(pipelines, lambda saved, *_: (_NotRun(saved.name), None))
    plans = connectors.fitting(plans, module.observation_space, module.action_space)
    try:
        return connectors.merge(plans)
    except UnsupportedError:  # only the mapping function, which is code, tells them apart
        return next(iter(plans.values()))


@dataclass(frozen=True)
class _NotRun(Transform):
    """Stands for a user's connector in a plan that may run no code."""

    name = "not_run"
    class_name: str

    def apply(self, turn: Turn) -> None:
        raise AssertionError("such a plan is never assembled")

    def describe(self) -> str:
        return f"{self.class_name} (your own connector, run as its own code)"
