"""One episode with a served policy: its ID, step and state, so that a loop need not keep them."""

import uuid
from collections.abc import Iterable
from typing import Any, Protocol

from policyserve.client.deadlines import FALLBACK
from policyserve.client.sockets import blocking
from policyserve.errors import InputError
from policyserve.wire.fields import Document
from policyserve.wire.step_keys import read_key
from policyserve.wire.steps import Step


class _Policy(Protocol):
    async def _step(self, request: Document, holder: str | None) -> tuple[Step, str | None]: ...
    async def _report(self, reward: Document, holder: str | None) -> bool: ...


class _Episode:
    """
    Attributes:
        id: What the decision log calls it.
        step: How many actions it has been given.
        done: Whether a reward has said that it is over.
        policy_id: The policy that gave the last action, which for an alias is one behind it.
    """

    def __init__(
        self, policy: _Policy, episode_id: str | None, agent_id: str | int | None, explore: bool
    ) -> None:
        self.id = uuid.uuid4().hex if episode_id is None else episode_id
        read_key(self.id, None, agent_id)
        self.step = 0
        self.state: str | None = None
        self.done = False
        self.policy_id: str | None = None
        self._policy, self._explore = policy, explore
        self._key = {"episode_id": self.id} | ({} if agent_id is None else {"agent_id": agent_id})
        self._last_reward: Any = None
        self._fell_back = False
        self._logged = True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} at step {self.step}>"


class AsyncEpisode(_Episode):
    async def act(self, observation: Any, *, include: Iterable[str] = ()) -> Step:
        """The next action. If this raises, the step has not been taken, and can be tried again."""
        if self.done:
            raise InputError(f"The episode {self.id!r} is over. Start another with episode().")
        request = self._key | {"observation": observation, "step": self.step, "state": self.state}
        if self._last_reward is not None:
            request["prev_reward"] = self._last_reward
        if self._explore is not False:
            request["explore"] = self._explore
        if type(include) is not tuple or include:
            request["include"] = include
        step, self.policy_id = await self._policy._step(request, self.policy_id)
        self.step, self.state, self._last_reward = self.step + 1, step.state, None
        self._fell_back = step.version == FALLBACK
        return step

    async def reward(
        self,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        observation: Any = None,
    ) -> None:
        """Report what `env.step` gave for the last action. `observation` is needed at the end."""
        if not self.step:
            raise InputError("reward: expected to follow an action, but act has not been called.")
        request = self._key | {"step": self.step - 1, "reward": reward}
        done = bool(terminated or truncated)
        if done:
            ending = {"terminated": bool(terminated), "truncated": bool(truncated)}
            request |= ending | {"observation": observation}
        # After a fallback the server may have logged an action that the env never got.
        if self._logged and not self._fell_back:
            self._logged = await self._policy._report(request, self.policy_id)
        self._last_reward, self.done = reward, done


class Episode(_Episode):
    act = blocking(AsyncEpisode.act)
    reward = blocking(AsyncEpisode.reward)
