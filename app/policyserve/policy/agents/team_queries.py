"""Check the arguments of `act_agents`, and make a TeamBatch of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.errors import InputError, UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy import queries
from policyserve.policy.agents import agent_states
from policyserve.policy.agents.agent_states import AgentState
from policyserve.policy.agents.env_steps import EnvStep, TeamBatch
from policyserve.policy.agents.mapping import EpisodeId
from policyserve.policy.agents.team import Team
from policyserve.policy.batch import Batch
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds, mix, seeds_by_agent
from policyserve.policy.versions import known_versions
from policyserve.spaces import Space
from policyserve.wire.fields import Document
from policyserve.wire.observations import (
    agent_keys,
    describe_value,
    mismatch,
    read_observation,
    read_observations,
    stack_alike,
)
from policyserve.wire.outcomes import read_action
from policyserve.wire.splits import read_split
from policyserve.wire.step_keys import check_id, read_key, seed_of
from policyserve.wire.steps import OMITTED
from policyserve.wire.tags import read_tags

_Row = tuple[EnvStep, str, Any]
"""An agent's step, ID and observation."""
_Rows = dict[str, list[_Row]]
"""By module."""


def draws_of(team: Team, request: Document) -> tuple[bool, bool]:
    """Whether it explores, and whether its greedy draws are seeded. A batch has one of each."""
    explore = request.get("explore", False)
    if explore is not False:
        queries.check_explore(explore)
    if explore or not team.random_when_greedy:
        return bool(explore), False
    return False, any(request.get(it) is not None for it in ("seed", "episode_id", "step"))


def read_steps(team: Team, requests: Sequence[Document]) -> TeamBatch:
    """They have the same `draws_of`. A joint team takes only one."""
    assert len(requests) == 1 or not team.joint
    acting: _Rows = {}
    done: _Rows = {}
    steps = [_read_step(team, request, acting, done) for request in requests]
    explore, seeded = draws = draws_of(team, requests[0])
    batch = TeamBatch(None, sum([step.size for step in steps]), steps=steps)
    batch.joins = None if team.joint else draws
    for batches, group in ((batch.acting, acting), (batch.done, done)):
        for module, rows in group.items():
            function = team.functions[module]
            batches[module] = own = _read_rows(function, rows, acts=group is acting)
            if explore and function.cannot_explore:
                raise UnsupportedError(f"explore: {function.cannot_explore}")
            if explore:
                own.seeds = _seeds(own, [step.seed for step, _, _ in rows])
            elif seeded and function.random_when_greedy:
                own.greedy_seeds = _seeds(own, [step.seed for step, _, _ in rows])
    return batch


def _read_step(team: Team, request: Document, acting: _Rows, done: _Rows) -> EnvStep:
    observations, state = request["observations"], request.get("state", OMITTED)
    keys = agent_keys("observations", observations)
    step = EnvStep(len(keys) or 1, [], {}, None, request.get("seed"))
    if step.seed is not None:
        queries.check_type("seed", step.seed)
    _read_log_fields(step, request, keys)
    episode = _read_state(team, step, state) if team.stateful else None
    _add_rewards(team, step.states, request.get("prev_rewards"), started=isinstance(state, str))
    if (told := request.get("prev_actions")) is not None:
        _add_prev_actions(team, step, told, episode)
    if not isinstance(ended := request.get("done", ()), list | tuple | set | frozenset):
        raise mismatch("done", "a list of agents", ended)
    ended, states, stateful = set(map(str, ended)), step.states, team.stateful
    for agent, key in keys.items():
        if agent in states:
            module = states[agent].module
        else:
            module = team.fixed.get(agent, team.default) or team.module_for(key, episode)
            if stateful:
                states[agent] = AgentState(module)
        if agent in ended:
            done.setdefault(module, []).append((step, agent, observations[key]))
        else:
            acting.setdefault(module, []).append((step, agent, observations[key]))
            step.acting.append((key, agent, module))
    return step


def _read_log_fields(step: EnvStep, request: Document, agents: dict[str, Any]) -> None:
    episode_id, number = request.get("episode_id"), request.get("step")
    if episode_id is not None or number is not None:
        step.key = read_key(episode_id, number, None)
        for agent in agents:
            check_id(agent, "observations: an agent's ID")
    if (tags := request.get("tags")) is not None:
        step.tags = read_tags(tags)
    if (text := request.get("split")) is not None:
        split = read_split(text)
        if request.get("state") is None and not number:  # an alias chooses only at the start
            step.split = split


