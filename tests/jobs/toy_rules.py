"""Rules of thumb, and envs with costs and sides to try them on."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from jobs.toy_envs import FOUR_NUMBERS, Walk


def lean(observation):
    return int(observation[2] > 0)


def idle(observation):
    return 0


def press(observation):
    return 1


def broken(observation):
    return 1 / 0


def wild(observation):
    return 7


class Alternate:
    def __init__(self):
        self.last = 0

    def __call__(self, observation):
        self.last = 1 - self.last
        return self.last


class Highest:
    def __init__(self, action_space):
        self.space = action_space

    def act(self, observation):
        return self.space.high if isinstance(self.space, Box) else self.space.n - 1


class Shop(Walk):
    """Pressing earns `prices.press`, and luck that depends on the seed alone is added."""

    def step(self, action):
        observation, _, ended, cut, _ = super().step(action)
        prices = self.config.get("prices", {"press": 1.0, "fee": 0.0})
        reward = action * prices["press"] - prices["fee"] + self.draw()
        info = {"cost": self.t * (1 + action), "pressed": np.bool_(action), "name": "shop"}
        info["deep"] = {"level": np.float32([self.t])}
        if self.seed == 21:
            info["jackpot"] = 5
        if self.seed == self.config.get("nan_at"):
            info["cost"] = np.nan
        return observation, reward, ended, cut, info


class Masked(gym.Env):
    observation_space, action_space = Dict(action_mask=Box(0, 1, (4,))), Discrete(4)

    def reset(self, *, seed=None, options=None):
        return {"action_mask": np.float32([0, 1, 0, 1])}, {}

    def step(self, action):
        return self.reset()[0], float(action), True, False, {}


class Duel(gym.Env):
    """Three rounds in which the higher action wins a point from the other."""

    possible_agents = ("left", "right")
    observation_space, action_space = FOUR_NUMBERS, Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.possible_agents, np.zeros(4, np.float32)), {}

    def step(self, actions):
        self.t += 1
        gain = float(actions["left"] - actions["right"])
        seen = dict.fromkeys(self.possible_agents, np.zeros(4, np.float32))
        infos = {agent: {"effort": action} for agent, action in actions.items()}
        return seen, {"left": gain, "right": -gain}, {"__all__": self.t == 3}, {}, infos


class Unlisted(Duel):
    possible_agents = ()

    def reset(self, *, seed=None, options=None):
        self.game = Duel()
        return self.game.reset()

    def step(self, actions):
        return self.game.step(actions)
