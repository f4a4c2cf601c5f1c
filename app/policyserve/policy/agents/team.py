"""The function behind `act_agents`: from env steps' observations to every agent's action."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.errors import InputError
from policyserve.policy.agents import agent_states
from policyserve.policy.agents.agent_states import AgentState
from policyserve.policy.agents.env_steps import TeamBatch, TeamOutput
from policyserve.policy.agents.mapping import AgentMapping, EpisodeId, module_for
from policyserve.policy.agents.together import act_together
from policyserve.policy.batch import PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.state.memory import records_of
from policyserve.wire.steps import AgentsStep

_ANY_EPISODE = EpisodeId.of(0)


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

    @cached_property
    def stateful(self) -> bool:
        return self.mapping is not None or any(f.memory for f in self.functions.values())

    @cached_property
    def needs_prev_rewards(self) -> bool:
        return any(function.lookback.rewards for function in self.functions.values())

    @cached_property
    def joint(self) -> bool:
        return any(function.joint for function in self.functions.values())

    @cached_property
    def random_when_greedy(self) -> bool:
        return any(function.random_when_greedy for function in self.functions.values())

    @cached_property
    def listed(self) -> dict[str, Any]:
        """`agent_ids` by their text."""
        return {str(agent): agent for agent in self.agent_ids}

    @cached_property
    def memory_sizes(self) -> dict[str, int]:
        return {m: f.memory.dtype.itemsize if f.memory else 0 for m, f in self.functions.items()}

    def __call__(self, batch: TeamBatch) -> TeamOutput:
        """One forward pass for each module that acts."""
        acting, done = (
            [(self.functions[module], rows) for module, rows in group.items()]
            for group in (batch.acting, batch.done)
        )
        if any(function.joint for function, _ in acting):
            outputs = act_together(acting, done)
        else:
            outputs = [function(rows) for function, rows in acting]
        by_module = dict(zip(batch.acting, outputs, strict=True))
        whole = TeamOutput(self._answers(batch, by_module), None, None, {}, by_module=by_module)
        if guarded := [it.interventions for it in outputs if it.interventions is not None]:
            whole.interventions = np.concatenate(guarded)
        return whole

    def module_for(self, agent: Any, episode: EpisodeId | None, field: str = "observations") -> str:
        name = str(agent)
        if name in self.listed:
            agent = self.listed[name]
        elif self.integer_ids and isinstance(agent, str):
            agent = nests.integer_key(agent)
        mapping = self.mapping if name in self.listed or not self.listed else None
        module = module_for(agent, episode, self.fixed, mapping)
        module = self.default if module is None else module
        if module is None:
            raise InputError(
                f"{field}: expected one of the agents {list(self.listed or self.fixed)}, received "
                f"the key {name[:80]!r}."
            )
        if module not in self.functions:
            raise InputError(
                f"The checkpoint maps the agent {agent!r} to {module!r}, which cannot be loaded. "
                "Give that agent one of the other modules, with load_agents(agents=...)."
            )
        return module

    def module_like(self, agent: Any, field: str) -> str:
        """One that has the agent's spaces, though another may play it in a given episode."""
        return self.fixed.get(agent) or self.module_for(agent, _ANY_EPISODE, field)

    def _answers(self, batch: TeamBatch, outputs: dict[str, PolicyOutput]) -> list[AgentsStep]:
        actions = {m: _actions(it, batch.acting[m].size) for m, it in outputs.items()}
        memories = {m: _memories(it) for m, it in outputs.items()}
        answers: list[AgentsStep] = []
        for step in batch.steps:
            chosen = {key: next(actions[module]) for key, _, module in step.acting}
            token = None
            if self.stateful:
                after = {
                    a: AgentState(module, next(memories[module])) for _, a, module in step.acting
                }
                token = agent_states.to_token(self.version, step.states | after, step.episode)
            answers += [AgentsStep(chosen, token, self.version)] * step.size
        return answers


def _actions(output: PolicyOutput, count: int) -> Iterator[Any]:
    actions = output.actions
    if type(actions) is np.ndarray:
        return iter(actions.tolist() if actions.ndim == 1 else actions)
    return (nests.row_of(actions, row) for row in range(count))


def _memories(output: PolicyOutput) -> Iterator[bytes | None]:
    return repeat(None) if output.memory is None else records_of(output.memory)
