"""Cut one group's observations into windows that are alike when nothing is wrong."""

import math

import numpy as np

from policyserve.decisions.reading.runs import changes
from policyserve.decisions.report.buckets import DAY, HOUR, Cells
from policyserve.nests import Array

_FEWEST_DECISIONS = 20
_FEWEST_EPISODES = 4
_MOST_DAYS, _MOST_OTHERS = 128, 12
_COVERAGE = 0.75


def summed(values: Array, begins: Array) -> Array:
    """What `Windows` needs the sums of. `begins` marks the first step of an episode."""
    return np.column_stack([np.ones(len(values)), begins, values, np.abs(values), values**2])


class Windows:
    """Arrays have a row a window, or a bucket, and a column a field.

    Attributes:
        firsts, ends: The buckets that each window starts at, and stops before.
        is_part_of_a_day: Whether the time of day alone may set the windows apart.
        mean, spread, size: A field's mean, its deviation, and the mean of its absolute value.
        motion: The share of a window's buckets in which the field changed.
    """

    def __init__(self, cells: Cells, width: int) -> None:
        self.time, self.bucket_low, self.bucket_high = cells.time, cells.lows, cells.highs
        self.counts = cells.sums[:, 0]
        self.bucket_mean, self.bucket_size, _ = np.split(
            cells.sums[:, 2:] / self.counts[:, None], 3, axis=1
        )
        starts = self.time // width * width
        span = int(np.ptp(starts) + (np.median(np.diff(starts)) if len(starts) > 1 else width))
        has_days = span >= 2 * DAY
        self.is_part_of_a_day = span > HOUR and not has_days
        number = self._days(span, width) if has_days else self._shares(cells.sums[:, 1])
        firsts = np.flatnonzero(changes(number))
        filled, sums = np.diff(firsts, append=len(number)), np.add.reduceat(cells.sums, firsts)
        # A day with an outage lacks a part of its cycle.
        kept = sums[:, 0] >= _FEWEST_DECISIONS / 2
        kept &= (filled >= _COVERAGE * np.quantile(filled, 0.5, method="lower")) | (not has_days)
        self.firsts, self.ends = firsts[kept], (firsts + filled)[kept]
        self.mean, self.size, squares = np.split(sums[kept, 2:] / sums[kept, :1], 3, axis=1)
        self.spread = np.sqrt(np.maximum(squares - self.mean**2, 0))
        self.low = np.minimum.reduceat(cells.lows, firsts)[kept]
        self.high = np.maximum.reduceat(cells.highs, firsts)[kept]
        moved = cells.lows != cells.highs
        moved[1:] |= cells.lows[1:] != cells.lows[:-1]
        self.motion = (np.add.reduceat(moved, firsts) / filled[:, None])[kept]

    def __len__(self) -> int:
        return len(self.firsts)

    def _days(self, span: int, width: int) -> Array:
        """Counted back from the end. The first takes what is left over."""
        sparse = round(_FEWEST_DECISIONS * span / DAY / self.counts.sum())
        length = DAY * max(1, sparse, width // DAY, math.ceil(span / DAY / _MOST_DAYS))
        age = (self.time[-1] // width - self.time // width) * width // length
        return np.asarray(np.minimum(age, max(span // length - 1, 0)))

    def _shares(self, begun: Array) -> Array:
        """Of whole episodes, if there are enough, since an episode may hold a cycle too."""
        most = min(_MOST_OTHERS, max(self.counts.sum() // _FEWEST_DECISIONS, 1))
        units = begun if np.count_nonzero(begun) >= _FEWEST_EPISODES else self.counts
        before = np.maximum.accumulate(np.where(units > 0, units.cumsum() - units, 0))
        return np.asarray(before * min(most, units.sum()) // units.sum())
