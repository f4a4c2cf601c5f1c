"""A served policy, made to look like the policy function so that the same players can use it."""

import numpy as np

from policyserve import nests
from policyserve.client import policy_at
from policyserve.errors import JobError
from policyserve.nests import Array
from policyserve.policy.batch import Batch, PolicyOutput


class ServedActor:
    masked = False  # the server checks masks
    random_when_greedy = joint = False
    cannot_explore: str | None = None
    includes: tuple[str, ...] = ()

    def __init__(self, url: str) -> None:
        self._policy = policy = policy_at(url)
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self.version, self.algorithm = policy.version, policy.algorithm
        self.agents = tuple(policy.agent_ids)
        self.memory = _Tokens() if policy.stateful else None

    def __call__(self, batch: Batch) -> PolicyOutput:
        steps = self._policy.act_batch(
            [nests.take(batch.observations, row) for row in range(batch.size)],
            states=None if batch.memory is None else batch.memory.tolist(),
            prev_rewards=None if batch.prev_rewards is None else batch.prev_rewards.tolist(),
            agent_ids=None if batch.agents is None else list(batch.agents),
            explore=batch.seeds is not None,
            seeds=None if batch.seeds is None else batch.seeds.tolist(),
        )
        if steps.version != self.version:
            raise JobError(
                f"The served policy changed from version {self.version} to {steps.version} "
                "during the job. Evaluate it again, with another --out."
            )
        actions = steps.actions
        if not isinstance(actions, np.ndarray):
            actions = nests.stack(actions)
        memory = None if self.memory is None else np.array(steps.states, object)
        return PolicyOutput(actions, actions, memory, {})


class _Tokens:
    """State tokens, in the place of memory records."""

    def initial(self, count: int) -> Array:
        return np.full(count, None, object)
