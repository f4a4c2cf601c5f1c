"""Numbers over time, in bounded memory: the more there are, the wider their buckets become."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from policyserve.decisions.reading.runs import changes
from policyserve.nests import Array

SECOND = 10**6
HOUR, DAY = 3600 * SECOND, 86_400 * SECOND
WIDTHS = (
    *(1000 * it for it in (1, 5, 10, 50, 100, 500)),
    *(SECOND * it for it in (1, 5, 10, 30, 60, 300, 600, 1800)),
    *(HOUR * it for it in (1, 3, 6, 12)),
    *(DAY * 2**it for it in range(16)),
)
"""In microseconds. Each divides the next, so buckets merge exactly."""

_FEWEST_A_GROUP, _MOST_A_GROUP = 8, 1024
_MOST_NUMBERS = 2**22


class Cells(NamedTuple):
    """A row for each group and bucket that has anything, in that order."""

    group: Array
    time: Array
    """Of the bucket's first value."""
    sums: Array
    lows: Array
    highs: Array

    def merged(self, width: int) -> "Cells":
        order = np.lexsort((self.time, self.group))
        group, time = self.group[order], self.time[order]
        firsts = np.flatnonzero(changes(group) | changes(time // width))
        combined = zip((np.add, np.minimum, np.maximum), self[2:], strict=True)
        return Cells(
            group[firsts], time[firsts], *(how.reduceat(it[order], firsts) for how, it in combined)
        )

    def by_group(self) -> Iterator[tuple[int, "Cells"]]:
        firsts = np.flatnonzero(changes(self.group))
        for start, end in zip(firsts, [*firsts[1:], len(self.group)], strict=True):
            yield int(self.group[start]), Cells(*(it[start:end] for it in self))


class Buckets:
    def __init__(self) -> None:
        self.cells: Cells | None = None
        self.width = WIDTHS[0]

    def add(self, group: Array, time: Array, summed: Array, ranged: Array | None = None) -> None:
        """It keeps the sum of each column of `summed`, and the ends of each column of `ranged`."""
        if not len(group):
            return
        ranged = summed[:, :0] if ranged is None else ranged
        cells = Cells(group, time, summed, ranged, ranged).merged(self.width)
        if self.cells:
            pairs = zip(self.cells, cells, strict=True)
            cells = Cells(*map(np.concatenate, pairs)).merged(self.width)
        groups, columns = int(changes(cells.group).sum()), summed.shape[1] + 2 * ranged.shape[1]
        most = min(max(_MOST_NUMBERS // columns, groups * _FEWEST_A_GROUP), groups * _MOST_A_GROUP)
        while len(cells.group) > most:
            self.width = WIDTHS[WIDTHS.index(self.width) + 1]
            cells = cells.merged(self.width)
        self.cells = cells


def width_for(span: int, most: int, least: int) -> int:
    """The narrowest that cuts `span` into at most `most` buckets."""
    return next((it for it in WIDTHS if it >= least and span < it * (most - 1)), WIDTHS[-1])
