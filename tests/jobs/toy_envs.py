"""Envs with CartPole's spaces, each with one habit that real envs have."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

FOUR_NUMBERS = Box(-np.inf, np.inf, (4,), np.float32)


class Walk(gym.Env):
    """Well behaved, but for handing out the same array at every step."""

    observation_space, action_space = FOUR_NUMBERS, Discrete(2)

    def __init__(self, config=None):
        self.config = config or {}
        self.position = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.t = seed, 0
        self.length = self.config.get("length") or 3 + int(self.draw() * 10)
        self.position[:] = [self.draw() - 0.5 for _ in range(4)]
        return self.position, {}

    def step(self, action):
        self.t += 1
        self.position[self.t % 4] += self.draw() - action
        ended = self.t >= self.length
        timed_out = self.length % 2 == 1
        return self.position, float(self.position[0]), ended > timed_out, ended and timed_out, {}

    def draw(self):
        return self.np_random.random()


class NumpyGlobal(Walk):
    def draw(self):
        return np.random.random()


class PythonGlobal(Walk):
    def draw(self):
        return random.random()


class SeedsTheGlobal(NumpyGlobal):
    """Repeats itself alone, and only goes wrong beside another."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)


class SeldomGlobal(Walk):
    def draw(self):
        return np.random.random() if self.seed == 21 else super().draw()


class SharesState(Walk):
    shared = np.zeros(4, np.float32)

    def __init__(self, config=None):
        super().__init__(config)
        self.position = self.shared


class SharesRareGoal(Walk):
    """Seeds 0 and 1 draw the same goal, and it counts only at the end."""

    goal = 0

    def reset(self, *, seed=None, options=None):
        SharesRareGoal.goal = seed % 5 == 4
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, ended, cut, info = super().step(action)
        return observation, reward + (ended or cut) * self.goal, ended, cut, info


class RandomLayout(Walk):
    def __init__(self, config=None):
        super().__init__(config)
        self.offset = np.random.random()

    def draw(self):
        return super().draw() * self.offset


class Unseedable(Walk):
    def draw(self):
        return random.SystemRandom().random()


class OwnSequence(Walk):
    """Every new one plays the same sequence of episodes, whatever the seeds."""

    def __init__(self, config=None):
        super().__init__(config)
        self.draw = np.random.default_rng(0).random


class OnlyOne(Walk):
    port_taken = False

    def __init__(self, config=None):
        super().__init__(config)
        if OnlyOne.port_taken:
            raise OSError("address already in use")
        OnlyOne.port_taken = True

    def close(self):
        OnlyOne.port_taken = False


_THE_ENV = Walk()


def singleton():
    return _THE_ENV


def wrapped_singleton():
    return gym.Wrapper(_THE_ENV)


def doubled_rewards(config):
    return gym.wrappers.TransformReward(Walk(config), lambda reward: 2 * reward)


def tiring_pole():
    """It changes after more steps than the probe plays."""
    steps = itertools.count()
    env = gym.make("CartPole-v1", max_episode_steps=5)
    return gym.wrappers.TransformReward(env, lambda _: float(next(steps) < 30))


