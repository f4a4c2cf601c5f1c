"""Notice observations unlike those of training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch
from policyserve.policy.transforms import (
    AddPrevious,
    Normalize,
    NormalizeParts,
    PerAgent,
    Transform,
)
from policyserve.spaces import Space

DEVIATIONS = 6


@dataclass(frozen=True)
class _Range:
    """Of one leaf's numbers."""

    low: Array
    high: Array
    flags: Array | None = None
    """The numbers that were only ever 0 or 1. A rare 1 is many deviations out, yet ordinary."""

    def excludes(self, values: Array) -> Array | None:
        """None if it excludes no row, as is usual."""
        outside = (values < self.low) | (values > self.high)
        if 1 not in outside.tobytes():
            return None
        if self.flags is not None:
            outside &= ~(self.flags & ((values == 0) | (values == 1)))
        return np.asarray(outside.reshape(len(values), -1).any(axis=1))


_Ranges = dict[int, _Range]
"""By the index of their leaf."""


class TrainingRange:
    """Each Box's bounds, and six deviations around the mean that a filter measured."""

    def __init__(self, space: Space, transforms: Sequence[Transform]) -> None:
        self._bounds: _Ranges = {
            i: _Range(part.low, part.high)
            for i, part in enumerate(nests.leaves(spaces.structure(space)))
            if isinstance(part, Box) and not _fills_its_type(part)
        }
        self._shared: _Ranges = {}
        self._by_agent: dict[str, _Ranges] = {}
        added = 0
        for step in transforms:
            if isinstance(step, AddPrevious):
                added += step.size
            elif isinstance(step, PerAgent) and step.is_filter:
                self._by_agent = {a: _measured(it, added) for a, it in step.by_agent.items()}
            elif step.is_filter:
                self._shared = _measured(step, added)

    def moments(self) -> dict[int, tuple[Array, Array]]:
        """By leaf, the mean and deviation of the numbers that a filter for all agents gets."""
        with np.errstate(invalid="ignore"):  # what is no observation has no ends
            return {
                i: ((it.low + it.high) / 2, (it.high - it.low) / (2 * DEVIATIONS))
                for i, it in self._shared.items()
            }

    def count_outside(self, batch: Batch, unfiltered: Nest) -> int:
        """`unfiltered` is what the filter was given, after whatever came before it."""
        outside = np.zeros(batch.size, bool)
        _mark(outside, self._bounds, batch.observations)
        _mark(outside, self._shared, unfiltered)
        if self._by_agent and batch.agents:
            agents = np.array(batch.agents)
            for agent in set(batch.agents):
                rows = np.flatnonzero(agents == agent)
                its_own = outside[rows]
                _mark(its_own, self._by_agent[agent], nests.take(unfiltered, rows))
                outside[rows] = its_own
        return int(np.count_nonzero(outside))


def _mark(outside: Array, ranges: _Ranges, values: Nest) -> None:
    leaves = nests.leaves(values)
    for i, allowed in ranges.items():
        if (excluded := allowed.excludes(leaves[i])) is not None:
            outside |= excluded


def _measured(step: Transform, added: int) -> _Ranges:
    """The last `added` numbers are previous actions and rewards, which are no observation."""
    parts = step.parts if isinstance(step, NormalizeParts) else (step,)
    ranges = {}
    for i, part in reversed(list(enumerate(parts))):
        if not isinstance(part, Normalize):
            continue
        mean, scale = np.broadcast_arrays(part.mean, part.scale)
        is_observed = np.arange(mean.size).reshape(mean.shape) < mean.size - added
        added = max(0, added - mean.size)
        # A filter told to skip the mean or the deviation holds zeros or ones in their place.
        if mean.any() and (scale != 1).any():
            reach = np.where(is_observed, DEVIATIONS * scale, np.inf)
            of_a_flag = mean * (1 - mean)  # its variance
            flags = (of_a_flag / 2 < scale**2) & (scale**2 < 2 * of_a_flag)
            ranges[i] = _Range(mean - reach, mean + reach, flags if flags.any() else None)
    return ranges


def _fills_its_type(box: Box) -> bool:
    """As an image's bounds do, which makes checking its pixels pointless."""
    return bool(box.dtype == np.uint8 and (box.low == 0).all() and (box.high == 255).all())
