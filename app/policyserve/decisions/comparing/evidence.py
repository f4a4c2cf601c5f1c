"""An interval for the difference of two mean returns that holds however often someone looks.

The difference is the mean of the blocks' differences, each weighted by its precision: the slope
of `y`, a return less its block's mean, on `x`, being the candidate less its share of the block.
The interval is a confidence sequence: the differences that a normal-mixture t-test, which may be
run after every episode, does not reject.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from policyserve.decisions.comparing.blocks import find_blocks
from policyserve.decisions.reading.runs import changes
from policyserve.nests import Array

FEWEST_EPISODES = 10

_MIXTURE = 2.0
"""Any fixed value is valid. At 10, FEWEST_EPISODES a side could settle nothing."""
_MOST_OUTLASTING = 0.05
_BEYOND_CHANCE = 2.0
"""In standard deviations. A shortfall that is only chance delays a verdict, and turns none."""


@dataclass
class _Scatter:
    """The sum of (xy - slope * xx)², for a slope that is known only once all is added."""

    terms: Array = field(default_factory=lambda: np.zeros(3))

    def add(self, xy: Array, xx: Array, in_block: Array) -> None:
        unbiased = in_block / np.maximum(in_block - 1, 1)
        self.terms += [np.sum(unbiased * it) for it in (xy**2, -2 * xy * xx, xx**2)]

    def at(self, slope: float) -> float:
        return float(self.terms @ [1, slope, slope**2])


@dataclass
class Side:
    """One policy's plays in the blocks in which both played."""

    compared_in: Array
    """For each group, its part of `compared`."""
    unknown_x: Array
    """For each group, the weight of those that have no whole return."""
    begun: int = 0
    compared: int = 0
    """Those that are whole, beside a whole one of the other policy."""
    clusters: int = 0
    total: float = 0.0
    xx: float = 0.0
    scatter: _Scatter = field(default_factory=_Scatter)
    longest: int = 0
    unknown: Counter[int] = field(default_factory=Counter)
    """How many have no whole return, by their steps so far."""
    offered: float = 0.0
    """How many episodes the alias must have shared out, for this policy to begin its own."""
    offered_variance: float = 0.0

    def is_outlasted(self) -> bool:
        """Whether many are longer than any whole episode, so that none hints at their return."""
        longer = sum(count for length, count in self.unknown.items() if length > self.longest)
        return longer > _MOST_OUTLASTING * self.begun