def _read_state(team: Team, step: EnvStep, state: Any) -> EpisodeId | None:
    """Fills in the step's states, and gives the episode to ask the mapping about."""
    if state is OMITTED:
        raise queries.state_required("state", "null")
    episode = None
    if state is not None:
        versions = known_versions(team)
        step.states, episode = agent_states.from_token(state, versions, team.memory_sizes)
    if team.mapping is None:
        return None
    if episode is None:
        named = seed_of((step.key[0], 0, None)) if step.key else None  # a retry keeps its sides
        episode = EpisodeId.of(named if step.seed is None else step.seed)
    if state is None:
        step.states = {str(a): AgentState(team.module_for(a, episode)) for a in team.agent_ids}
    step.episode = None if team.agent_ids else episode
    return episode


def _add_rewards(team: Team, states: dict[str, AgentState], rewards: Any, *, started: bool) -> None:
    if rewards is None:
        if started and team.needs_prev_rewards:
            raise InputError(
                "prev_rewards: expected the rewards of the last env.step, received nothing. "
                "This policy reads them at every step after the first."
            )
        return
    for agent, key in agent_keys("prev_rewards", rewards).items():
        field = f"prev_rewards.{agent[:80]}"
        queries.check_type("prev_reward", rewards[key], field)
        if agent in states:
            if states[agent].memory is not None:
                states[agent].reward += float(rewards[key] or 0.0)
        elif team.listed and team.default is None and agent not in team.listed:
            raise InputError(f"{field}: expected one of the agents {sorted(team.listed)}.")


def _add_prev_actions(team: Team, step: EnvStep, told: Any, episode: EpisodeId | None) -> None:
    """The state keeps each until its agent's next turn."""
    step.prev_actions = {}
    for agent, key in agent_keys("prev_actions", told).items():
        if told[key] is None:
            continue
        state = step.states.get(agent) or AgentState(team.module_for(key, episode, "prev_actions"))
        function = team.functions[state.module]
        action = read_action(function.action_space, told[key], f"prev_actions.{agent[:80]}")
        step.prev_actions[agent] = action
        if function.memory is not None:
            state.keep_prev_action(action)
            step.states[agent] = state


def _read_rows(function: PolicyFunction, rows: list[_Row], *, acts: bool) -> Batch:
    steps, agents, values = zip(*rows, strict=True)

    def field(row: int) -> str:
        return f"observations.{agents[row][:80]}"

    space = function.observation_space
    if (observations := _read_together(space, list(values))) is None:
        each = [read_observation(space, value, field(row)) for row, value in enumerate(values)]
        observations = nests.concatenate(each)
    if function.assumes_order:
        for row, value in enumerate(values):
            queries.check_order(space, value, field(row))
    if function.masked and acts:
        queries.check_masks(observations, lambda _, row: field(row))
    if function.guards and acts:
        function.guards.check(observations, field)
    if function.agents and (unknown := [agent for agent in agents if agent not in function.agents]):
        raise InputError(
            f"observations: expected keys from {list(function.agents)}, which this module treats "
            f"apart, received {describe_value(unknown[0])}."
        )
    batch = Batch(observations, len(agents), agents=agents)
    pairs = list(zip(steps, agents, strict=True))
    if function.memory is not None:
        states = [step.states[agent] for step, agent in pairs]
        records = [state.memory or function.memory.initial_record for state in states]
        batch.memory = np.frombuffer(b"".join(records), function.memory.dtype)
        batch.prev_rewards = np.array([state.reward for state in states])
        if any(state.prev_action for state in states):
            batch.prev_actions = [it.read_prev_action(function.action_space) for it in states]
    elif any(step.prev_actions for step in steps):
        batch.prev_actions = [(step.prev_actions or {}).get(agent) for step, agent in pairs]
    if any(step.key for step in steps):
        batch.keys = [step.key and (step.key[0], step.key[1], agent) for step, agent in pairs]
    if any(tags := [step.tags for step in steps]):
        batch.tags = tags
    if any(splits := [step.split for step in steps]):
        batch.splits = splits
    return batch


def _read_together(space: Space, values: list[Any]) -> Nest:
    """None if they must be read singly, which names the wrong one."""
    if len(values) > 1 and (stacked := stack_alike(space, values)) is not None:
        with suppress(InputError):
            return read_observations(space, stacked)[0]
    return None


def _seeds(batch: Batch, given: list[int | None]) -> Array:
    """A named step draws as `act` does for that agent."""
    assert batch.agents is not None
    seeds = fresh_seeds(batch.size).copy()
    for row, key in enumerate(batch.keys or ()):
        if given[row] is None and (seed := seed_of(key)) is not None:
            seeds[row] = seed
    if rows := [row for row, seed in enumerate(given) if seed is not None]:
        bases = mix(np.array([given[row] for row in rows], np.uint64))
        seeds[rows] = seeds_by_agent(bases, [batch.agents[row] for row in rows])
    return seeds
