"""Envs whose observations are not what their spaces say, though RLlib trains on them."""

from collections import OrderedDict

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.repeated import Repeated

from parity import old_toys

STEPS = []
"""(agent, step, observation, action), as the env saw them."""
MADE = []
ACTIONS = Box(-1, 1, (1,), np.float32)
PAIR, WHOLE = Box(-9, 9, (2,), np.float32), Box(-9, 9, (2,), np.int32)
WIDE = Box(-np.inf, np.inf, (3,), np.float32)


def pair(rng, dtype=np.float32):
    return rng.uniform(-8, 8, 2).astype(dtype)


def backwards(rng):
    return OrderedDict(b=pair(rng), a=pair(rng))


def clock(rng, _):
    return np.array([1.7e9 + rng.uniform(0, 50), 1000.1, rng.normal()])


KINDS = {
    "plain_dict": (Dict(a=PAIR, b=PAIR), lambda rng, _: dict(backwards(rng))),
    "ordered": (Dict(a=PAIR, b=PAIR), lambda rng, _: backwards(rng)),
    "ordered_inside": (
        Tuple([Discrete(2), Dict(x=Dict(a=PAIR, b=PAIR), y=WIDE)]),
        lambda rng, t: (t % 2, {"y": np.float32([1, t, 0]), "x": backwards(rng)}),
    ),
    "ordered_in_lists": (
        Dict(units=Repeated(Dict(a=PAIR, b=PAIR), 3)),
        lambda rng, t: {"units": [backwards(rng) for _ in range(1 + t % 3)]},
    ),
    "unsorted_space": (Dict([("b", PAIR), ("a", PAIR)]), lambda rng, _: dict(backwards(rng))),
    "unsorted_both": (Dict([("b", PAIR), ("a", PAIR)]), lambda rng, _: backwards(rng)),
    "changing_order": (
        Dict(a=PAIR, b=PAIR),
        lambda rng, t: dict(backwards(rng)) if t else backwards(rng),
    ),
    "start": (
        Dict(a=Discrete(3, start=-1), b=PAIR),
        lambda rng, t: {"a": t % 3 - 1, "b": pair(rng)},
    ),
    "fractions": (WHOLE, lambda rng, t: pair(rng) if t else np.zeros(2, np.int32)),
    "fractions_in_dict": (
        Dict(a=WHOLE, b=WIDE),
        lambda rng, t: {"a": pair(rng), "b": np.float32([1, t, 0])},
    ),
    "only_fractions": (WHOLE, lambda rng, _: pair(rng)),
    "whole_floats": (WHOLE, lambda rng, _: pair(rng).round()),
    "integers": (PAIR, lambda rng, _: pair(rng, np.int64)),
    "integers_at_reset": (PAIR, lambda rng, t: pair(rng, np.float64 if t else np.int64)),
    "doubles": (WIDE, clock),
    "singles": (WIDE, lambda rng, _: np.float32([rng.normal(), 1000.1, rng.normal()])),
    "ordinary_doubles": (PAIR, lambda rng, _: pair(rng, np.float64)),
}


class Alone(gymnasium.Env):
    action_space = ACTIONS

    def __init__(self, config):
        MADE.append(config["kind"])
        self.observation_space, self._observe = KINDS[config["kind"]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.shown = 0, self._observe(self.np_random, 0)
        return self.shown, {}

    def step(self, action):
        STEPS.append((None, self.t, self.shown, action))
        self.t += 1
        self.shown = self._observe(self.np_random, self.t)
        return self.shown, float(action[0]), self.t == 8, False, {}


class Two(MultiAgentEnv):
    """`left` sees the config's kind, and `right` its `other`, if it has one."""

    def __init__(self, config):
        super().__init__()
        kinds = {"left": config["kind"], "right": config.get("other", config["kind"])}
        self._kinds = {agent: KINDS[kind] for agent, kind in kinds.items()}
        self.agents = self.possible_agents = list(kinds)
        self.observation_spaces = {agent: space for agent, (space, _) in self._kinds.items()}
        self.action_spaces = dict.fromkeys(kinds, ACTIONS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, actions):
        STEPS.extend((agent, self.t, self.shown[agent], it) for agent, it in actions.items())
        self.t += 1
        rewards = {agent: float(action[0]) for agent, action in actions.items()}
        return self._show(), rewards, {"__all__": self.t == 8}, {"__all__": False}, {}

    def _show(self):
        self.shown = {a: observe(self.np_random, self.t) for a, (_, observe) in self._kinds.items()}
        return dict(self.shown)


class Unavailable(gymnasium.Env):
    def __init__(self, config):
        raise ConnectionError("the simulator is not here")


class ReadsFirstUnit(old_toys.Model):
    width = 2

    def features(self, input_dict):
        return input_dict["obs"]["units"].values["a"][:, 0] / 8


class SeesTwoSteps(old_toys.Model):
    width = 4

    def __init__(self, observations, *arguments, **options):
        super().__init__(observations, *arguments, **options)
        self.view_requirements["past"] = ViewRequirement("obs", observations, shift="-1:0")

    def features(self, input_dict):
        return torch.flatten(input_dict["past"].float(), 1) / 8
