"""Check the arguments of `act` and `act_batch`, and make a Batch of them.

Nothing that changes the action has a silent default. The server runs these checks before it
batches, so that a bad request cannot fail its neighbours.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from policyserve.errors import InputError, UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.state import tokens
from policyserve.spaces import MASK_KEY, Space
from policyserve.wire.observations import (
    describe_value,
    is_stacked_by_part,
    read_observation,
    read_observations,
)
from policyserve.wire.step_keys import StepKey, read_key, seed_of
from policyserve.wire.steps import INCLUDES, OMITTED

_Namer = Callable[[str, int], str]
"""Gives the name that the caller used for an argument's row: `seed`, or `seeds[3]`."""

_LARGEST_REWARD = float(np.finfo(np.float32).max)


def read_query(
    function: PolicyFunction,
    observation: Any,
    *,
    state: Any = OMITTED,
    prev_reward: Any = None,
    agent_id: Any = None,
    explore: Any = False,
    seed: Any = None,
    include: Any = (),
    episode_id: Any = None,
    step: Any = None,
) -> Batch:
    batch = Batch(read_observation(function.observation_space, observation), 1)
    if function.assumes_order:
        check_order(function.observation_space, observation)
    if episode_id is not None or step is not None:
        batch.keys = [read_key(episode_id, step, agent_id)]
    if state is OMITTED and function.memory is not None:
        raise state_required("state", "null")
    rows = [state], [prev_reward], [agent_id], [seed]
    return _complete(function, batch, lambda name, _: name, *rows, explore, include)


def read_batch_query(
    function: PolicyFunction,
    observations: Any,
    *,
    states: Any = OMITTED,
    prev_rewards: Any = None,
    agent_ids: Any = None,
    explore: Any = False,
    seeds: Any = None,
    include: Any = (),
    episode_ids: Any = None,
    steps: Any = None,
) -> Batch:
    batch = Batch(*read_observations(function.observation_space, observations))
    if function.assumes_order and not is_stacked_by_part(function.observation_space, observations):
        for row, observation in enumerate(observations):
            check_order(function.observation_space, observation, f"observations[{row}]")
    if episode_ids is not None or steps is not None:
        batch.keys = _read_keys(episode_ids, steps, agent_ids, batch.size)
    if states is OMITTED and function.memory is not None:
        raise state_required("states", "null for each row, or for the whole list,")
    return _complete(
        function,
        batch,
        lambda name, row: f"{name}s[{row}]",
        _per_row("states", states, batch.size),
        _per_row("prev_rewards", prev_rewards, batch.size),
        _per_row("agent_ids", agent_ids, batch.size),
        _per_row("seeds", seeds, batch.size),
        explore,
        include,
    )


def check_masks(observations: Nest, name: _Namer = lambda name, _: name) -> None:
    """With every action masked the network still picks one, and says nothing."""
    masks = observations[MASK_KEY]
    masks = masks.reshape(len(masks), -1)
    usable = (masks > 0).any(axis=1) & (masks >= 0).all(axis=1)
    if not usable.all():
        row = int(usable.argmin())
        received = "a negative entry" if masks[row].any() else "all zeros"
        raise InputError(
            f"{name('observation', row)}.{MASK_KEY}: expected 1 for at least one allowed action "
            f"and 0 for the others, received {received}."
        )


def check_order(space: Space, value: Any, field: str = "observation") -> None:
    """An OrderedDict in another order is a sign that training joined the parts in that one."""
    if isinstance(space, Tuple):
        for i, part in enumerate(space.spaces):
            check_order(part, value[i], f"{field}[{i}]")
    elif isinstance(space, Dict):
        parts = {str(key): part for key, part in space.spaces.items()}
        given = {str(key): item for key, item in value.items() if str(key) in parts}
        if isinstance(value, OrderedDict) and list(given) != list(parts):
            raise InputError(
                f"{field}: expected the keys in the order {list(parts)}, received an OrderedDict "
                f"of {list(given)}. RLlib joined such parts in the env's order, which the "
                "checkpoint does not hold. Load or export the checkpoint with the env that it "
                "trained on, as env= or --env. If that env gave plain dicts, give one here too."
            )
        for key, item in given.items():
            check_order(parts[key], item, f"{field}.{key}")


def require_alone(function: PolicyFunction) -> None:
    if function.needs_all_agents:
        raise InputError(
            f"This module cannot act for one agent alone: {function.needs_all_agents}. Use "
            "act_agents, of policyserve.load_agents(source) or of a server with no module_id."
        )


def check_options(explore: Any, seed: Any) -> None:
    _check_types(lambda name, _: name, (), (), [seed])
    if not isinstance(explore, bool | np.bool_):
        raise _mismatch("explore", "true or false", explore)


def check_reward(field: str, reward: Any) -> None:
    _check_types(lambda *_: field, [reward], (), ())


def _complete(
    function: PolicyFunction,
    batch: Batch,
    name: _Namer,
    states: Sequence[Any],
    prev_rewards: Sequence[Any],
    agent_ids: Sequence[Any],
    seeds: Sequence[Any],
    explore: Any,
    include: Any,
) -> Batch:
    if function.needs_all_agents:
        require_alone(function)
    if function.masked:
        check_masks(batch.observations, name)
    if function.guards:
        function.guards.check(batch.observations)
    if function.memory is not None:
        start, dtype = function.memory.initial_record, function.memory.dtype
        version, *former = function.known_versions
        records = (
            start
            if token is None
            else tokens.decode(token, version, dtype.itemsize, name("state", row), former)
            for row, token in enumerate(states)
        )
        batch.memory = np.frombuffer(b"".join(records), dtype)
    _check_types(name, prev_rewards, agent_ids, seeds)
    if function.lookback.rewards:
        batch.prev_rewards = _read_rewards(name, prev_rewards, states)
    if function.agents:
        batch.agents = _read_agents(name, agent_ids, function.agents)
    if explore is not False:
        batch.seeds = _read_seeds(function, explore, seeds, batch.keys)
    if function.random_when_greedy and batch.seeds is None:
        batch.greedy_seeds = _greedy_seeds(seeds, batch.keys)
    if include is not None and not (isinstance(include, tuple | list) and not include):
        batch.include = _read_include(function, include)
    return batch


