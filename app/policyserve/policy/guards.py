"""The owner's limits on what a policy does, and on what it may be asked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from policyserve import nests, spaces
from policyserve.errors import InputError, OutsideSpaceError
from policyserve.nests import Array, Nest
from policyserve.policy.graph.symbols import Condition, Symbol
from policyserve.spaces import Space
from policyserve.storage.yaml_file import as_number, parse_settings, read_bytes
from policyserve.wire.observations import mismatch

KINDS = {"bounds": 1, "change": 2}
"""The bit that each kind of intervention sets in `PolicyOutput.interventions`."""

_UNLIMITED = {"low": -np.inf, "high": np.inf, "max_change": np.inf, "start": np.nan}
KEYS = (*_UNLIMITED, "strict")


def read_guards(guards: Any) -> dict[str, Any]:
    """From a mapping, its text or a file, with the checks that need no policy."""
    if isinstance(guards, str) and guards.lstrip().startswith("{"):
        guards = parse_settings(guards.encode(errors="replace"), "guards")
    elif isinstance(guards, str | os.PathLike):
        guards = parse_settings(read_bytes(guards), guards)
    if not isinstance(guards, Mapping):
        raise mismatch("guards", f"a mapping with keys from {list(KEYS)}", guards)
    for key in guards:
        if key not in KEYS:
            raise InputError(f"guards: expected keys from {list(KEYS)}, received {key!r}.")
    if not isinstance(strict := guards.get("strict", False), bool):
        raise InputError(f"guards.strict: expected true or false, received {strict!r:.80}.")
    if guards.get("start") is not None and guards.get("max_change") is None:
        raise InputError("guards.start: it is what the first change is from, so give max_change.")
    return dict(nests.to_plain(dict(guards)))


def describe_guards(given: Mapping[str, Any]) -> str:
    return "guards: " + ", ".join(f"{key} {it}" for key, it in given.items() if it is not None)


class Guards:
    """Limits that fit one policy's spaces."""

    def __init__(self, given: Mapping[str, Any], observation_space: Space, action_space: Space):
        self.given = given = read_guards(given)
        self.strict: bool = given.get("strict", False)
        structure = spaces.structure(action_space)
        values = {key: _spread(f"guards.{key}", given.get(key), structure) for key in _UNLIMITED}
        self._limits = [
            _Limits(name, part, {key: values[key][i] for key in values})
            if any(values[key][i] is not None for key in values)
            else None
            for i, (name, part) in enumerate(nests.named_leaves(structure, "action").items())
        ]
        self.limits_actions = any(self._limits)
        self.remembers = any(limits and limits.remembers for limits in self._limits)
        self._observed = nests.named_leaves(spaces.structure(observation_space), "observation")

    def settings(self) -> dict[str, Any]:
        """One meaning gives one version, however it was spelt."""
        return {"strict": self.strict, "limits": [p and p.settings() for p in self._limits]}

    def describe(self) -> str:
        return describe_guards(self.given)

    def check(self, observations: Nest, called: Callable[[int], str] | None = None) -> None:
        """`called` gives the caller's name for a row's observation."""
        if not self.strict:
            return
        leaves = nests.leaves(observations)
        for (name, part), leaf in zip(self._observed.items(), leaves, strict=True):
            if (extent := extent_of(part)) is None:
                continue
            low, high = extent
            if (outside := (leaf < low) | (leaf > high)).any():
                row, *place = np.argwhere(outside)[0].tolist()
                at = tuple(place)
                name = name.replace("observation", called(row), 1) if called else name
                raise OutsideSpaceError(
                    f"{name}{place or ''}: expected a number from {low[at]:g} to {high[at]:g}, "
                    f"received {leaf[row][at]:g}. This policy's guards are strict."
                )

    def check_in_graph(self, observations: Nest) -> list[Condition]:
        pairs = zip(self._observed.values(), nests.leaves(observations), strict=True)
        boxes = [(part, leaf) for part, leaf in pairs if self.strict and isinstance(part, Box)]
        return [leaf.within(box.low, box.high) for box, leaf in boxes]

    def limit_in_graph(self, actions: Nest, last: Nest, steps: Symbol | None) -> Nest:
        leaves = nests.leaves(actions)
        earlier = nests.leaves(last) if self.remembers else [None] * len(leaves)
        for i, limits in enumerate(self._limits):
            if limits:
                leaves[i] = limits.apply_in_graph(leaves[i], earlier[i], steps)
        return nests.rebuild(actions, leaves)

    def limit(self, actions: Nest, last: Nest, steps: Array | None) -> tuple[Nest, Array]:
        """The actions that are allowed, and for each row the KINDS that changed it."""
        leaves = nests.leaves(actions)
        earlier: list[Any] = nests.leaves(last) if self.remembers else [None] * len(leaves)
        interventions = np.zeros(len(leaves[0]), np.uint8)
        for i, limits in enumerate(self._limits):
            if limits:
                leaves[i] = limits.apply(leaves[i], earlier[i], steps, interventions)
        return nests.rebuild(actions, leaves), interventions


