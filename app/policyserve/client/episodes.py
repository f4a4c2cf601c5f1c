"""One episode with a served policy: its ID, step and state, so that a loop need not keep them."""

import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from policyserve import nests
from policyserve.client.agents import AgentSpaces, by_name
from policyserve.client.deadlines import FALLBACK
from policyserve.client.sockets import blocking
from policyserve.errors import InputError
from policyserve.spaces import Space
from policyserve.wire.fields import Document
from policyserve.wire.observations import read_observation
from policyserve.wire.outcomes import read_action, read_info, read_number
from policyserve.wire.step_keys import read_key
from policyserve.wire.steps import AgentsStep, Step
from policyserve.wire.tags import read_tags

_MOST_UNSENT = 100
_ALL = "__all__"


class _Policy(Protocol):
    action_space: Space
    _agents: AgentSpaces
    _max_rewards: int

    async def _step(self, request: Document, holder: str | None) -> tuple[Step, str | None]: ...
    async def _agents_step(
        self, request: Document, holder: str | None
    ) -> tuple[AgentsStep, str | None]: ...
    async def _report(self, rewards: list[Document], holder: str | None) -> bool | None: ...


class _Episode:
    """
    Attributes:
        id: What the decision log calls it.
        step: How many steps it has been given actions for.
        done: Whether a reward has said that it is over.
        policy_id: The policy that gave the last action, which for an alias is one behind it.
    """

    def __init__(
        self,
        policy: _Policy,
        episode_id: str | None,
        agent_id: str | int | None,
        explore: bool,
        tags: Mapping[str, str] | None,
    ) -> None:
        self.id = uuid.uuid4().hex if episode_id is None else episode_id
        read_key(self.id, None, agent_id)
        self.step = 0
        self.state: str | None = None
        self.done = False
        self.policy_id: str | None = None
        self._policy, self._explore = policy, explore
        self._key = {"episode_id": self.id} | ({} if agent_id is None else {"agent_id": agent_id})
        checked = read_tags(tags)
        self._tags = {"tags": dict(checked.pairs)} if checked else {}
        self._last_reward: Any = None
        self._applied: Any = None
        """What was done in place of the last action. After `act_agents`, both are by agent."""
        self._agents: _Agents | None = None
        self._unsent: deque[list[Document]] = deque(maxlen=_MOST_UNSENT)
        """The rewards of each step."""
        self._fell_back = False
        self._logged = True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} at step {self.step}>"

    def _request(self, by_agent: bool) -> Document:
        """The fields of the next step, but for its observations."""
        if self.done:
            raise InputError(f"The episode {self.id!r} is over. Start another with episode().")
        began_by_agent = self._agents is not None if self.step else by_agent
        if by_agent != began_by_agent or (by_agent and "agent_id" in self._key):
            raise InputError(
                f"The episode {self.id!r} is played either with act_agents, for all its agents, or "
                "with act, for one. Start another with episode()."
            )
        request: Document = {**self._key, "step": self.step, "state": self.state, **self._tags}
        if self._applied is not None:
            request["prev_actions" if by_agent else "prev_action"] = self._applied
        if self._last_reward is not None:
            request["prev_rewards" if by_agent else "prev_reward"] = self._last_reward
        if self._explore is not False:
            request["explore"] = self._explore
        return request

    def _advance(self, step: Step | AgentsStep) -> None:
        self.step, self.state = self.step + 1, step.state
        self._last_reward = self._applied = None
        self._fell_back = step.version == FALLBACK

    async def _send(self, rewards: list[Document], done: bool) -> None:
        named = [self._key | {"step": self.step - 1} | reward for reward in rewards]
        while self._unsent and sum(map(len, [*self._unsent, named])) > self._policy._max_rewards:
            self._unsent.popleft()
        taken = None
        if done or not self._fell_back:  # a loop should not wait twice for a late server
            waiting = [reward for step in (*self._unsent, named) for reward in step]
            taken = await self._policy._report(waiting, self.policy_id) if waiting else True
        if taken is None:
            self._unsent.append(named)
        else:
            self._unsent.clear()
        self._logged = taken is not False


