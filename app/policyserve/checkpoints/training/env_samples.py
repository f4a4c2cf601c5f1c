"""A few of the env's own observations, for what a checkpoint does not record about them."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from policyserve import envs, nests, spaces
from policyserve.checkpoints.agent_map import AgentMap
from policyserve.envs import global_rng
from policyserve.spaces import MASK_KEY, RAGGED, Repeated, Space

_EPISODES, _STEPS = 2, 32


class Sample(NamedTuple):
    agent: Any
    """None in a single-agent env."""
    first: bool
    """Whether it is the agent's first of an episode."""
    value: Any


Sampler = Callable[[], list[Sample]]
"""Called only where the answer could change an action. Empty if the env cannot be made."""


class EnvSamples:
    """Plays the env once, briefly, when it is first asked."""

    def __init__(self, env: envs.EnvSpec) -> None:
        self._env = env

    def of(self, space: Space, agents: AgentMap, module_id: str) -> list[Sample]:
        """Those of this space: of the agents that the module plays, if any of them appeared."""
        fitting = [sample for sample in self._samples if _fits(space, sample.value)]
        own = {a for a in {s.agent for s in fitting} if a is None or agents.may_play(module_id, a)}
        return [sample for sample in fitting if sample.agent in own] or fitting

    @cached_property
    def _samples(self) -> list[Sample]:
        samples: list[Sample] = []
        with suppress(Exception, SystemExit), _aside(), closing(self._env.make()) as env:
            for seed in range(_EPISODES):
                with suppress(Exception):  # an env may refuse a random action
                    for sample in _play(env, seed):
                        samples.append(sample)
        return samples


@contextmanager
def _aside() -> Iterator[None]:
    """With the same draws at every load, and the caller's own generators and output untouched."""
    with (
        global_rng.preserved(),
        redirect_stdout(sys.stderr),
        warnings.catch_warnings(action="ignore"),
    ):
        global_rng.seed(0)
        yield


def _play(env: Any, seed: int) -> Iterator[Sample]:
    several, rng, met = envs.is_multi_agent(env), np.random.default_rng(seed), set[Any]()
    observed, _ = env.reset(seed=seed)
    ended: set[Any] = set()
    for _ in range(_STEPS):
        by_agent = observed if several else {None: observed}
        acting = {agent: value for agent, value in by_agent.items() if agent not in ended}
        yield from (Sample(a, a not in met, copy.deepcopy(value)) for a, value in acting.items())
        met.update(acting)
        actions = {a: _any_action(envs.spaces_of(env, a)[1], acting[a], rng) for a in acting}
        observed, _, *endings, _ = env.step(actions if several else actions[None])
        if any(flags.get("__all__") if several else flags for flags in endings):
            return
        if several:
            ended.update(agent for flags in endings for agent in flags if flags[agent])


def _any_action(space: Space, observation: Any, rng: np.random.Generator) -> Any:
    if isinstance(space, Discrete) and isinstance(observation, Mapping) and MASK_KEY in observation:
        return int(space.start + rng.choice(np.flatnonzero(observation[MASK_KEY])))
    return nests.row_of(spaces.examples(space, 1, int(rng.integers(2**32))), 0)


def _fits(space: Space, value: Any) -> bool:
    if isinstance(space, Dict):
        has_keys = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
        return has_keys and all(_fits(space[key], value[key]) for key in value)
    if isinstance(space, Tuple):
        is_whole = isinstance(value, Sized) and len(value) == len(space)
        return is_whole and all(map(_fits, space, value))
    if isinstance(space, Repeated):
        return np.iterable(value) and all(_fits(space.feature_space, item) for item in value)
    try:
        array = np.asarray(value)
    except ValueError:
        return isinstance(space, RAGGED)
    return isinstance(space, RAGGED) or (array.dtype.kind in "fiub" and array.shape == space.shape)
