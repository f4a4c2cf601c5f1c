"""Pickle policies with the installed policyserve, and record what they do.

Usage: python -m migrations.make_pickles OUT NAME=SOURCE... The files in pickles/ were made this way
by the release that names their folder, from checkpoints of parity.zoo and fixtures/, and must never
be remade. The folder that they name in their error messages was then made relative.
"""

import pickle
import sys
from pathlib import Path

import policyserve


def play(policy, observations):
    steps, state = [], None
    for observation in observations:
        steps.append(policy.act(observation, state=state, prev_reward=0.5))
        state = steps[-1].state
    return steps


if __name__ == "__main__":
    for name, source in (argument.split("=") for argument in sys.argv[2:]):
        policy = policyserve.load(source, runtime="torch" if name.endswith("torch") else "auto")
        policy.observation_space.seed(0)
        observations = [policy.observation_space.sample() for _ in range(4)]
        saved = policy, observations, play(policy, observations)
        Path(sys.argv[1], f"{name}.pkl").write_bytes(pickle.dumps(saved))
