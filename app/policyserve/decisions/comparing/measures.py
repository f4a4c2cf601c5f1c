"""An interval for the mean of a policy's measure that holds however often someone looks."""

import numpy as np

from policyserve.decisions.comparing.evidence import critical_t
from policyserve.jobs.report.limit_verdicts import Sample
from policyserve.nests import Array


class Measured:
    def __init__(self) -> None:
        self.whole = Sample()
        self.so_far = Sample()
        """With what the episodes that are not whole have reported."""
        self.unknown = 0

    def add(self, values: Array, whole: Array) -> None:
        given = ~np.isnan(values)
        self.whole.add(values[given & whole])
        self.so_far.add(values[given])
        self.unknown += int(np.count_nonzero(~whole))

    def interval(self, confidence: float, absent: float) -> list[float] | None:
        """Those that are not whole, and a share that is `absent`, may have any value seen."""
        count = self.whole.count
        bounds = self.whole.interval(critical_t(count, max(count - 1, 1), 1 - confidence))
        if bounds is None:
            return None
        unknown = 1 - (1 - absent) * count / (count + self.unknown)
        low, high = bounds
        return [
            low - unknown * max(low - self.so_far.lowest, 0.0),
            high + unknown * max(self.so_far.highest - high, 0.0),
        ]