def _per_row(field: str, values: Any, count: int) -> Sequence[Any]:
    if values is None or values is OMITTED:
        return [None] * count
    if isinstance(values, np.ndarray) and values.shape[:1] == (count,):
        values = values.tolist() if values.ndim == 1 else list(values)
    if not isinstance(values, list | tuple | range) or len(values) != count:
        raise InputError(
            f"{field}: expected a list of length {count}, an item for each observation, "
            f"received {describe_value(values)}."
        )
    return values


def _read_keys(episode_ids: Any, steps: Any, agent_ids: Any, count: int) -> list[StepKey]:
    columns = {"episode_ids": episode_ids, "steps": steps, "agent_ids": agent_ids}
    rows = zip(*(_per_row(field, values, count) for field, values in columns.items()), strict=True)
    keys: list[StepKey] = []

    def name(field: str) -> str:
        return f"{field}s[{len(keys)}]"

    for episode_id, step, agent_id in rows:
        keys.append(read_key(episode_id, step, agent_id, name))
    return keys


def _check_types(
    name: _Namer, prev_rewards: Sequence[Any], agent_ids: Sequence[Any], seeds: Sequence[Any]
) -> None:
    """Even where the policy ignores them, so that a caller's slip shows at once."""
    for row, reward in enumerate(prev_rewards):
        if reward is not None and not _is_reward(reward):
            raise _mismatch(name("prev_reward", row), "a finite number", reward)
    for row, agent in enumerate(agent_ids):
        if agent is not None and not (isinstance(agent, str) or _is_integer(agent)):
            raise _mismatch(name("agent_id", row), "a string or an integer", agent)
    for row, seed in enumerate(seeds):
        if seed is not None and not (_is_integer(seed) and 0 <= seed < 2**64):
            raise _mismatch(name("seed", row), "an integer from 0 to 2**64 - 1", seed)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_reward(value: Any) -> bool:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        value = value.item()
    return isinstance(value, int | float) and abs(value) <= _LARGEST_REWARD and math.isfinite(value)


def _read_rewards(name: _Namer, rewards: Sequence[Any], states: Sequence[Any]) -> Array:
    for row, (reward, state) in enumerate(zip(rewards, states, strict=True)):
        if reward is None and state is not None:
            raise InputError(
                f"{name('prev_reward', row)}: expected the reward of the last env.step, received "
                "nothing. This policy reads it at every step after the first."
            )
    return np.array([reward or 0.0 for reward in rewards], np.float64)


def _read_agents(name: _Namer, agent_ids: Sequence[Any], known: tuple[str, ...]) -> list[str]:
    for row, agent in enumerate(agent_ids):
        if agent is None or str(agent) not in known:
            raise InputError(
                f"{name('agent_id', row)}: expected one of {list(known)}, received "
                f"{describe_value(agent)}. These agents share the policy but are treated apart."
            )
    return [str(agent) for agent in agent_ids]


def _read_seeds(
    function: PolicyFunction,
    explore: Any,
    seeds: Sequence[Any],
    keys: Sequence[StepKey | None] | None,
) -> Array | None:
    check_options(explore, None)
    if not explore:
        return None
    if function.cannot_explore:
        raise UnsupportedError(f"explore: {function.cannot_explore}")
    return _seeds_for(seeds, keys)


def _greedy_seeds(seeds: Sequence[Any], keys: Sequence[StepKey | None] | None) -> Array | None:
    """With none it draws from the global generators, as in RLlib."""
    return _seeds_for(seeds, keys) if keys or any(s is not None for s in seeds) else None


def _seeds_for(seeds: Sequence[Any], keys: Sequence[StepKey | None] | None) -> Array:
    if keys:
        seeds = [seed_of(key) if s is None else s for s, key in zip(seeds, keys, strict=True)]
    spare = fresh_seeds(len(seeds)).tolist()
    return np.array([spare[i] if s is None else int(s) for i, s in enumerate(seeds)], np.uint64)


def _read_include(function: PolicyFunction, include: Any) -> tuple[str, ...]:
    if isinstance(include, str | bytes | Mapping) or not np.iterable(include):
        raise _mismatch("include", f"a list of names from {list(INCLUDES)}", include)
    offered = [name for name in INCLUDES if name in function.includes]
    wanted = set()
    for name in include:
        if not isinstance(name, str) or name not in offered:
            expected = f"names from {offered}, which this {function.algorithm} policy has"
            raise _mismatch("include", expected, name)
        wanted.add(name)
    return tuple(name for name in offered if name in wanted)


def state_required(field: str, start: str) -> InputError:
    return InputError(
        f"{field}: expected the state of the previous step, received nothing. This policy "
        f"remembers its episode: pass {start} (None in Python) to start one, and after that the "
        "state of the last answer."
    )


def _mismatch(field: str, expected: str, value: Any) -> InputError:
    return InputError(f"{field}: expected {expected}, received {describe_value(value)}.")
