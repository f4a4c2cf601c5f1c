"""Translate saved connectors into transforms, for the agents that one module serves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gymnasium.spaces import Dict, Discrete, MultiBinary

from policyserve import nests, spaces
from policyserve.checkpoints.plan import ModulePlan
from policyserve.checkpoints.readers.new_stack.filters import UntrainedFilterError, read_filter
from policyserve.checkpoints.readers.new_stack.pipelines import (
    ADD_OBSERVATIONS,
    MARK_FIRST_STEP,
    Pipelines,
    SavedConnector,
)
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.policy import transforms as t
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.transforms import NormalizeParts
from policyserve.spaces import Space

UserCode = Callable[[SavedConnector, bool, Any], tuple[t.Transform, Space | None]]
"""From (connector, whether it follows the network, agent) to its transform and output space."""


def plans_by_agent(pipelines: Pipelines, user_code: UserCode) -> dict[Any, ModulePlan]:
    """A lone agent's key is None."""
    if not pipelines.multi_agent:
        return {None: _translate(pipelines, None, user_code)}
    assert isinstance(pipelines.observation_space, Dict)
    plans, untrained = {}, None
    for agent in pipelines.observation_space.spaces:
        try:
            plans[agent] = _translate(pipelines, agent, user_code)
        except UntrainedFilterError as error:
            untrained = error
    if untrained and not plans:
        raise untrained
    return plans


def fitting(
    plans: dict[Any, ModulePlan], observations: Space, actions: Space
) -> dict[Any, ModulePlan]:
    """The agents that a module with these spaces could act for."""
    acts = {a: p for a, p in plans.items() if spaces.same_layout(p.action_space, actions)}
    sees = {a: p for a, p in acts.items() if spaces.same_layout(p.fed_space, observations)}
    return sees or acts or plans  # a user's connector need not declare its spaces


def all_alike(plans: dict[Any, ModulePlan]) -> bool:
    return len({fingerprint(plan.around_network()) for plan in plans.values()}) == 1


def merge(plans: dict[Any, ModulePlan]) -> ModulePlan:
    """One plan for all these agents, which asks for `agent_id` only where they differ."""
    first, *others = plans.values()

    def refuse(what: str) -> UnsupportedError:
        return UnsupportedError(
            f"The agents {list(plans)} may share one module but differ in {what}. Give them the "
            "same spaces and connectors, or a module each."
        )

    if not all(spaces.same_layout(first.observation_space, p.observation_space) for p in others):
        raise refuse("their observation spaces")

    def join(sides: list[Sequence[t.Transform]]) -> list[t.Transform]:
        if len({tuple(map(type, side)) for side in sides}) > 1:
            raise refuse("their connectors")
        return [_join(list(plans), steps) for steps in zip(*sides, strict=True)]

    return replace(
        first,
        input_transforms=join([plan.input_transforms for plan in plans.values()]),
        action_transforms=join([plan.action_transforms for plan in plans.values()]),
    )


def raw_filters(plan: ModulePlan) -> dict[str, list[t.Normalize]]:
    """The filters that see a Box as the env gave it, by the Box's dotted path."""
    paths = list(nests.named_leaves(spaces.structure(plan.observation_space), ""))
    found: dict[str, list[t.Normalize]] = {}
    steps = (s for s in plan.input_transforms if not isinstance(s, t.StackFrames | t.FixInput))
    first = next(steps, None)
    for step in first.by_agent.values() if isinstance(first, t.PerAgent) else [first]:
        parts = step.parts if isinstance(step, NormalizeParts) else [step]
        for path, part in zip(paths, parts, strict=False):
            if isinstance(part, t.Normalize):
                found.setdefault(path, []).append(part)
    return found


def _join(agents: list[Any], steps: Sequence[t.Transform]) -> t.Transform:
    maps = [step for step in steps if isinstance(step, t.RowMap)]
    # Flattening reads only a space's layout, and that is known to agree.
    if not maps or isinstance(maps[0], t.Flatten) or len(set(map(fingerprint, maps))) == 1:
        return steps[0]
    return t.PerAgent(dict(zip(map(str, agents), maps, strict=True)))


def _translate(pipelines: Pipelines, agent: Any, user_code: UserCode) -> ModulePlan:
    raw, actions = (
        space if agent is None else space[agent]  # type: ignore[index]
        for space in (pipelines.observation_space, pipelines.action_space)
    )
    if sum(c.name == "MeanStdFilter" for c in pipelines.before_network) > 1:
        raise UnsupportedError(
            "The pipeline has two MeanStdFilters, and RLlib saved only one's statistics. "
            "Train with a single filter."
        )
    before: list[t.Transform] = []
    space = raw
    for connector in pipelines.before_network:
        if not connector.known:
            transform, declared = user_code(connector, False, agent)
            before.append(transform)
            space = space if declared is None else declared
        elif known := _input_transform(connector, agent, space, actions):
            before.append(known)
            space = known.output_space(space)
    after: list[t.Transform] = []
    for connector in pipelines.after_network:
        if not connector.known:
            after.append(user_code(connector, True, agent)[0])
        elif known := _action_transform(connector, actions):
            after.append(known)
    return ModulePlan(
        observation_space=raw,
        action_space=actions,
        input_transforms=before,
        action_transforms=after,
        network_space=space,
    )


def _input_transform(
    connector: SavedConnector, agent: Any, space: Space, actions: Space
) -> t.Transform | None:
    options = connector.kwargs
    if options.get("as_learner_connector"):
        raise _misplaced(connector)
    match connector.name:
        case "MeanStdFilter":
            assert connector.folder is not None
            return read_filter(connector.folder, agent)
        case "FlattenObservations":
            chosen = options.get("agent_ids")
            if options.get("multi_agent") and chosen is not None and agent not in chosen:
                return None
            return t.Flatten(space, tuple(options.get("keys_to_remove") or ()))
        case "FrameStacking":
            return t.StackFrames(options["num_frames"])
        case "PrevActionsPrevRewards" if isinstance(actions, Discrete | MultiBinary):
            return t.AddPrevious(actions, options["n_prev_actions"], options["n_prev_rewards"])
        case name if name == ADD_OBSERVATIONS:
            return t.FixInput()
        case name if name == MARK_FIRST_STEP:
            return t.MarkFirstStep()
    raise _misplaced(connector)


def _action_transform(connector: SavedConnector, actions: Space) -> t.Transform | None:
    if connector.name != "NormalizeAndClipActions":
        raise _misplaced(connector)
    options = connector.kwargs
    if not any(map(t.is_scaled, nests.leaves(spaces.structure(actions)))):
        return None
    if options["normalize_actions"]:
        return t.Unsquash(actions)
    return t.Clip(actions) if options["clip_actions"] else None


def _misplaced(connector: SavedConnector) -> CheckpointError:
    return UnsupportedError(
        f"The connector {connector.name} is used in a place or with options "
        f"({connector.kwargs}) that we cannot reproduce. Use it as RLlib's examples do."
    )
