"""Where a chart's marks go. Places are in percent, so a chart fits a page of any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from policyserve.rollouts.traces import Points

BINS = 40

_DAY = 86_400
_TIME_STEPS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)


class Axis:
    """Places values along a plot, in percent of its width."""

    def __init__(self, values: Iterable[float]) -> None:
        low, high = min(values := list(values)), max(values)
        flat = high - low <= 1e-9 * max(abs(low), abs(high))
        margin = (0.05 * abs(low) or 1.0) if flat else 0.04 * (high - low)
        self.low, self.high = low - margin, high + margin

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(n * step), f"{n * step:,.10g}") for n in numbers]

    def bars(self, values: list[float]) -> list[dict[str, float]]:
        counts, edges = np.histogram(values, BINS, (self.low, self.high))
        return [
            {
                "x": self.at(low),
                "height": 100 * n / counts.max(),
                "count": n,
                "low": low,
                "high": high,
            }
            for n, low, high in zip(counts.tolist(), edges[:-1], edges[1:], strict=True)
            if n
        ]


class TimeAxis(Axis):
    """Of seconds since 1970, in UTC."""

    def __init__(self, first: float, last: float) -> None:
        margin = 0.02 * (last - first) or 1.0
        self.low, self.high = first - margin, last + margin

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        step = next((it for it in _TIME_STEPS if it >= rough), math.ceil(rough / _DAY) * _DAY)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)

        def text(time: datetime) -> str:
            if time.timestamp() % _DAY == 0:
                return f"{time.day} {time:%b}"
            return f"{time:%H:%M}" if step >= 60 else f"{time:%H:%M:%S}"

        return [(self.at(n * step), text(datetime.fromtimestamp(n * step, UTC))) for n in numbers]


class Lines:
    """Series over time, each a list of times with their values."""

    def __init__(
        self,
        x: TimeAxis,
        series: Sequence[Sequence[tuple[float, float]]],
        *,
        is_share: bool = False,
    ) -> None:
        scale = 100 if is_share else 1
        values = [scale * value for points in series for _, value in points]
        from_zero = [0.0, 1.0] if is_share or not any(values) else []
        self.x, self.y = x, Axis([*values, *from_zero])
        self.unit = "%" if is_share else ""
        self.series = [
            [
                (x.at(time), round(100 - self.y.at(scale * value), 2), scale * value)
                for time, value in it
            ]
            for it in series
        ]


@dataclass(frozen=True)
class Strip:
    """One series of an episode, in a box of 100 by 100 that the page stretches."""

    points: Points
    steps: int
    low: float
    high: float

    @property
    def path(self) -> str:
        """Stairs, since a value holds until the next step."""
        span = self.high - self.low
        heights = [94 - 88 * (v - self.low) / span if span else 50 for _, v in self.points]
        ends = [100 * step / self.steps for step, _ in self.points[1:]] + [100]
        start = f"M{100 * self.points[0][0] / self.steps:.4g} {heights[0]:.3g}"
        return start + "".join(f"V{y:.3g}H{x:.4g}" for y, x in zip(heights, ends, strict=True))
