"""An owner's envs, written for whichever of Gym and Gymnasium their RLlib takes."""

from collections import OrderedDict

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv, gym
from ray.tune.registry import register_env

Box, Discrete = gym.spaces.Box, gym.spaces.Discrete
OLD_GYM = gym.__name__ == "gym"
VECTOR = Box(-50, 50, (4,), np.float32)
SCALED = Box(np.float32([-2, 10]), np.float32([3, 20]))
NESTED = gym.spaces.Dict(
    OrderedDict(where=VECTOR, action_mask=Box(0, 1, (3,), np.float32), kind=Discrete(5))
)
SPACES = {
    "plain": (VECTOR, Discrete(3)),
    "scaled": (VECTOR, SCALED),
    "masked": (NESTED, Discrete(3)),
    "nested": (NESTED, gym.spaces.Dict({"a": Discrete(2), "b": SCALED})),
    "picture": (Box(0, 255, (8, 8, 2), np.uint8), gym.spaces.MultiDiscrete([2, 3])),
}


def observe(space):
    if space is NESTED:
        mask = np.float32(np.random.permutation([1, 0, np.random.randint(2)]))
        return OrderedDict(where=observe(VECTOR), action_mask=mask, kind=np.random.randint(5))
    if space is VECTOR:
        return np.float32(np.random.normal([0, 5, -1, 0], [1, 3, 0.1, 1]))
    return np.random.randint(256, size=space.shape).astype(np.uint8)


def ended(observation, reward, done):
    never = {"__all__": False} if isinstance(done, dict) else False
    return (observation, reward, done, {}) if OLD_GYM else (observation, reward, done, never, {})


class Solo(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = SPACES[config["kind"]]

    def reset(self, *, seed=None, options=None):
        self.left = 20
        first = observe(self.observation_space)
        return first if OLD_GYM else (first, {})

    def step(self, action):
        self.left -= 1
        return ended(observe(self.observation_space), np.random.normal(0, 2), self.left == 0)


class Turns(MultiAgentEnv):
    """Two agents who act in turn, and are paid while they wait."""

    def __init__(self, config):
        self.agents = self.possible_agents = ["cat", "dog"]
        self._agent_ids = set(self.agents)
        self.observation_space, self.action_space = SPACES["plain"]
        self.observation_spaces = dict.fromkeys(self.agents, self.observation_space)
        self.action_spaces = dict.fromkeys(self.agents, self.action_space)
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.left = 20
        first = {"cat": observe(VECTOR)}
        return first if OLD_GYM else (first, {})

    def step(self, actions):
        self.left -= 1
        moving = [self.agents[self.left % 2]] if self.left else self.agents
        paid = moving if OLD_GYM else self.agents
        rewards = {agent: np.random.normal() for agent in paid}
        return ended({a: observe(VECTOR) for a in moving}, rewards, {"__all__": not self.left})


register_env("solo", Solo)
register_env("turns", Turns)