class Evidence:
    """Of a candidate against the baseline. It keeps sums, not episodes."""

    def __init__(self, *, at_random: bool, groups: int = 1) -> None:
        self.at_random = at_random
        self.sides = self.baseline, self.candidate = tuple(
            Side(np.zeros(groups), np.zeros(groups)) for _ in range(2)
        )
        self._xy = self._yy = self._freedom = self._reach = 0.0
        self._clusters = _Scatter()
        self._cluster_xx_squares = 0.0
        self._begun_xx = self._begun_xy = 0.0
        self._lowest, self._highest = np.full(groups, np.inf), np.full(groups, -np.inf)
        self._whole_count, self._whole_total = np.zeros(groups), np.zeros(groups)

    def add(self, plays: Array, is_candidate: Array) -> None:
        """Plays of the two policies, from a stretch of time that no other call covers."""
        if self.at_random:
            self._add_offered(plays, is_candidate)
        cell = plays["stratum"].astype(np.int64) * len(self._lowest) + plays["group"]
        order = np.lexsort((plays["episode"], plays["start"], cell))
        if not len(order := order[_has_both(cell, is_candidate)[order]]):
            return
        plays, is_candidate = plays[order], is_candidate[order]
        block, cluster = find_blocks(plays, is_candidate, at_random=self.at_random)
        self._add_begun(plays, is_candidate, block)
        if (whole := plays["whole"]).any():
            self._add_whole(*(it[whole] for it in (plays, is_candidate, block, cluster)))

    def has_enough(self) -> bool:
        if any(side.clusters < FEWEST_EPISODES for side in self.sides):
            return False
        return self._effective_clusters() >= FEWEST_EPISODES / 2

    def difference(self) -> float | None:
        return self._xy / self._xx() if self._xx() else None

    def margin(self, confidence: float) -> float | None:
        """Of the difference between the whole episodes, or None while nothing can be said."""
        if not self.has_enough() or any(side.is_outlasted() for side in self.sides):
            return None
        xx = self._xx()
        slope = self._xy / xx
        count = min(self._effective_clusters(), *(side.clusters for side in self.sides))
        critical = critical_t(xx, count - 1, 1 - confidence)
        if critical is None:
            return None
        # A small canary may not have met the rare disaster yet. So its variance is at least that of
        # both sides together, and it is given one more episode at the far end of the range.
        pooled = max(0.0, self._yy - slope * self._xy) / (self._freedom - 1)
        apart = sum(max(side.scatter.at(slope), pooled * side.xx) for side in self.sides)
        reach = self._reach or abs(float(self._highest.max())) or 1.0
        unseen = sum((reach * side.xx / xx) ** 2 for side in self.sides)
        return critical * math.sqrt(max(apart, self._clusters.at(slope)) + unseen) / xx

    def interval(self, margin: float) -> list[float]:
        """Short episodes end first, and bad ones may be lost, so the whole ones are no fair sample.

        This covers all that a policy was given: each of the others may have any return seen in its
        group. A group may have seen little, so its range is at least as wide as the widest block's.
        """
        least, most = self._lowest.min(), self._highest.max()
        mean = self._whole_total / np.where(self._whole_count, self._whole_count, np.nan)
        low = np.fmax(np.minimum(self._lowest, mean - self._reach / 2), least)
        high = np.fmin(np.maximum(self._highest, mean + self._reach / 2), most)
        return [self._difference_if(low, high) - margin, self._difference_if(high, low) + margin]

    def absent(self, side: Side) -> float:
        """The share of the episodes that the alias gave a policy, of which the log has no row."""
        most = max(it.offered for it in self.sides)
        if not side.offered:
            return 0.0
        variance = sum(it.offered_variance * most / it.offered for it in self.sides)
        is_short = most - side.offered > _BEYOND_CHANCE * math.sqrt(variance)
        return 1 - side.offered / most if is_short else 0.0

    def _difference_if(self, candidates_earn: Array, baselines_earn: Array) -> float:
        xy, shift = self._begun_xy, 0.0
        for side, sign, earn in zip(
            self.sides, (-1, 1), (baselines_earn, candidates_earn), strict=True
        ):
            xy += float(side.unknown_x @ earn)
            shift += (
                sign
                * self.absent(side)
                * float(side.compared_in @ earn - side.total)
                / side.compared
            )
        return xy / self._begun_xx + shift

    def _xx(self) -> float:
        return self.baseline.xx + self.candidate.xx

    def _effective_clusters(self) -> float:
        """Few, if a few large ones carry most of the weight."""
        return self._xx() ** 2 / self._cluster_xx_squares

    def _add_offered(self, plays: Array, is_candidate: Array) -> None:
        """Over all groups, since one that lacks a policy may have lost its episodes."""
        shared = _has_both(plays["stratum"], is_candidate)
        for side, own in zip(self.sides, (~is_candidate, is_candidate), strict=True):
            chances = plays["probability"][own & shared]
            side.offered += float(np.sum(1 / chances))
            side.offered_variance += float(np.sum(chances**-2))

    def _add_begun(self, plays: Array, is_candidate: Array, block: Array) -> None:
        x, whole, total = _centred(is_candidate, block), plays["whole"], plays["total"]
        self._begun_xx += float(np.sum(x**2))
        self._begun_xy += float(np.sum((x * total)[whole]))
        np.minimum.at(self._lowest, plays["group"], total)
        np.maximum.at(self._highest, plays["group"], total)
        for side, own in zip(self.sides, (~is_candidate, is_candidate), strict=True):
            unknown = own & (x != 0) & ~whole
            side.begun += int(np.count_nonzero(x[own]))
            side.longest = int(plays["length"][own & whole].max(initial=side.longest))
            side.unknown.update(plays["length"][unknown].tolist())
            np.add.at(side.unknown_x, plays["group"][unknown], x[unknown])

    def _add_whole(self, plays: Array, is_candidate: Array, block: Array, cluster: Array) -> None:
        total = plays["total"]
        np.add.at(self._whole_count, plays["group"], 1)
        np.add.at(self._whole_total, plays["group"], total)
        x, y = _centred(is_candidate, block), _centred(total, block)
        blocks, clusters = (np.flatnonzero(changes(it)) for it in (block, cluster))
        xy, xx, in_block = x * y, x**2, np.bincount(block)[block]
        self._xy += float(xy.sum())
        self._yy += float(np.sum(y**2))
        self._freedom += len(y) - len(blocks)
        ranges = np.maximum.reduceat(total, blocks) - np.minimum.reduceat(total, blocks)
        self._reach = max(self._reach, float(ranges.max()))
        cluster_xy, cluster_xx = np.add.reduceat(xy, clusters), np.add.reduceat(xx, clusters)
        self._clusters.add(cluster_xy, cluster_xx, np.bincount(block[clusters])[block[clusters]])
        self._cluster_xx_squares += float(np.sum(cluster_xx**2))
        for side, own in zip(self.sides, (x < 0, x > 0), strict=True):
            side.compared += int(own.sum())
            np.add.at(side.compared_in, plays["group"][own], 1)
            side.clusters += int(changes(cluster[own]).sum())
            side.total += float(total[own].sum())
            side.xx += float(xx[own].sum())
            side.scatter.add(xy[own], xx[own], in_block[own])


def _has_both(cell: Array, is_candidate: Array) -> Array:
    return np.isin(cell, np.intersect1d(cell[is_candidate], cell[~is_candidate]))


def _centred(values: Array, block: Array) -> Array:
    return np.asarray(values - np.bincount(block, values)[block] / np.bincount(block)[block])


def critical_t(size: float, freedom: float, risk: float) -> float | None:
    """Solves  sqrt(r) * ((1 + t²/freedom) / (1 + r t²/freedom)) ** ((freedom + 1) / 2) = 1/risk."""
    r = _MIXTURE / (_MIXTURE + size)
    bound = (risk**2 * r) ** (1 / (freedom + 1))
    return math.sqrt(freedom * (1 - bound) / (bound - r)) if bound > r else None
