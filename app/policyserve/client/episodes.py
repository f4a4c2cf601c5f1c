"""One episode with a served policy: its ID, step and state, so that a loop need not keep them."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from policyserve import nests
from policyserve.client.deadlines import FALLBACK
from policyserve.client.sockets import blocking
from policyserve.errors import InputError
from policyserve.spaces import Space
from policyserve.wire.fields import Document
from policyserve.wire.outcomes import read_action, read_info, read_number
from policyserve.wire.step_keys import read_key
from policyserve.wire.steps import Step
from policyserve.wire.tags import read_tags

_MOST_UNSENT = 100


class _Policy(Protocol):
    action_space: Space

    async def _step(self, request: Document, holder: str | None) -> tuple[Step, str | None]: ...
    async def _report(self, rewards: list[Document], holder: str | None) -> bool | None: ...


class _Episode:
    """
    Attributes:
        id: What the decision log calls it.
        step: How many actions it has been given.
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
        """What was done in place of the last action."""
        self._unsent: list[Document] = []
        self._fell_back = False
        self._logged = True

    def _read_action(self, action: Any) -> Any:
        return nests.row_of(read_action(self._policy.action_space, action, "applied_action"), 0)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} at step {self.step}>"


class AsyncEpisode(_Episode):
    async def act(self, observation: Any, *, include: Iterable[str] = ()) -> Step:
        """The next action. If this raises, the step has not been taken, and can be tried again."""
        if self.done:
            raise InputError(f"The episode {self.id!r} is over. Start another with episode().")
        request: Document = self._key | {
            "observation": observation,
            "step": self.step,
            "state": self.state,
        }
        request |= self._tags
        if self._applied is not None:
            request["prev_action"] = self._applied
        if self._last_reward is not None:
            request["prev_reward"] = self._last_reward
        if self._explore is not False:
            request["explore"] = self._explore
        if type(include) is not tuple or include:
            request["include"] = include
        step, self.policy_id = await self._policy._step(request, self.policy_id)
        self.step, self.state, self._last_reward = self.step + 1, step.state, None
        self._fell_back = step.version == FALLBACK
        self._applied = self._read_action(step.action) if self._fell_back else None
        return step

    async def reward(
        self,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        observation: Any = None,
        *,
        info: Mapping[str, Any] | None = None,
        applied_action: Any = None,
    ) -> None:
        """Report what `env.step` gave for the last action. `observation` is needed at the end.

        Args:
            info: This step's measures, such as `{"violations": 1}`.
            applied_action: What was really done, if something overrode the policy. The next
                action follows on from it. A fallback's is reported without this.
        """
        if not self.step:
            raise InputError("reward: expected to follow an action, but act has not been called.")
        # Checked here, since it may be sent later, with others.
        reward = read_number(reward, "reward")
        request: Document = self._key | {"step": self.step - 1, "reward": reward}
        if measures := read_info(info):
            request["info"] = measures
        if applied_action is not None:
            self._applied = self._read_action(applied_action)
        if self._applied is not None:
            request["applied_action"] = self._applied
        done = bool(terminated or truncated)
        if done:
            ending = {"terminated": bool(terminated), "truncated": bool(truncated)}
            request |= ending | {"observation": observation}
        if self._logged:
            rewards, taken = [*self._unsent, request], None
            if done or not self._fell_back:  # a loop should not wait twice for a late server
                taken = await self._policy._report(rewards, self.policy_id)
            self._unsent = rewards[-_MOST_UNSENT:] if taken is None else []
            self._logged = taken is not False
        self._last_reward, self.done = reward, done


class Episode(_Episode):
    act = blocking(AsyncEpisode.act)
    reward = blocking(AsyncEpisode.reward)
