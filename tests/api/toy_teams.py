"""A team whose modules have different spaces, and an env for it."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from api.toy_policies import echo, linear
from api.typed_policies import team
from policyserve.policy.distributions import Gaussian
from policyserve.policy.state.memory import Lookback
from policyserve.policy.transforms import Transform

FIXED = {"bow": "rower", "stern": "rower", "cox": "cox"}
ORDERS = Dict(side=Discrete(3), pace=Box(0, 1, (2,)))


class ReadsThePast(Transform):
    name, lookback = "past", Lookback(actions=1, rewards=1)

    def apply(self, turn):
        if turn.history.rewards is not None:
            past = turn.history.rewards + turn.history.actions[:, 0]
            turn.observations = (turn.observations + past / 10).astype(np.float32)

    def describe(self):
        return self.name


def rower(seed=0):
    """It is recurrent and guarded, and reads its last action and reward."""
    function = linear(seed, recurrent=True)
    function.network.weights[:, 1] = 0  # a deviation of 1
    own = {"action_space": Box(-9, 9, (1,)), "distribution": Gaussian()}
    function = replace(function, input_transforms=[ReadsThePast()], **own)
    return function.guarded({"low": -9, "high": 9, "max_change": 0.5})


def crew(seed=0, **options):
    options = {"agent_ids": tuple(FIXED), "fixed": FIXED, "version": f"{seed:016x}"} | options
    return team({"rower": rower(seed), "cox": echo(ORDERS)}, **options)


def observe(rng, agents):
    def orders():
        return {"side": int(rng.integers(3)), "pace": rng.random(2, np.float32)}

    return {a: orders() if a == "cox" else rng.normal(size=4).astype(np.float32) for a in agents}


class Regatta:
    """At each step any of the agents may be due, or none. They earn while they wait, and leave."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.length, self.steps, self.left = int(self.rng.integers(2, 8)), 0, set()

    def reset(self):
        return observe(
            self.rng, self.rng.permutation(list(FIXED))[: self.rng.integers(1, 4)].tolist()
        )

    def step(self):
        self.steps += 1
        present = [agent for agent in FIXED if agent not in self.left]
        rewards = {a: float(self.rng.integers(-3, 9)) for a in present if self.rng.random() < 0.8}
        leaving = {a for a in present if self.rng.random() < 0.1}
        self.left |= leaving
        due = [a for a in present if a in leaving or self.rng.random() < 0.6]
        terminated = dict.fromkeys(leaving, True) | {"__all__": False}
        return observe(self.rng, due), rewards, terminated, {"__all__": self.steps == self.length}