class AsyncEpisode(_Episode):
    async def act(self, observation: Any, *, include: Iterable[str] = ()) -> Step:
        """The next action. If this raises, the step has not been taken, and can be tried again."""
        request = self._request(by_agent=False)
        request["observation"] = observation
        if type(include) is not tuple or include:
            request["include"] = include
        step, self.policy_id = await self._policy._step(request, self.policy_id)
        self._advance(step)
        if self._fell_back:
            self._applied = _action(self._policy.action_space, step.action, "applied_action")
        return step

    async def act_agents(self, observations: Mapping[Any, Any]) -> AgentsStep:
        """As `act`, for a whole env step. An agent that a reward has ended gets no action."""
        request = self._request(by_agent=True)
        agents = self._agents or _Agents(self._policy._agents)
        request["observations"], seen = observations, by_name("observations", observations)
        if ended := [agent for agent in seen if agent in agents.ended]:
            request["done"] = ended
        step, self.policy_id = await self._policy._agents_step(request, self.policy_id)
        self._advance(step)
        self._agents, agents.acted = agents, {str(it): seen[str(it)] for it in step.actions}
        agents.last_seen |= agents.acted
        if self._fell_back:
            self._applied = agents.read_actions(step.actions)
        return step

    async def reward(
        self,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        observation: Any = None,
        *,
        info: Mapping[Any, Any] | None = None,
        applied_action: Any = None,
    ) -> None:
        """Report what `env.step` gave for the last action. `observation` is needed at the end.

        After `act_agents`, every argument is a dict by agent, as the env gives it.

        Args:
            info: This step's measures, such as `{"violations": 1}`.
            applied_action: What was really done, if something overrode the policy. The next
                action follows on from it. A fallback's is reported without this.
        """
        if not self.step:
            raise InputError("reward: expected to follow an action, but act has not been called.")
        # All is checked here, since it may be sent later, with others.
        if (agents := self._agents) is None:
            reward, done = read_number(reward, "reward"), bool(terminated or truncated)
            if applied_action is not None:
                self._applied = _action(self._policy.action_space, applied_action, "applied_action")
            ending = _ending(terminated, truncated, observation)
            rewards = [_reward(reward, read_info(info), self._applied) | ending]
        else:
            given = by_name("reward", reward).items()
            reward = {agent: read_number(it, f"reward[{agent!r}]") for agent, it in given}
            self._applied = (self._applied or {}) | agents.read_actions(applied_action) or None
            endings, done = agents.read_endings(terminated, truncated, observation)
            rewards = agents.rewards(reward, info, self._applied or {}, endings)
        if self._logged:
            await self._send(rewards, done)
        if agents is not None:
            agents.ended.update(endings)
        self._last_reward, self.done = reward, done


class Episode(_Episode):
    act = blocking(AsyncEpisode.act)
    act_agents = blocking(AsyncEpisode.act_agents)
    reward = blocking(AsyncEpisode.reward)


class _Agents:
    """Which agents of an episode have acted, and which have ended. Their IDs are text."""

    def __init__(self, spaces: AgentSpaces) -> None:
        self.last_seen: dict[str, Any] = {}
        """The observation of each agent's last action."""
        self.acted: dict[str, Any] = {}
        """The same, of those that acted in the last step."""
        self.ended: set[str] = set()
        self._spaces = spaces

    def read_actions(self, applied: Any) -> dict[str, Any]:
        actions = {}
        for agent, action in by_name("applied_action", applied).items():
            if agent not in self.acted:
                raise InputError(
                    f"applied_action: expected agents that got an action, {list(self.acted)}, "
                    f"received {agent[:80]!r}."
                )
            read = partial(_action, action=action, field=f"applied_action[{agent!r}]")
            actions[agent] = self._spaces.read(agent, "action_space", "applied_action", read)
        return actions

    def read_endings(
        self, terminated: Any, truncated: Any, observations: Any
    ) -> tuple[dict[str, Document], bool]:
        """Of the agents that end now, and whether the episode does. PettingZoo has no `__all__`."""
        flags = [
            by_name(name, it) if isinstance(it, Mapping) else {_ALL: True} if it else {}
            for name, it in (("terminated", terminated), ("truncated", truncated))
        ]
        seen, endings = self.last_seen | by_name("observation", observations), {}
        for agent in (it for it in seen if it not in self.ended):
            own = [it.get(agent) or it.get(_ALL) for it in flags]
            if any(own) and observations is None:
                raise InputError(
                    f"observation: expected the env's last observations by agent, since {agent!r} "
                    "has ended, received nothing."
                )
            if any(own):
                read = partial(read_observation, value=seen[agent], field=f"observation[{agent!r}]")
                final = self._spaces.read(agent, "observation_space", "observation", read)
                endings[agent] = _ending(own[0], own[1], nests.row_of(final, 0))
        if any(_ALL in it for it in flags):
            return endings, any(it.get(_ALL) for it in flags)
        return endings, bool(endings) and seen.keys() <= {*self.ended, *endings}

    def rewards(
        self, earned: dict[str, float], info: Any, applied: Document, endings: dict[str, Document]
    ) -> list[Document]:
        """As in RLlib, an agent that the env leaves out has earned 0."""
        infos, rewards = by_name("info", info), []
        # Even a step in which nobody acted needs a reward, or that would seem lost.
        due = self.acted or {it: None for it in self.last_seen if it not in self.ended}
        for agent in due | earned | infos | endings:
            self._spaces.check(agent, "reward" if agent in earned else "info")
            measures = read_info(infos.get(agent), f"info[{agent!r}]")
            reward = _reward(earned.get(agent, 0.0), measures, applied.get(agent))
            if agent not in self.ended:
                rewards.append({"agent_id": agent} | reward | endings.get(agent, {}))
        return rewards


def _action(space: Space, action: Any, field: str) -> Any:
    return nests.row_of(read_action(space, action, field), 0)


def _reward(reward: float, measures: dict[str, float] | None, applied: Any) -> Document:
    fields = {"reward": reward, "info": measures, "applied_action": applied}
    return {name: value for name, value in fields.items() if value is not None}


def _ending(terminated: Any, truncated: Any, observation: Any) -> Document:
    flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
    return flags | {"observation": observation} if any(flags.values()) else {}
