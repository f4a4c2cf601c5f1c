"""`report.html`: one page with its plots drawn in, and no script or outside file."""

import base64
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jinja2
import numpy as np

from policyserve.jobs.report import wording
from policyserve.jobs.report.results import Summary
from policyserve.jobs.report.summary import ranked
from policyserve.jobs.spec import JobSpec

_BINS = 40


@dataclass(frozen=True)
class Clip:
    label: str
    seed: int
    total_reward: float
    webp: bytes

    @property
    def uri(self) -> str:
        return f"data:image/webp;base64,{base64.b64encode(self.webp).decode()}"


Clips = Mapping[str, list[Clip]]
"""By the policy's name."""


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
        counts, edges = np.histogram(values, _BINS, (self.low, self.high))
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


def render_report(spec: JobSpec, summary: Summary, clips: Clips) -> str:
    results, comparisons = ranked(summary["results"]), summary["comparisons"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("policyserve.jobs.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("number", "interval", "percent", "verdict"):
        environment.filters[name] = getattr(wording, name)
    names = [result["policy"] for result in results]
    environment.filters["short"] = wording.short_names(names).__getitem__
    environment.filters["label"] = wording.labels(names).__getitem__
    means = [x for r in results for x in r["confidence_interval"] or [r["mean_return"]]]
    gaps = [x for c in comparisons for x in c["confidence_interval"] or [c["difference"]]]
    return environment.get_template("report.html.jinja").render(
        spec=spec,
        summary=summary,
        results=results,
        clips=clips,
        bar_width=100 / _BINS,
        mean_axis=Axis(means),
        gap_axis=Axis([0.0, *gaps]),
        return_axis=Axis(x for r in results for x in (r["min_return"], r["max_return"])),
    )
