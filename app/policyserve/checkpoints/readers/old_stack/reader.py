"""Read a checkpoint of the old API stack, or of the first RLModules, which kept its layouts."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from policyserve.checkpoints.agent_map import DEFAULT_MODULE, AgentMap
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.layout import Kind, Layout
from policyserve.checkpoints.pickles.inert import attributes
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy, SavedRun, class_name
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import algorithm_of
from policyserve.checkpoints.readers.old_stack.layouts.learner_folder import read_learner_folder
from policyserve.checkpoints.readers.old_stack.layouts.policy_folders import read_policy_folders
from policyserve.checkpoints.readers.old_stack.layouts.single_file import read_single_file
from policyserve.checkpoints.readers.old_stack.planning import Planner
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.run import Training
from policyserve.checkpoints.training.sampling import has_callbacks, old_stack_rules
from policyserve.errors import CheckpointError
from policyserve.policy.agents.mapping import AgentMapping

_LAYOUTS = {
    Kind.SINGLE_FILE: read_single_file,
    Kind.POLICIES: read_policy_folders,
    Kind.LEARNER: read_learner_folder,
}


def read_old_stack(layout: Layout, options: SourceOptions) -> Checkpoint:
    run = _LAYOUTS[layout.kind](layout, options)
    first, modules = run.first(), tuple(run.policies)
    training = Training(first.config)
    rules = old_stack_rules(first.config, first.release)
    env = replace(training.env, deepmind=_atari_wrapping(first), rules=rules)
    agents = AgentMap(
        modules=modules,
        multi_agent=modules != (DEFAULT_MODULE,),
        saves_agents=False,
        unsaved_modules=run.unsaved,
        partial=run.partial,
        load_mapping=partial(_mapping, layout, run),
    )
    return Checkpoint(
        location=layout.given,
        options=options,
        planner=Planner(layout.given, run, agents, env, options),
        agents=agents,
        trained_format="old API stack" if first.module is None else "early new API stack",
        algorithm=run.algorithm or algorithm_of(first),
        ray_version=run.ray_version,
        trained_env=env,
        evaluation=training.evaluation,
        has_callbacks=has_callbacks(first.config),
        uses_given_config=run.uses_given_config,
        outline=lambda module_id: _outline(run.policies[module_id]()),
    )


def _outline(policy: SavedPolicy) -> dict[str, Any]:
    custom = attributes(policy.config.get("model")).get("custom_model")
    return {
        "network": f"the custom model {class_name(custom)}" if custom else None,
        "observation_space": policy.observation_space,
        "action_space": policy.action_space,
    }


def _mapping(layout: Layout, run: SavedRun) -> AgentMapping:
    if len(run.policies) == 1 and not run.unsaved:
        (only,) = run.policies
        return lambda _agent, _episode: only
    if run.mapping is None or not find_spec("ray"):
        raise CheckpointError(
            f"The policy_mapping_fn of {layout.given} is code for Ray {run.ray_version}, and is "
            "not run."
        )
    from policyserve.checkpoints.rllib.agent_code import SavedMapping

    return SavedMapping(repickle(run.mapping, "The policy_mapping_fn"), old_stack=True)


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
