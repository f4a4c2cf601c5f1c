"""Every call into the user's envs, so that a fault always has a seed and a step."""

import select
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from policyserve import envs, nests
from policyserve.envs.simulators.connections import SimulatorError, waited_for
from policyserve.envs.simulators.simulator import Simulator
from policyserve.errors import EnvError, InputError, JobError, summarize
from policyserve.nests import Array, Nest
from policyserve.policy.queries import check_order
from policyserve.spaces import Space
from policyserve.wire.observations import (
    FLOAT32_MAX,
    describe_value,
    read_observation,
    read_observations,
)

_OLD_GYM = (
    "Old Gym envs need a wrapper: give --env a factory function that returns "
    "shimmy.GymV21CompatibilityV0(env=...), or port the env to Gymnasium."
)


class EnvFault(JobError):
    """An env raised, hung or returned something unusable. Another try may go better."""

    seed: int | None = None

    @classmethod
    def at(cls, seed: int, step: int | None, what: str) -> "EnvFault":
        where = "reset (step 0)" if step is None else f"step {step}"
        ending = "" if what.endswith((".", "\n")) else "."
        fault = cls(f"In the episode with seed {seed}, at {where}, {what}{ending}")
        fault.seed = seed
        return fault

    @classmethod
    def raised(cls, seed: int, step: int | None, error: BaseException) -> "EnvFault":
        if isinstance(error, SimulatorError):
            return cls.at(seed, step, f"the simulator {error}")
        return cls.at(seed, step, f"the env {blame(error)}")


def blame(error: BaseException) -> str:
    """Names the last line of the user's own code, where it has one."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"raised {summarize(error).rstrip('.')}{place}"


class Stopped(Exception):
    """The pool was told to stop."""


class Position(NamedTuple):
    """An env call in progress. It has no seed while an env is made, and no step in a reset."""

    call: int
    seed: int | None = None
    step: int | None = None


class EnvPool:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.envs: list[Any] = []
        self.stopping = False
        self.simulated = False
        """Whether its envs are in other processes, and so can all work at once."""
        self.asked: dict[int, tuple[int, Simulator]] = {}
        """By descriptor and oldest first, the row of each simulator that owes an answer."""
        self._make = make
        self._cores: dict[int, Any] = {}
        self._calls = 0
        self._doing: Callable[[], Position] | None = None

    def position(self) -> Position | None:
        """For another thread to watch. None between env calls."""
        doing = self._doing
        return doing() if doing else None

    def grow(self, count: int) -> None:
        while len(self.envs) < count:
            call = self._begin()
            self._doing = partial(Position, call)
            try:
                env = self._make()
            except SimulatorError as error:
                raise EnvFault.raised(error.seed or 0, None, error) from error
            finally:
                self._doing = None
            if id(core := envs.innermost(env)) in self._cores:
                raise SharedEnvError(
                    "The env factory returned the same env object twice, so episodes would "
                    "overwrite each other's state. Make it build a new env at every call."
                )
            if type(env) is TimeLimit and type(env.env) is OrderEnforcing:
                env.env = env.env.env  # we always reset first, and the check is 7% of a light step
            self.envs.append(env)
            self._cores[id(core)] = core
            self.simulated = isinstance(core, Simulator)

    def ask(self, row: int, question: Callable[[Any], None], argument: Any) -> None:
        """`question` is a simulator's `ask_step` or `ask_reset`. `answered` tells when to go on."""
        simulator = question.__self__  # type: ignore[attr-defined]
        self.asked[simulator.connection.descriptor] = row, simulator
        self._doing = partial(Position, self._begin(), 0)
        question(argument)
        self._doing = None

    def answered(self) -> list[int]:
        """Waits for at least one, and gives their rows in order. If none comes, the oldest hung."""
        poll, thread = select.poll(), threading.get_ident()
        for descriptor in self.asked:
            poll.register(descriptor, select.POLLIN)
        self._doing = partial(Position, self._begin(), 0)
        waited_for[thread] = next(iter(self.asked.values()))[1].connection
        try:
            return sorted(self.asked.pop(descriptor)[0] for descriptor, _ in poll.poll())
        finally:
            self._doing = None
            del waited_for[thread]

    def ask_resets(self, resetting: Sequence[Any], seeds: Sequence[int]) -> None:
        """Ahead of `reset`, so that simulators start their episodes at the same time."""
        if self.simulated and len(resetting) > 1:
            self._doing = partial(Position, self._begin())
            for env, seed in zip(resetting, seeds, strict=True):
                env.ask_reset(seed)
            self._doing = None

    def reset(self, env: Any, seed: int) -> Any:
        call = self._begin()
        self._doing = lambda: Position(call, seed)
        try:
            result = env.reset(seed=seed)
        except (Exception, SystemExit) as error:
            if isinstance(error, TypeError) and not envs.takes_seed(env):
                raise EnvError(
                    f"The env's reset takes no seed ({summarize(error)}). {_OLD_GYM}"
                ) from error
            raise EnvFault.raised(seed, None, error) from error
        finally:
            self._doing = None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvError(
                f"The env's reset returned {describe_value(result)}, not (observation, info). "
                f"{_OLD_GYM}"
            )
        return result[0]

    def step(
        self, stepping: Sequence[Any], actions: Sequence[Any], seeds: Array, steps: Array
    ) -> list[Any]:
        """Step each env once. Gives the five columns of what they returned."""
        call, last = self._begin(), len(stepping) - 1
        results: list[Any] = []

        def doing() -> Position:
            row = min(len(results), last)
            return Position(call, int(seeds[row]), int(steps[row]))

        self._doing = doing
        try:
            if self.simulated and last:
                for env, action in zip(stepping, actions, strict=True):
                    env.ask_step(action)
            for env, action in zip(stepping, actions, strict=True):
                results.append(env.step(action))
        except (Exception, SystemExit) as error:
            _, seed, step = doing()
            assert seed is not None
            raise EnvFault.raised(seed, step, error) from error
        finally:
            self._doing = None
        try:
            if len(columns := list(zip(*results, strict=True))) == 5:
                return columns
        except (TypeError, ValueError):
            pass
        raise EnvError(
            f"The env's step returned {describe_value(results[0])}, not (observation, reward, "
            f"terminated, truncated, info). {_OLD_GYM}"
        )

    def add_output(self, fault: EnvFault) -> None:
        """To a fault that was found in an answer: what that simulator last printed."""
        for core in self._cores.values() if self.simulated else ():
            if core.seed == fault.seed and not core.connection.is_broken:
                fault.args = (str(core.connection.fault(str(fault))),)

    def finish(self) -> None:
        """Close its simulators, and fail if one was out of step with what it was asked."""
        for core in self._cores.values():
            core.hang_up()
        for core in self._cores.values():
            try:
                core.check_all_was_read()
            except SimulatorError as error:
                when = f"In or before the episode with seed {core.seed}"
                raise EnvFault(f"{when}, the simulator {error}") from error
        self.close()

    def close(self) -> None:
        for core in self._cores.values() if self.simulated else ():
            core.hang_up()
        self._cores.clear()
        self.asked.clear()
        while self.envs:
            call = self._calls = self._calls + 1
            self._doing = partial(Position, call)
            with suppress(Exception):
                self.envs.pop().close()
        self._doing = None

    def _begin(self) -> int:
        if self.stopping:
            raise Stopped
        self._calls += 1
        return self._calls