class _Limits:
    """Those of one simple part of the action."""

    def __init__(self, name: str, part: Space, given: Mapping[str, Any]) -> None:
        # A subclass, such as a simplex, ties its numbers together, and clipping would undo that.
        if type(part) not in (Box, Discrete, MultiDiscrete, MultiBinary):
            raise InputError(f"guards: {name} is {part}, whose numbers cannot be limited singly.")
        self._low, self._high, self._change, self._start = (
            _numbers(f"guards.{key}", given[key], _UNLIMITED[key], name, part) for key in _UNLIMITED
        )
        extent = extent_of(part)
        assert extent is not None
        least, most = extent
        lowest, highest = inward(
            np.maximum(self._low, least), np.minimum(self._high, most), np.dtype(part.dtype)
        )
        if (lowest > highest).any():
            raise InputError(
                f"guards: low and high leave no value for {name}, which is "
                f"{spaces.shorthand(part)}."
            )
        whole = np.dtype(part.dtype).kind != "f"
        if (self._change < 1 if whole else self._change <= 0).any():
            raise InputError(
                f"guards.max_change: expected {'1 or more' if whole else 'more than 0'}, or {name} "
                f"could never change, received {given['max_change']!r:.80}."
            )
        unfit = (self._start < self._low) | (self._start > self._high)
        unfit |= (self._start < least) | (self._start > most) | (whole & (self._start % 1 > 0))
        if unfit.any():
            raise InputError(
                f"guards.start: expected a value that {name} may have, received "
                f"{given['start']!r:.80}."
            )
        self.remembers = bool(np.isfinite(self._change).any())

    def settings(self) -> list[Array]:
        return [self._low, self._high, self._change, self._start]

    def apply(self, own: Array, last: Array, steps: Array | None, interventions: Array) -> Array:
        bounds = inward(self._low, self._high, own.dtype)
        allowed: Array = own.clip(*bounds).astype(own.dtype)
        interventions[_differ(allowed, own)] |= KINDS["bounds"]
        if not self.remembers:
            return allowed
        assert steps is not None
        begun = (steps > 0).reshape(-1, *[1] * (own.ndim - 1))
        last = np.where(begun, last, self._start)
        last = np.where(np.isnan(last), allowed, last)  # with no `start`, the first step is free
        reach = inward(last - self._change, last + self._change, own.dtype)
        # Another's action may have been out of bounds, and then the bounds come first.
        reachable: Array = allowed.clip(*reach).clip(*bounds).astype(own.dtype)
        interventions[_differ(reachable, allowed)] |= KINDS["change"]
        return reachable

    def apply_in_graph(self, own: Symbol, last: Any, steps: Symbol | None) -> Symbol:
        """`own` is held as float32."""
        allowed = own.clip(*inward(self._low, self._high, own.dtype))
        if self.remembers:
            assert steps is not None
            change = inward(-self._change, self._change, own.dtype)[1]
            later = -_sum_at_most(-last, change), _sum_at_most(last, change)
            first = inward(
                np.fmax(self._start - self._change, -np.inf),  # with no `start`, that is free
                np.fmin(self._start + self._change, np.inf),
                own.dtype,
            )
            allowed = allowed.clip(*map((steps > 0).where, later, first))
        return replace(allowed, dtype=own.dtype)


def _sum_at_most(first: Symbol, second: Array) -> Symbol:
    """Rounded down, in float32. The error of a sum is found exactly, by Knuth's TwoSum."""
    total = first + second
    added = total - first
    error = (first - (total - added)) + (-added + second)
    return (error < 0).where(total - abs(total) * (2**-24 + 2**-47), total)


def _spread(field: str, given: Any, structure: Nest) -> list[Any]:
    """What was given for each simple part of the action, in the order of its leaves."""
    if not isinstance(structure, dict | tuple):
        return [given]
    if given is None:
        return [None] * len(nests.leaves(structure))
    if isinstance(structure, dict):
        keys: Any = sorted(structure)
        fits = isinstance(given, Mapping) and given.keys() <= structure.keys()
        expected = f"a mapping with keys from {keys}"
    else:
        keys = range(len(structure))
        fits = isinstance(given, list | tuple) and len(given) == len(keys)
        expected = f"a list of {len(keys)}, with null where there is no limit"
    if not fits:
        raise InputError(f"{field}: expected {expected}, as the action is, received {given!r:.80}.")
    parts = given if isinstance(given, Mapping) else dict(enumerate(given))
    return [v for key in keys for v in _spread(f"{field}.{key}", parts.get(key), structure[key])]


def _numbers(field: str, given: Any, unlimited: float, name: str, part: Space) -> Array:
    shape = part.shape or ()
    items = np.array(nests.to_plain(given), object)
    for at, item in np.ndenumerate(items):
        items[at] = as_number(item)
    sound = all(x is None or (type(x) in (int, float) and abs(x) < 1e300) for x in items.flat)
    if not sound or items.shape not in ((), shape):
        listed = f", or a list of shape {shape} with null where there is no limit" if shape else ""
        raise InputError(f"{field}: expected a number for {name}{listed}, received {given!r:.80}.")
    numbers = items.astype(float)
    return np.broadcast_to(np.where(np.isnan(numbers), unlimited, numbers), shape).copy()


def extent_of(part: Space) -> tuple[Array, Array] | None:
    if isinstance(part, Box):
        return part.low, part.high
    if isinstance(part, Discrete):
        return np.array(part.start), np.array(int(part.start) + int(part.n) - 1)
    if isinstance(part, MultiDiscrete):
        return part.start, part.start + part.nvec - 1
    if isinstance(part, MultiBinary):
        return np.zeros(part.shape), np.ones(part.shape)
    return None


def inward(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The widest range of that type inside this one: rounding to nearest could pass a limit."""
    if dtype.kind != "f":
        return np.ceil(low), np.floor(high)
    with np.errstate(over="ignore"):
        least, most = np.asarray(low, dtype), np.asarray(high, dtype)
    return (
        np.where(least < low, np.nextafter(least, dtype.type(np.inf)), least),
        np.where(most > high, np.nextafter(most, dtype.type(-np.inf)), most),
    )


def _differ(first: Array, second: Array) -> Array:
    return np.asarray((first != second).reshape(len(first), -1).any(axis=1))
