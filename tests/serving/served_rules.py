"""Rules for CartPole's spaces, sound and not."""

from collections import deque

import numpy as np
from gymnasium.spaces import Box

CALLS = []


def lean(observation):
    return int(observation[2] > 0)


def heat(observation):
    return np.clip(observation, 0, 10)


heat.observation_space, heat.action_space = Box(-20, 20, (1,)), Box(0, 10, (1,))


class Smooth:
    def __init__(self, action_space):
        self.space, self.table = action_space, np.arange(1000)
        self.recent, self.total, self.last, self.turns = deque(maxlen=5), 0, None, {}

    def act(self, observation):
        self.recent.append(observation[2])
        self.total += observation[3]
        change = 0 if self.last is None else (observation - self.last)[2]
        action = int(sum(self.recent) + self.total + change > 0)
        self.last, self.turns[action] = observation, self.turns.get(action, 0) + 1
        return action if self.turns[action] % 7 else int(self.table[1]) - action


def counting(observation):
    CALLS.append(1)
    return 0


def wild(observation):
    return 2


class Hoarding:
    def __init__(self):
        self.seen = []

    def __call__(self, observation):
        self.seen.append(1)
        return 0


class Rolling:
    def __init__(self):
        self.dice = np.random.default_rng(0)

    def __call__(self, observation):
        return int(self.dice.integers(2))


class Opaque:
    def __call__(self, observation):
        self.kept = object()
        return 0


class Slotted:
    __slots__ = ("last",)

    def __call__(self, observation):
        return 0
