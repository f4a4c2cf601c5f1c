"""`report.html`: one page with its plots drawn in, and no script or outside file."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

from policyserve.jobs.report import wording
from policyserve.jobs.report.answer import answer, limits_by_word, standing
from policyserve.jobs.report.layout.charts import BINS, Axis, Strip
from policyserve.jobs.report.layout.rendering import render
from policyserve.jobs.report.results import Result, Summary
from policyserve.jobs.report.summary import by_conditions, is_large, ranked
from policyserve.jobs.spec import JobSpec
from policyserve.rollouts.traces import Points, Trace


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


def render_report(spec: JobSpec, summary: Summary, traces: list[Trace | None], clips: Clips) -> str:
    groups, comparisons = by_conditions(summary["results"]), summary["comparisons"]
    results = [result for group in groups for result in ranked(group)]
    names = standing(summary)
    means = [x for r in results for x in r["confidence_interval"] or [r["mean_return"]]]
    gaps = [x for c in comparisons for x in c["confidence_interval"] or [c["difference"]]]
    trace_of = {id(result): it for result, it in zip(summary["results"], traces, strict=True) if it}
    return render(
        "jobs/report/report.html.jinja",
        spec=spec,
        summary=summary,
        answer=answer(summary),
        names=names,
        shorts=wording.short_names(names),
        labels=wording.labels(names),
        groups=[_in_order(group, names) for group in groups],
        verdicts={(v["policy"], wording.conditions(v)): v for v in summary.get("verdicts", ())},
        overall={it["policy"]: it for it in summary.get("overall", ())},
        shades=_shades(groups),
        limits=limits_by_word(summary),
        is_large=is_large(summary),
        results=results,
        checked=wording.checked(results, wording.labels(names)),
        to_time_limit=wording.run_to_time_limit(results),
        behaviour=[_behaviour(group, trace_of) for group in groups] if trace_of else [],
        clips=[(summary["results"][number], its) for number, its in clips.items()],
        bar_width=100 / BINS,
        mean_axis=Axis(means),
        gap_axis=Axis([0.0, *gaps]),
        return_axis=Axis(x for r in results for x in (r["min_return"], r["max_return"])),
    )


def _in_order(group: list[Result], names: list[str]) -> dict[str, Result]:
    return {it["policy"]: it for it in sorted(group, key=lambda it: names.index(it["policy"]))}


def _shades(groups: list[list[Result]]) -> dict[tuple[str, str | None], int | None]:
    """How far each is behind its scenario's best, in percent of the widest such gap."""
    gaps = {
        (it["policy"], it.get("scenario")): ranked(group)[0]["mean_return"] - it["mean_return"]
        for group in groups
        for it in group
    }
    widest = max(gaps.values())
    return {cell: round(100 * gap / widest) if gap else None for cell, gap in gaps.items()}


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
