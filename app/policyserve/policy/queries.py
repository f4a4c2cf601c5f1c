"""Check the arguments of `act` and `act_batch`, and make a Batch of them.

Nothing that changes the action has a silent default. The server runs these checks before it
batches, so that a bad request cannot fail its neighbours.
"""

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
from policyserve.policy.versions import known_versions
from policyserve.spaces import MASK_KEY, Space
from policyserve.wire.fields import PLURALS, Document
from policyserve.wire.observations import (
    describe_value,
    is_stacked_by_part,
    mismatch,
    read_observation,
    read_observations,
)
from policyserve.wire.outcomes import LARGEST_REWARD, read_action
from policyserve.wire.step_keys import StepKey, read_key, seed_of
from policyserve.wire.steps import INCLUDES, OMITTED
from policyserve.wire.tags import Tags, read_tags

_Namer = Callable[[str, int], str]
"""Gives the name that the caller used for an argument's row: `seed`, or `seeds[3]`."""

_Columns = dict[str, Sequence[Any]]
"""The fields that have an item a row, by their names in `act`. One that was not given is absent."""

_LISTS = (list, tuple)


def read_query(function: PolicyFunction, request: Document) -> Batch:
    observation = request["observation"]
    batch = Batch(read_observation(function.observation_space, observation), 1)
    if function.assumes_order:
        check_order(function.observation_space, observation)
    columns: _Columns = {}
    for field in PLURALS:
        if (value := request.get(field)) is not None and value is not OMITTED:
            columns[field] = (value,)
    if "episode_id" in columns or "step" in columns:
        key = request.get("episode_id"), request.get("step"), request.get("agent_id")
        batch.keys = [read_key(*key)]
    if function.memory is not None and request.get("state", OMITTED) is OMITTED:
        raise state_required("state", "null")
    return _complete(function, batch, request, columns, _singular)


def read_batch_query(function: PolicyFunction, request: Document) -> Batch:
    observations = request["observations"]
    batch = Batch(*read_observations(function.observation_space, observations))
    if function.assumes_order and not is_stacked_by_part(function.observation_space, observations):
        for row, observation in enumerate(observations):
            check_order(function.observation_space, observation, f"observations[{row}]")
    columns: _Columns = {}
    for field, plural in PLURALS.items():
        if (values := request.get(plural)) is not None and values is not OMITTED:
            columns[field] = _per_row(plural, values, batch.size)
    if "episode_id" in columns or "step" in columns:
        batch.keys = _read_keys(columns, batch.size)
    if function.memory is not None and request.get("states", OMITTED) is OMITTED:
        raise state_required("states", "null for each row, or for the whole list,")
    return _complete(function, batch, request, columns, _plural)


def _singular(field: str, row: int) -> str:
    return field


def _plural(field: str, row: int) -> str:
    return f"{PLURALS.get(field, f'{field}s')}[{row}]"


def check_masks(observations: Nest, name: _Namer = _singular) -> None:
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


def check_explore(explore: Any) -> None:
    if not isinstance(explore, bool | np.bool_):
        raise mismatch("explore", "true or false", explore)


def check_type(field: str, value: Any, called: str | None = None) -> None:
    fits, expected = _TYPES[field]
    if value is not None and not fits(value):
        raise mismatch(called or field, expected, value)


def _complete(
    function: PolicyFunction, batch: Batch, request: Document, columns: _Columns, name: _Namer
) -> Batch:
    require_alone(function)
    if function.masked:
        check_masks(batch.observations, name)
    if function.guards:
        function.guards.check(batch.observations, lambda row: name("observation", row))
    nothing = (None,) * batch.size
    states = columns.get("state", nothing)
    if function.memory is not None:
        start, dtype = function.memory.initial_record, function.memory.dtype
        versions = known_versions(function)
        records = (
            start
            if token is None
            else tokens.decode(token, versions, dtype.itemsize, name("state", row))
            for row, token in enumerate(states)
        )
        batch.memory = np.frombuffer(b"".join(records), dtype)
    for field, values in columns.items():
        if field in _TYPES:
            fits, expected = _TYPES[field]
            for row, value in enumerate(values):
                if value is not None and not fits(value):
                    raise mismatch(name(field, row), expected, value)
    if function.lookback.rewards:
        batch.prev_rewards = _read_rewards(name, columns.get("prev_reward", nothing), states)
    if function.agents:
        batch.agents = _read_agents(name, columns.get("agent_id", nothing), function.agents)
    if "tags" in columns:
        batch.tags = _read_tags(name, columns["tags"])
    if "prev_action" in columns:
        batch.prev_actions = [
            None if it is None else read_action(function.action_space, it, name("prev_action", row))
            for row, it in enumerate(columns["prev_action"])
        ]
    seeds = columns.get("seed", nothing)
    if (explore := request.get("explore", False)) is not False:
        check_explore(explore)
    if explore:
        if function.cannot_explore:
            raise UnsupportedError(f"explore: {function.cannot_explore}")
        batch.seeds = _seeds_for(seeds, batch.keys)
    # With no seed it draws from the global generators, as in RLlib.
    elif function.random_when_greedy and (batch.keys or any(it is not None for it in seeds)):
        batch.greedy_seeds = _seeds_for(seeds, batch.keys)
    include = request.get("include")
    if include is not None and not (isinstance(include, _LISTS) and not include):
        batch.include = _read_include(function, include)
    return batch


