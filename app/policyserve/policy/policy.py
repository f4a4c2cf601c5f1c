"""The policy as users hold it."""

from collections.abc import Iterable, Sequence
from typing import Any

from policyserve.nests import Array
from policyserve.policy.answers import step_at, steps_between
from policyserve.policy.function import PolicyFunction
from policyserve.policy.queries import read_batch_query, read_query
from policyserve.spaces import Space
from policyserve.wire.steps import OMITTED, Omitted, Step, Steps


class Policy:
    """A trained policy, from `policyserve.load`. It holds no episode, and it pickles."""

    _origin: Any = None
    """Its location, options and module, by which a job finds its env and checks its score."""

    def __init__(self, function: PolicyFunction) -> None:
        self._function = function

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": self._function}

    def act(
        self,
        observation: Any,
        *,
        state: str | Omitted | None = OMITTED,
        prev_reward: float | None = None,
        agent_id: str | int | None = None,
        explore: bool = False,
        seed: int | None = None,
        include: Iterable[str] = (),
        episode_id: str | None = None,
        step: int | None = None,
    ) -> Step:
        """The action for one raw observation, ready for `env.step`.

        Args:
            state: None starts an episode; after that, the last step's `state`. A stateful policy
                requires it.
            prev_reward: The last reward. Required after the first step if the policy reads it.
            agent_id: Required if agents that share the policy are treated apart.
            explore: Sample as in training. The default is RLlib's greedy action.
            seed: Fixes this one draw, so vary it from step to step.
            include: Any of `probabilities`, `log_prob`, `q_values` and `value`.
            episode_id, step: Name this step. Without a `seed`, a sampled action is seeded from
                them. A server logs its decision under them.
        """
        batch = read_query(
            self._function,
            observation,
            state=state,
            prev_reward=prev_reward,
            agent_id=agent_id,
            explore=explore,
            seed=seed,
            include=include,
            episode_id=episode_id,
            step=step,
        )
        return step_at(self._function(batch), 0, self._function.version)

    def act_batch(
        self,
        observations: Any,
        *,
        states: Sequence[str | None] | Omitted | None = OMITTED,
        prev_rewards: Sequence[float | None] | Array | None = None,
        agent_ids: Sequence[str | int] | None = None,
        explore: bool = False,
        seeds: Sequence[int | None] | Array | None = None,
        include: Iterable[str] = (),
        episode_ids: Sequence[str | None] | None = None,
        steps: Sequence[int | None] | Array | None = None,
    ) -> Steps:
        """`act` for many episodes in one forward pass, with an item of each list an episode."""
        batch = read_batch_query(
            self._function,
            observations,
            states=states,
            prev_rewards=prev_rewards,
            agent_ids=agent_ids,
            explore=explore,
            seeds=seeds,
            include=include,
            episode_ids=episode_ids,
            steps=steps,
        )
        return steps_between(self._function(batch), 0, batch.size, self._function.version)

    @property
    def observation_space(self) -> Space:
        """The env's own space, before any transform."""
        return self._function.observation_space

    @property
    def action_space(self) -> Space:
        return self._function.action_space

    @property
    def version(self) -> str:
        """A hash of what determines the actions. Path, device and runtime do not change it."""
        return self._function.version

    @property
    def stateful(self) -> bool:
        return self._function.memory is not None

    @property
    def runtime(self) -> str:
        """`onnx` or `torch`."""
        return self._function.network.runtime

    @property
    def device(self) -> str:
        return self._function.network.device

    def __repr__(self) -> str:
        return (
            f"<Policy {self._function.algorithm} {self.version}, {self.runtime} on {self.device}>"
        )