class SharedEnvError(EnvError):
    """Two envs of a pool are one object."""


Place = Callable[[int], tuple[int, int | None]]
"""The seed and step of a row."""


def stack_observations(space: Space, values: Sequence[Any], place: Place) -> Nest:
    """Checked copies: envs reuse their arrays."""
    try:
        return _stack(space, values)
    except (InputError, LookupError, TypeError):
        rows = []
        for row, value in enumerate(values):
            try:
                rows.append(read_observation(space, value))
            except InputError as fault:
                raise EnvFault.at(*place(row), f"the env gave a bad {fault}") from None
        return nests.concatenate(rows)


def check_env_order(actor: Any, observation: Any) -> None:
    """For a policy that was loaded without its env, once the observation has been read."""
    if getattr(actor, "assumes_order", False):
        try:
            check_order(actor.observation_space, observation)
        except InputError as error:
            raise EnvError(f"The policy cannot take the env's {error}") from None


def stack_rewards(values: Sequence[Any], place: Place) -> Array:
    try:
        rewards = np.array(values, np.float64)
        if rewards.ndim == 1 and nests.all_true(np.isfinite(rewards)):
            return rewards
    except (TypeError, ValueError):  # `suppress` costs a microsecond a step
        pass
    return np.array([read_reward(value, *place(row)) for row, value in enumerate(values)])


def read_reward(value: Any, seed: int, step: int | None) -> float:
    with suppress(TypeError, ValueError):
        if np.isfinite(reward := float(np.asarray(value).item())):
            return reward
    raise EnvFault.at(seed, step, f"the env gave the reward {value!r}, not a finite number.")


def _stack_exact(space: Box, values: Sequence[Any]) -> Array | None:
    """What nearly every env gives, at a third of the cost of reading it as a caller's input."""
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.shape[1:] != space.shape:
        return None
    if array.dtype == np.float64 and space.dtype in (np.float32, np.float64):
        fits = nests.all_true(abs(array) <= FLOAT32_MAX)  # the network gets float32
        return array.astype(space.dtype, copy=False) if fits else None
    if array.dtype != space.dtype or array.itemsize > 4:
        return None
    return array if array.dtype.kind != "f" or nests.all_true(np.isfinite(array)) else None


def _stack(space: Space, values: Sequence[Any]) -> Nest:
    if type(space) is Box and (stacked := _stack_exact(space, values)) is not None:
        return stacked
    if isinstance(space, Dict):
        return {key: _stack(part, [v[key] for v in values]) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_stack(part, [v[i] for v in values]) for i, part in enumerate(space.spaces))
    return read_observations(space, values)[0]