def _per_row(field: str, values: Any, count: int) -> Sequence[Any]:
    if field == "tags" and isinstance(values, Mapping):
        read_tags(values)  # so that an error names no row
        return [values] * count
    if isinstance(values, np.ndarray) and values.shape[:1] == (count,):
        values = values.tolist() if values.ndim == 1 else list(values)
    if not isinstance(values, list | tuple | range) or len(values) != count:
        raise mismatch(field, f"a list of length {count}, an item for each observation", values)
    return values


def _read_keys(columns: _Columns, count: int) -> list[StepKey]:
    parts = (columns.get(field, (None,) * count) for field in ("episode_id", "step", "agent_id"))
    keys: list[StepKey] = []

    def name(field: str) -> str:
        return _plural(field, len(keys))

    for episode_id, step, agent_id in zip(*parts, strict=True):
        keys.append(read_key(episode_id, step, agent_id, name))
    return keys


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_reward(value: Any) -> bool:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        value = value.item()
    return isinstance(value, int | float) and abs(value) <= LARGEST_REWARD


_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "prev_reward": (_is_reward, "a finite number"),
    "agent_id": (lambda it: isinstance(it, str) or _is_integer(it), "a string or an integer"),
    "seed": (lambda it: _is_integer(it) and 0 <= it < 2**64, "an integer from 0 to 2**64 - 1"),
}
"""These are checked even where the policy ignores them, so that a caller's slip shows at once."""


def _read_rewards(name: _Namer, rewards: Sequence[Any], states: Sequence[Any]) -> Array:
    for row, (reward, state) in enumerate(zip(rewards, states, strict=True)):
        if reward is None and state is not None:
            raise InputError(
                f"{name('prev_reward', row)}: expected the reward of the last env.step, received "
                "nothing. This policy reads it at every step after the first."
            )
    return np.array([reward or 0.0 for reward in rewards], np.float64)


def _read_tags(name: _Namer, given: Sequence[Any]) -> list[Tags | None]:
    try:
        if given[0] is given[-1] and all(tags is given[0] for tags in given):
            return [read_tags(given[0])] * len(given)
        return list(map(read_tags, given))
    except InputError:  # naming each row would cost more than reading it
        return [read_tags(tags, name("tags", row)) for row, tags in enumerate(given)]


def _read_agents(name: _Namer, agent_ids: Sequence[Any], known: tuple[str, ...]) -> list[str]:
    for row, agent in enumerate(agent_ids):
        if agent is None or str(agent) not in known:
            raise InputError(
                f"{name('agent_id', row)}: expected one of {list(known)}, received "
                f"{describe_value(agent)}. These agents share the policy but are treated apart."
            )
    return [str(agent) for agent in agent_ids]


def _seeds_for(seeds: Sequence[Any], keys: Sequence[StepKey | None] | None) -> Array:
    if keys:
        seeds = [seed_of(key) if s is None else s for s, key in zip(seeds, keys, strict=True)]
    spare = fresh_seeds(len(seeds)).tolist()
    return np.array([spare[i] if s is None else int(s) for i, s in enumerate(seeds)], np.uint64)


def _read_include(function: PolicyFunction, include: Any) -> tuple[str, ...]:
    if isinstance(include, str | bytes | Mapping) or not np.iterable(include):
        raise mismatch("include", f"a list of names from {list(INCLUDES)}", include)
    offered = [name for name in INCLUDES if name in function.includes]
    wanted = set()
    for name in include:
        if not isinstance(name, str) or name not in offered:
            expected = f"names from {offered}, which this {function.algorithm} policy has"
            raise mismatch("include", expected, name)
        wanted.add(name)
    return tuple(name for name in offered if name in wanted)


def state_required(field: str, start: str) -> InputError:
    return InputError(
        f"{field}: expected the state of the previous step, received nothing. This policy "
        f"remembers its episode: pass {start} (None in Python) to start one, and after that the "
        "state of the last answer."
    )
