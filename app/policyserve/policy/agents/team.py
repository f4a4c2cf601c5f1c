"""The function behind `act_agents`: from one env step's observations to every agent's action."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.errors import InputError, UnsupportedError
from policyserve.policy import queries
from policyserve.policy.agents import agent_states
from policyserve.policy.agents.agent_states import AgentState
from policyserve.policy.agents.mapping import AgentMapping, EpisodeId, module_for
from policyserve.policy.agents.together import ModuleBatch, act_together
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds, mix, seeds_by_agent
from policyserve.policy.versions import known_versions
from policyserve.wire.fields import Document
from policyserve.wire.observations import agent_keys, describe_value, mismatch, read_observation
from policyserve.wire.steps import OMITTED, AgentsStep


@dataclass(frozen=True)
class TeamQuery:
    """A checked call."""

    keys: dict[str, Any]
    """Each agent's ID as the caller wrote it, by its text."""
    acting: list[ModuleBatch]
    done: list[ModuleBatch]
    states: dict[str, AgentState]
    episode: EpisodeId | None


@dataclass(eq=False, kw_only=True)
class Team:
    """Like a PolicyFunction it keeps nothing."""

    functions: dict[str, PolicyFunction]
    agent_ids: tuple[Any, ...]
    """Empty where the source does not list them."""
    fixed: dict[str, str]
    """The modules of the agents that always play the same one."""
    mapping: AgentMapping | None
    """For the other agents. It is asked once an episode, and the state keeps its answer."""
    version: str
    earlier_versions: tuple[str, ...] = ()
    default: str | None = None
    """The module of any other agent, if it is the only one."""
    integer_ids: bool = False
    """Whether the mapping is to get 0 for the key "0", where the source lists no agents."""

    @property
    def stateful(self) -> bool:
        return self.mapping is not None or any(f.memory for f in self.functions.values())

    @property
    def needs_prev_rewards(self) -> bool:
        return any(function.lookback.rewards for function in self.functions.values())

    def read(self, request: Document) -> TeamQuery:
        observations, state = request["observations"], request.get("state", OMITTED)
        explore, seed = request.get("explore", False), request.get("seed")
        keys = agent_keys("observations", observations)
        queries.check_type("seed", seed)
        queries.check_explore(explore)
        states, episode = self._read_state(state, seed)
        self._add_rewards(states, request.get("prev_rewards"), started=isinstance(state, str))
        if not isinstance(done := request.get("done", ()), list | tuple | set | frozenset):
            raise mismatch("done", "a list of agents", done)
        ended = set(map(str, done))
        groups: dict[tuple[bool, str], list[str]] = defaultdict(list)
        for agent, key in keys.items():
            if agent not in states:
                states[agent] = AgentState(self._module_for(key, episode))
            groups[agent in ended, states[agent].module].append(agent)
        query = TeamQuery(keys, [], [], states, None if self.agent_ids else episode)
        for (is_done, module), agents in groups.items():
            function = self.functions[module]
            rows = {agent: observations[keys[agent]] for agent in agents}
            batch = _batch(function, rows, states, acts=not is_done)
            if explore and function.cannot_explore:
                raise UnsupportedError(f"explore: {function.cannot_explore}")
            if explore or (function.random_when_greedy and seed is not None):
                base = fresh_seeds(1) if seed is None else mix(np.array([seed], np.uint64))
                setattr(batch, "seeds" if explore else "greedy_seeds", seeds_by_agent(base, agents))
            (query.done if is_done else query.acting).append((function, batch))
        return query

    def __call__(self, query: TeamQuery) -> AgentsStep:
        return self.step_of(query, self.act(query))

    def act(self, query: TeamQuery) -> list[PolicyOutput]:
        """One for each module that acts."""
        if any(function.joint for function, _ in query.acting):
            return act_together(query.acting, query.done)
        return [function(batch) for function, batch in query.acting]

    def step_of(self, query: TeamQuery, outputs: list[PolicyOutput]) -> AgentsStep:
        actions, states = {}, dict(query.states)
        for (_, batch), output in zip(query.acting, outputs, strict=True):
            for row, agent in enumerate(batch.agents or ()):
                actions[agent] = nests.row_of(output.actions, row)
                memory = None if output.memory is None else output.memory[row : row + 1].tobytes()
                states[agent] = AgentState(states[agent].module, memory)
        return AgentsStep(
            {key: actions[agent] for agent, key in query.keys.items() if agent in actions},
            agent_states.to_token(self.version, states, query.episode) if self.stateful else None,
            self.version,
        )

    def _read_state(
        self, state: Any, seed: int | None
    ) -> tuple[dict[str, AgentState], EpisodeId | None]:
        if not self.stateful:
            return {}, None
        if state is OMITTED:
            raise queries.state_required("state", "null")
        states, episode = dict[str, AgentState](), None
        if state is not None:
            sizes = {
                m: f.memory.dtype.itemsize if f.memory else 0 for m, f in self.functions.items()
            }
            states, episode = agent_states.from_token(state, known_versions(self), sizes)
        if self.mapping is None:
            return states, None
        episode = episode or EpisodeId.of(seed)
        if state is None:
            states = {str(a): AgentState(self._module_for(a, episode)) for a in self.agent_ids}
        return states, episode

    def _module_for(self, agent: Any, episode: EpisodeId | None) -> str:
        known = {str(known): known for known in self.agent_ids}
        if self.integer_ids and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(agent)):
            agent = int(agent)
        mapping = self.mapping if str(agent) in known or not known else None
        module = module_for(known.get(str(agent), agent), episode, self.fixed, mapping)
        module = self.default if module is None else module
        if module is None:
            raise InputError(
                f"observations: expected a dict by agent, keyed by {list(known or self.fixed)}, "
                f"received the key {str(agent)[:80]!r}."
            )
        if module not in self.functions:
            raise InputError(
                f"The checkpoint maps the agent {agent!r} to {module!r}, which cannot be loaded. "
                "Give that agent one of the other modules, with load_agents(agents=...)."
            )
        return module

    def _add_rewards(self, states: dict[str, AgentState], rewards: Any, *, started: bool) -> None:
        if rewards is None:
            if started and self.needs_prev_rewards:
                raise InputError(
                    "prev_rewards: expected the rewards of the last env.step, received nothing. "
                    "This policy reads them at every step after the first."
                )
            return
        known = {*map(str, self.agent_ids), *states}
        for agent, key in agent_keys("prev_rewards", rewards).items():
            field = f"prev_rewards.{agent[:80]}"
            queries.check_type("prev_reward", rewards[key], field)
            if self.agent_ids and self.default is None and agent not in known:
                raise InputError(f"{field}: expected one of the agents {sorted(known)}.")
            if agent in states and states[agent].memory is not None:
                states[agent].reward += float(rewards[key] or 0.0)


def _batch(
    function: PolicyFunction, rows: dict[str, Any], states: dict[str, AgentState], *, acts: bool
) -> Batch:
    agents = list(rows)
    fields = [f"observations.{agent[:80]}" for agent in agents]
    checked = [
        read_observation(function.observation_space, value, field)
        for value, field in zip(rows.values(), fields, strict=True)
    ]
    if function.assumes_order:
        for value, field in zip(rows.values(), fields, strict=True):
            queries.check_order(function.observation_space, value, field)
    batch = Batch(nests.concatenate(checked), len(agents), agents=agents)
    if function.masked and acts:
        queries.check_masks(batch.observations, lambda _, row: fields[row])
    if function.agents and (unknown := [agent for agent in agents if agent not in function.agents]):
        raise InputError(
            f"observations: expected keys from {list(function.agents)}, which this module treats "
            f"apart, received {describe_value(unknown[0])}."
        )
    if function.memory is not None:
        records = (states[agent].memory or function.memory.initial_record for agent in agents)
        batch.memory = np.frombuffer(b"".join(records), function.memory.dtype)
        batch.prev_rewards = np.array([states[agent].reward for agent in agents])
    return batch
