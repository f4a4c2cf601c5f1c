"""One episode's actions and rewards, thinned to what a plot can show."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from policyserve import nests
from policyserve.nests import Array

_MOST_POINTS = 250
_MOST_SERIES = 4
_MOST_STEPS = 50_000

Points = list[tuple[int, float]]
"""A step and a value."""


class Trace(TypedDict):
    seed: int
    steps: int
    actions: dict[str, Points]
    """The action's first few numbers, by name."""
    rewards: Points
    """Where steps were left out, the mean up to the next point."""


class Tracer:
    """Follows the first of the episodes that are played side by side, which keeps the top row."""

    def __init__(self, seed: int, counts: Callable[[Any], bool] | None) -> None:
        """`counts` says which agents to follow; it is None where the env has one agent."""
        self._seed, self._counts = seed, counts
        self._actions: dict[str, Points] = {}
        self._rewards: list[float] = []
        self._following = False

    def before_step(self, actions: Sequence[Any], seeds: Array) -> None:
        """Apart from `after_step`, since an env may change the action that it is given."""
        step = len(self._rewards)
        self._following = seeds[0] == self._seed and step < _MOST_STEPS
        if not self._following:
            return
        for owner, action in self._followed(actions[0]).items():
            for name, leaf in nests.named_leaves(action, owner).items():
                if not isinstance(leaf, int | float | np.ndarray | np.generic):
                    continue
                values = [leaf] if type(leaf) is int else np.ravel(leaf)[:_MOST_SERIES].tolist()
                for index, value in enumerate(values):
                    series = f"{name}[{index}]" if len(values) > 1 else name
                    if series in self._actions or len(self._actions) < _MOST_SERIES:
                        self._actions.setdefault(series, []).append((step, float(value)))

    def after_step(self, rewards: Sequence[Any]) -> None:
        if self._following:
            with suppress(TypeError, ValueError):  # the player reports a bad reward
                own = self._followed(rewards[0]).values()
                self._rewards.append(sum(float(np.asarray(reward).item()) for reward in own))

    def trace(self) -> Trace:
        rewards, stride = self._rewards, _stride(self._rewards)
        starts = range(0, len(rewards), stride)
        means = [(start, fmean(rewards[start : start + stride])) for start in starts]
        return Trace(
            seed=self._seed,
            steps=len(rewards),
            actions={name: _rounded(it[:: _stride(it)]) for name, it in self._actions.items()},
            rewards=_rounded(means),
        )

    def _followed(self, value: Any) -> dict[str, Any]:
        if self._counts is None:
            return {"action": value}
        by_agent = value.items() if isinstance(value, Mapping) else ()
        return {f"action of {agent}": part for agent, part in by_agent if self._counts(agent)}


def _stride(values: Sequence[Any]) -> int:
    return max(math.ceil(len(values) / _MOST_POINTS), 1)


def _rounded(points: Points) -> Points:
    return [(step, float(f"{value:.5g}")) for step, value in points if math.isfinite(value)]
