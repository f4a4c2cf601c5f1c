"""Play each of training's sub-envs in turn, for an env that reads which one it is."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from policyserve import envs
from policyserve.envs import EnvMaker, SubEnvIndex, global_rng
from policyserve.envs.simulators.simulator import Simulator
from policyserve.rollouts.envs.horizon import with_horizon


def make_as_sampled(maker: EnvMaker, *, rendering: bool = False) -> Any:
    """The env under the rules of the sampler that trained on it."""
    rules = maker.spec.rules

    def make(index: SubEnvIndex) -> Any:
        return with_horizon(maker(index, rendering=rendering), rules)

    index = SubEnvIndex(rules)
    env = make(index)
    if rules.sub_envs == 1 or isinstance(envs.innermost(env), Simulator):
        return env
    if not index.was_read:  # most envs have dropped their config by now, and never can read it
        reference = weakref.ref(index)
        del index
        if (index := reference()) is None:  # type: ignore[assignment]
            return env
    return SubEnvs(env, index, make)


def differ(env: Any) -> bool:
    """Whether the env has asked which sub-env it is."""
    if isinstance(core := envs.innermost(env), Simulator):
        return core.reads_sub_env
    return isinstance(env, SubEnvs) and env.index.was_read


class SubEnvs(envs.Delegate):
    """The episode with seed `s` is played by sub-env `s` modulo their number."""

    def __init__(self, first: Any, index: SubEnvIndex, make: Callable[[SubEnvIndex], Any]) -> None:
        super().__init__(first)
        self.index, self._first, self._make = index, first, make
        self._others: dict[int, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        number = (seed or 0) % self.index.rules.sub_envs
        if not self.index.was_read:  # until it looks, one env can be any of them
            self.index.number = number
        if number != self.index.number and number not in self._others:
            with global_rng.preserved():
                global_rng.seed(0)
                self._others[number] = self._make(SubEnvIndex(self.index.rules, number))
        self.env = self._others.get(number, self._first)
        return self.env.reset(seed=seed)

    def close(self) -> None:
        with ExitStack() as stack:
            for env in (self._first, *self._others.values()):
                stack.callback(env.close)
