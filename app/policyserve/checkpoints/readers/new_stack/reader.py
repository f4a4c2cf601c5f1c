"""Read a checkpoint of the new API stack. RLlib and torch are imported only to build from it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from policyserve.checkpoints.base import (
    AgentMapping,
    Checkpoint,
    ModuleSummary,
    Outline,
    SourceOptions,
)
from policyserve.checkpoints.pickles.inert import attributes, name_of, reading, short_name
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.readers.new_stack import chains
from policyserve.checkpoints.readers.new_stack.chains import Chain
from policyserve.checkpoints.readers.new_stack.earlier_modules import input_casts
from policyserve.checkpoints.readers.new_stack.files import read_constructor
from policyserve.checkpoints.readers.new_stack.layout import (
    CONSTRUCTOR_FILE,
    ENV_TO_MODULE,
    MODULE_TO_ENV,
    Layout,
)
from policyserve.checkpoints.readers.new_stack.pipelines import (
    Pipelines,
    SavedConnector,
    default_pipelines,
    read_pipelines,
)
from policyserve.checkpoints.readers.new_stack.saved_modules import (
    find_modules,
    holds_code,
    read_container,
    read_module,
    unsaved_modules,
)
from policyserve.checkpoints.readers.new_stack.training import read_timestep, read_training
from policyserve.checkpoints.readers.new_stack.user_code import (
    ASSUME,
    UserConnectors,
    unmatched_learner_connector,
)
from policyserve.checkpoints.required_keys import require_module_keys
from policyserve.checkpoints.rllib.env_samples import EnvSamples
from policyserve.checkpoints.rllib.given_types import Given, as_given
from policyserve.checkpoints.rllib.sampling import has_callbacks
from policyserve.checkpoints.rllib.saved import SavedModule
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Transform, Turn
from policyserve.spaces import Space, same_layout


class CurrentCheckpoint(Checkpoint):
    format = "new API stack"

    def __init__(self, layout: Layout, options: SourceOptions) -> None:
        self._layout, self._options = layout, options
        self._training = read_training(layout, options.training_config)
        self.uses_given_config = layout.root is None
        self._folders = find_modules(layout)
        self.location = layout.given
        self.algorithm = self._training.algorithm or "RLModule"
        self.ray_version = self._training.ray_version
        self.module_ids = tuple(self._folders)
        self.trained_env, self.evaluation = self._training.env, self._training.evaluation
        self.has_callbacks = has_callbacks(self._training.config)
        self.env = self.trained_env.overridden(options.env, options.env_config)
        folder = layout.connector_folder(offline=self._training.offline)
        self._saved_pipelines = read_pipelines(folder, self._training.config) if folder else None
        self.multi_agent = len(self.module_ids) > 1 or bool(
            self._saved_pipelines and self._saved_pipelines.multi_agent
        )
        if self._saved_pipelines and self._saved_pipelines.multi_agent:
            self.agent_ids = tuple(getattr(self._saved_pipelines.observation_space, "spaces", ()))
        self.partial = layout.only is not None
        if self.multi_agent and not self.partial:
            self.unsaved_modules = unsaved_modules(layout, self._training.config)

    def summarize(self, module_id: str) -> ModuleSummary:
        with reading(self.location):
            module = read_module(self._folders[module_id])
            by_agent = chains.chains_by_agent(
                self._pipelines(module), lambda connector, *_: (_NotRun(connector), None)
            )
            by_agent = chains.fitting(by_agent, module.observation_space, module.action_space)
        try:
            chain = chains.merge(by_agent)
        except UnsupportedError:  # only the mapping function, which is code, tells them apart
            chain = next(iter(by_agent.values()))
        steps = [*chain.before_network, *chain.after_network]
        own_code = [f"the module {module.name}"] * (module.known_class is None)
        own_code += [f"the connector {t.connector.name}" for t in steps if isinstance(t, _NotRun)]
        return ModuleSummary(
            network=module.name,
            observation_space=chain.observation_space,
            action_space=chain.action_space,
            transforms=[t.describe() for t in steps],
            rllib_runs=tuple(own_code),
            scripted=not module.weights,
        )

    def outline(self, module_id: str) -> Outline:
        with reading(self.location):
            saved = read_constructor(self._folders[module_id])
            if (pipelines := self._saved_pipelines) and not self.multi_agent:
                return Outline(
                    short_name(saved.cls), pipelines.observation_space, pipelines.action_space
                )
            own = (saved.kwargs.get(key) for key in ("observation_space", "action_space"))
            return Outline(short_name(saved.cls), *(s and rebuild_space(s) for s in own))

    def agent_mapping(self) -> AgentMapping:
        from policyserve.checkpoints.rllib.agent_code import SavedMapping

        return SavedMapping(repickle(self._mappings[1], "The policy_mapping_fn"))

    def replaced_mapping(self) -> str | None:
        first, last = map(fingerprint, self._mappings)
        return None if first == last else last

    @cached_property
    def _mappings(self) -> tuple[Any, Any]:
        """The one that training began with and the one that it ended with, both inert.

        Self-play replaces it in the EnvRunner's config, while the connectors keep the first.
        """
        if self._saved_pipelines is None or (folder := self._saved_pipelines.folder) is None:
            raise CheckpointError(f"{self.location} does not say which agent uses which module.")
        with reading(folder):
            first = [
                kwargs["agent_to_module_mapping_fn"]
                for cls, _, kwargs in read_constructor(folder / ENV_TO_MODULE).kwargs.get(
                    "connectors", ()
                )
                if short_name(cls) == "AgentToModuleMapping"
            ]
            config = self._training.config
            if (folder / CONSTRUCTOR_FILE).is_file():
                config = attributes(read_constructor(folder).kwargs.get("config")) or config
        if not first:
            raise CheckpointError(
                f"Ray {self.ray_version} did not save the policy_mapping_fn with the connectors. "
                f"Give each agent one of {list(self.module_ids)} with --agent AGENT=MODULE."
            )
        last = config.get("policy_mapping_fn")
        return first[0], last if holds_code(last) else first[0]

    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction:
        with reading(self.location):
            saved = read_module(self._folders[module_id])
            pipelines = self._pipelines(saved)
            user_connectors = UserConnectors(pipelines, self._layout.root, module_id)
            chain = self._chain(module_id, saved, pipelines, user_connectors)
        given = self._given(module_id, chain, pipelines)

        from policyserve.checkpoints.rllib.assembly import Parts, assemble_first, has_mask
        from policyserve.checkpoints.rllib.modules.members import recipes_for

        parts = partial(
            Parts,
            observation_space=given.space,
            action_space=chain.action_space,
            input_transforms=chain.before_network + input_casts(saved),
            action_transforms=chain.after_network,
            masked=has_mask(chain.observation_space) and has_mask(saved.observation_space),
            algorithm=self.algorithm,
            timestep=self._timestep,
            env=self.env,
            several_agents=len(self.agent_ids) > 1,
        )
        recipes = recipes_for(saved, read_container(self._layout), module_id, self._headcount)
        function = assemble_first(map(parts, recipes), device, runtime)
        function.notes = [*function.notes, *given.notes, *self._runner_notes()]
        return function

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
                f"The config in {self.location} adds connectors, and they are not in the "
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
                f"{self.location} is a module without its connectors, which may filter its "
                "observations or rescale its actions. Give the whole checkpoint, or the run's "
                f"config with --training-config, or {ASSUME}"
            )
        if root is None:
            if any(config.get(f"_{side}") for side in (ENV_TO_MODULE, MODULE_TO_ENV)):
                raise CheckpointError(
                    f"The config of {self.location} adds connectors, and they are not beside the "
                    "module. Give the whole checkpoint."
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

    def _chain(
        self, module_id: str, module: SavedModule, pipelines: Pipelines, user: UserConnectors
    ) -> Chain:
        if pipelines.folder is None and self._training.offline:
            from_learner = not self._options.assume_default_connectors
            pipelines = user.from_config(self._training.config, from_learner=from_learner)
        everyone = chains.chains_by_agent(pipelines, user.transform)
        by_agent = chains.fitting(everyone, module.observation_space, module.action_space)
        if len(by_agent) > 1 and (pipelines.has_user_code or not chains.all_alike(by_agent)):
            modules = self.fixed_agents() or {}
            mapped = {a: c for a, c in everyone.items() if modules.get(str(a)) == module_id}
            by_agent = mapped or by_agent
        user.serve(list(by_agent))
        return chains.merge(by_agent)

    def _given(self, module_id: str, chain: Chain, pipelines: Pipelines) -> Given:
        declared = chain.observation_space
        if not pipelines.multi_agent:  # Gymnasium's vector env casts each observation to its space
            return Given(declared)
        plays = partial(self.may_play, module_id)
        return as_given(
            declared, lambda: self._env_samples.of(declared, plays), chains.raw_filters(chain)
        )

    @cached_property
    def _env_samples(self) -> EnvSamples:
        return EnvSamples(self.env)

    def _headcount(self) -> Counter[str]:
        """How many agents each module plays."""
        return Counter((self.fixed_agents() or {}).values() or self.playing_modules())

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


@dataclass(frozen=True)
class _NotRun(Transform):
    """Stands for a user's connector in a summary."""

    name = "not_run"
    connector: SavedConnector

    def apply(self, turn: Turn) -> None:
        raise AssertionError("a summary is never run")

    def describe(self) -> str:
        return f"{self.connector.name} (your own connector, run as its own code)"
