"""Read a checkpoint of the new API stack, without importing RLlib or torch."""

from functools import cache, partial
from typing import Any

from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.layout import (
    CONSTRUCTOR_FILE,
    ENV_TO_MODULE,
    MODULE_TO_ENV,
    Layout,
)
from policyserve.checkpoints.pickles.inert import attributes, holds_code, reading, short_name
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.readers.new_stack.files import (
    read_constructor,
    read_training,
)
from policyserve.checkpoints.readers.new_stack.pipelines import (
    Pipelines,
    read_pipelines,
)
from policyserve.checkpoints.readers.new_stack.planning import Planner
from policyserve.checkpoints.readers.new_stack.saved_modules import (
    find_modules,
    unsaved_modules,
)
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.run import Training
from policyserve.checkpoints.training.sampling import has_callbacks
from policyserve.errors import CheckpointError
from policyserve.policy.agents.mapping import AgentMapping
from policyserve.policy.fingerprint import fingerprint
from policyserve.storage import Location


def read_new_stack(layout: Layout, options: SourceOptions) -> Checkpoint:
    training, folders = read_training(layout, options.training_config), find_modules(layout)
    folder = _connector_folder(layout, offline=training.offline)
    pipelines = read_pipelines(folder, training.config) if folder else None
    agents = _agent_map(layout, training, pipelines, tuple(folders))
    return Checkpoint(
        location=layout.given,
        options=options,
        planner=Planner(layout, training, pipelines, folders, agents, options),
        agents=agents,
        trained_format="new API stack",
        algorithm=training.algorithm or "RLModule",
        ray_version=training.ray_version,
        trained_env=training.env,
        evaluation=training.evaluation,
        has_callbacks=has_callbacks(training.config),
        uses_given_config=layout.root is None,
        outline=lambda name: _outline(folders[name], None if agents.multi_agent else pipelines),
    )


def _connector_folder(layout: Layout, *, offline: bool) -> Location | None:
    """The folder that holds, or should hold, both pipelines."""
    root = layout.root or layout.modules.parent  # an EnvRunner saved alone has them beside it
    for folder in (root / "env_runner", root, *[root / "eval_env_runner"] * offline):
        if (folder / ENV_TO_MODULE).is_dir() or (folder / MODULE_TO_ENV).is_dir():
            return folder if layout.root or layout.modules.name == "rl_module" else None
    return None


def _outline(folder: Location, pipelines: Pipelines | None) -> dict[str, Any]:
    with reading(folder):
        saved = read_constructor(folder)
        outline: dict[str, Any] = {"network": short_name(saved.cls)}
        for key in ("observation_space", "action_space"):
            own = saved.kwargs.get(key)
            outline[key] = getattr(pipelines, key) if pipelines else own and rebuild_space(own)
    return outline


def _agent_map(
    layout: Layout, training: Training, pipelines: Pipelines | None, modules: tuple[str, ...]
) -> AgentMap:
    by_agent = pipelines.observation_space if pipelines and pipelines.multi_agent else None
    multi_agent = len(modules) > 1 or by_agent is not None
    is_whole = multi_agent and layout.only is None
    mappings = cache(
        partial(_read_mappings, layout, training, pipelines.folder if pipelines else None)
    )

    def load_mapping() -> AgentMapping:
        from policyserve.checkpoints.rllib.agent_code import SavedMapping

        return SavedMapping(repickle(mappings()[1], "The policy_mapping_fn"))

    def replaced_mapping() -> str | None:
        first, last = map(fingerprint, mappings())
        return None if first == last else last

    return AgentMap(
        modules=modules,
        multi_agent=multi_agent,
        agent_ids=tuple(getattr(by_agent, "spaces", ())),
        unsaved_modules=unsaved_modules(layout, training.config) if is_whole else (),
        partial=layout.only is not None,
        load_mapping=load_mapping,
        replaced_mapping=replaced_mapping,
    )


def _read_mappings(layout: Layout, training: Training, folder: Location | None) -> tuple[Any, Any]:
    """The one that training began with and the one that it ended with, both inert.

    Self-play replaces it in the EnvRunner's config, while the connectors keep the first.
    """
    if folder is None:
        raise CheckpointError(f"{layout.given} does not say which agent uses which module.")
    with reading(folder):
        listed = read_constructor(folder / ENV_TO_MODULE).kwargs.get("connectors", ())
        first = [
            kwargs["agent_to_module_mapping_fn"]
            for cls, _, kwargs in listed
            if short_name(cls) == "AgentToModuleMapping"
        ]
        config = training.config
        if (folder / CONSTRUCTOR_FILE).is_file():
            config = attributes(read_constructor(folder).kwargs.get("config")) or config
    if not first:
        raise CheckpointError(
            f"Ray {training.ray_version} did not save the policy_mapping_fn with the connectors."
        )
    last = config.get("policy_mapping_fn")
    return first[0], last if holds_code(last) else first[0]
