"""Drive a policy through made-up episodes, to compare it with another."""

import numpy as np

from policyserve import nests, spaces


def observations(policy, count, seed=0):
    batch = spaces.examples(policy.observation_space, count, seed)
    return [nests.take(batch, row) for row in range(count)]


def play(policy, steps=6, seed=0, agent_id="stern", **options):
    played, state = [], None
    for t, observation in enumerate(observations(policy, steps, seed)):
        step = policy.act(
            observation, state=state, prev_reward=t / 2, agent_id=agent_id, seed=t, **options
        )
        played.append(step)
        state = step.state
    return played


def assert_same_actions(first, second, tolerance=1e-5):
    ours, theirs = (nests.leaves([step.action for step in steps]) for steps in (first, second))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)