class Faulty(Walk):
    """Goes wrong at step 2 of the episode with seed `at`, while the file `switch` exists."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        switch, fault = Path(self.config["switch"]), self.config["fault"]
        if (self.seed, self.t) != (self.config["at"], 3) or not switch.exists():
            return observation, reward, *rest
        with switch.open("a") as tally:
            tally.write("x")
        if self.config.get("once"):
            switch.unlink()
        if fault == "raise":
            raise ValueError("the reactor melted")
        if fault == "exit":
            raise SystemExit(3)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while fault == "spin":
            pass
        while fault == "wait" and switch.exists():
            time.sleep(0.05)
        if fault == "sleep":
            time.sleep(3600)
        wrong = {"nan": observation * np.nan, "shape": observation[:1]}.get(fault, observation)
        return wrong, {"nan_reward": np.nan, "no_reward": None}.get(fault, reward), *rest


class Garbled(Walk):
    def step(self, action):
        raise OSError("no file " + os.fsdecode(b"caf\xe9"))


class Chatty(Walk):
    def reset(self, *, seed=None, options=None):
        print("resetting")
        os.write(1, b"resetting, from C\n")
        return super().reset(seed=seed)


class Slow(Walk):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


class OldGym:
    observation_space, action_space = FOUR_NUMBERS, Discrete(2)

    def __init__(self):
        self.walk = Walk()

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        return self.walk.reset(seed=self.next_seed)[0]

    def step(self, action):
        observation, reward, ended, cut, _ = self.walk.step(action)
        return observation, reward, ended or cut, {"TimeLimit.truncated": cut}


class OldWrapper(gym.Wrapper):
    def reset(self):
        return self.env.reset()


def behind_an_old_wrapper():
    return gym.Wrapper(OldWrapper(Walk()))


class Mistyped(Walk):
    def reset(self, *, seed=None, options=None):
        return int(seed=seed)


class HalfPorted(Walk):
    def step(self, action):
        return super().step(action)[:4]


class Panel(gym.Env):
    """Nested spaces with an image in them. It spoils the action that it is given."""

    observation_space = Dict(
        camera=Box(0, 255, (3, 2, 3), np.uint8),
        order=Tuple((Discrete(3), Box(0, 1, (2,), np.float32))),
        level=Box(0, 1, (), np.float32),
    )
    action_space = Dict(dials=Box(0, 10, (2,), np.float32), switches=MultiDiscrete([3, 2]))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.rng = np.random.default_rng(seed)
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        reward = float(action["dials"].sum())
        action["dials"][:] = -1
        return self._observe(), reward, self.t == 4, False, {}

    def _observe(self):
        return {
            "camera": self.rng.integers(256, size=(3, 2, 3), dtype=np.uint8),
            "order": (int(self.rng.integers(3)), self.rng.random(2, np.float32)),
            "level": np.float32(self.rng.random()),
        }


class Table(gym.Env):
    """Three agents who take turns at random, join late, leave early and earn out of turn."""

    possible_agents = ("north", "east", 3)

    def __init__(self, config=None):
        self.observation_spaces = dict.fromkeys(self.possible_agents, FOUR_NUMBERS)
        self.action_spaces = dict.fromkeys(self.possible_agents, Discrete(2))
        self.observation_space, self.action_space = self.observation_spaces, self.action_spaces

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.playing = list(self.possible_agents)
        return self._observe(self._some(self.playing) or ["north"]), {}

    def step(self, actions):
        rng = self.np_random
        rewards = {agent: rng.random() for agent in self._some(self.playing)}
        rewards |= {agent: action + rng.random() for agent, action in actions.items()}
        leaving = [agent for agent in self.playing if rng.random() < 0.08]
        cut, won = rng.random() < 0.05, rng.random() < 0.05
        seen = self.playing if cut else self._some(self.playing)
        self.playing = [agent for agent in self.playing if agent not in leaving]
        terminateds = dict.fromkeys(leaving, True) | {"__all__": won or not self.playing}
        return self._observe(seen), rewards, terminateds, {"__all__": cut}, {}

    def _some(self, agents):
        return [agent for agent in agents if self.np_random.random() < 0.5]

    def _observe(self, agents):
        return {agent: self.np_random.normal(size=4).astype(np.float32) for agent in agents}


class Pole(CartPoleEnv):
    """A class that takes a config, with no limit on its steps."""

    def __init__(self, env_config):
        super().__init__()
        self.length = env_config["length"]


class Stroll(Walk):
    """With the spaces of the DQN in tests/bundles/format-1."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,), np.float32), Discrete(4)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0][:3], {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation[:3], *rest
