"""`report.html`: one page with its plots drawn in, and no script or outside file."""

import base64
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import jinja2
import numpy as np

from policyserve.jobs.report import wording
from policyserve.jobs.report.answer import answer, standing
from policyserve.jobs.report.results import Result, Summary
from policyserve.jobs.report.summary import by_conditions, ranked
from policyserve.jobs.spec import JobSpec
from policyserve.rollouts.traces import Points, Trace

_BINS = 40


@dataclass(frozen=True)
class VideoClip:
    label: str
    seed: int
    total_reward: float
    webp: bytes

    @property
    def uri(self) -> str:
        return f"data:image/webp;base64,{base64.b64encode(self.webp).decode()}"


Clips = Mapping[int, list[VideoClip]]
"""By the result's place in the summary."""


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


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("policyserve.jobs.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shown = (
        "number",
        "signed",
        "interval",
        "percent",
        "verdict",
        "limit",
        "conditions",
        "settling",
    )
    for name in shown:
        environment.filters[name] = getattr(wording, name)
    environment.filters["short"] = jinja2.pass_context(lambda page, name: page["shorts"][name])
    environment.filters["label"] = jinja2.pass_context(lambda page, name: page["labels"][name])
    return environment.get_template("report.html.jinja")


def render_report(spec: JobSpec, summary: Summary, traces: list[Trace | None], clips: Clips) -> str:
    groups, comparisons = by_conditions(summary["results"]), summary["comparisons"]
    results = [result for group in groups for result in ranked(group)]
    names = standing(summary)
    means = [x for r in results for x in r["confidence_interval"] or [r["mean_return"]]]
    gaps = [x for c in comparisons for x in c["confidence_interval"] or [c["difference"]]]
    trace_of = {id(result): it for result, it in zip(summary["results"], traces, strict=True) if it}
    return _template().render(
        spec=spec,
        summary=summary,
        answer=answer(summary),
        names=names,
        shorts=wording.short_names(names),
        labels=wording.labels(names),
        groups=[{result["policy"]: result for result in group} for group in groups],
        verdicts={(v["policy"], wording.conditions(v)): v for v in summary.get("verdicts", ())},
        results=results,
        checked=wording.checked(results, wording.labels(names)),
        to_time_limit=wording.run_to_time_limit(results),
        behaviour=[_behaviour(group, trace_of) for group in groups] if trace_of else [],
        clips=[(summary["results"][number], its) for number, its in clips.items()],
        bar_width=100 / _BINS,
        mean_axis=Axis(means),
        gap_axis=Axis([0.0, *gaps]),
        return_axis=Axis(x for r in results for x in (r["min_return"], r["max_return"])),
    )


def _behaviour(
    group: list[Result], trace_of: Mapping[int, Trace]
) -> list[tuple[Result, dict[str, Strip]]]:
    """Policies that met the same conditions share their scales, so that they can be compared."""
    traced = [(result, trace_of[id(result)]) for result in group if id(result) in trace_of]
    series = [{**trace["actions"], "reward": trace["rewards"]} for _, trace in traced]
    steps = max((trace["steps"] for _, trace in traced), default=0)

    def strip(name: str, points: Points) -> Strip:
        values = [value for each in series for _, value in each.get(name, ())]
        return Strip(points, steps, min(values), max(values))

    return [
        (result, {name: strip(name, points) for name, points in each.items() if points})
        for (result, _), each in zip(traced, series, strict=True)
    ]
