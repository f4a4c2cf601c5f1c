"""The log's `report.html`: one page with its plots drawn in, and no script or outside file."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any

import numpy as np

from policyserve.decisions.report import answer
from policyserve.decisions.report.buckets import SECOND
from policyserve.decisions.report.observed import Drift
from policyserve.decisions.report.times import to_the_minute
from policyserve.jobs.report.layout.charts import Axis, Lines, TimeAxis
from policyserve.jobs.report.layout.rendering import render
from policyserve.jobs.report.limit_verdicts import worst_word

Row = dict[str, Any]

_MOST_PICTURES, _MOST_POINTS = 6, 400
_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1), ("millisecond", 0.001))


def render_report(report: Row, drift: list[Drift], by: str | None, where: str) -> str:
    names = [it["policy"] for it in report["results"]]
    times = [_seconds(it["time"]) for it in report["over_time"]]
    axis = TimeAxis(times[0], times[-1])

    def lines(value: Callable[[Row], float | None], is_share: bool = False) -> Lines:
        series: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
        for time, row in zip(times, report["over_time"], strict=True):
            if (found := value(row)) is not None:
                series[row["policy"]].append((time, found))
        return Lines(axis, list(series.values()), is_share=is_share)

    def mean_of(measure: str) -> Lines:
        return lines(lambda row: row["info"][measure])

    def share(name: str) -> Lines:
        return lines(lambda row: row[name] if row["decisions"] else None, is_share=True)

    measures = list(report["results"][0]["info"])
    groups: dict[str | None, dict[str, Row]] = defaultdict(dict)
    for row in report["groups"]:
        groups[row["tags"][by]][row["policy"]] = row
    means = [it["mean_return"] for it in report["groups"] if it["mean_return"] is not None]
    verdicts = {it["policy"]: it for it in report["verdicts"]}
    return render(
        "decisions/report/report.html.jinja",
        report=report,
        names=names,
        by=by,
        where=where,
        word=worst_word(it["verdict"] for it in verdicts.values()) if verdicts else "",
        verdicts=verdicts,
        measures=measures,
        bucket=_duration(report["bucket_s"]),
        has_times=times[0] < times[-1],
        has_episodes=any(it["episodes"] for it in report["results"]),
        returns=lines(lambda row: row["mean_return"]),
        measured={name: mean_of(name) for name in measures},
        shares={name: share(name) for name in ("share", "guarded_share", "overridden_share")},
        groups=groups,
        group_axis=Axis(means or [0.0]),
        differences={
            (name, row["tags"][by]): row
            for name, verdict in verdicts.items()
            for row in verdict.get("groups", ())
        },
        drifting={it["tags"].get(by) for it in report["drift"]},
        pictures=[_picture(it) for it in drift[:_MOST_PICTURES]],
        at=answer.at,
        change=answer.change,
        period=answer.period,
        to_the_minute=to_the_minute,
    )


def _picture(drift: Drift) -> tuple[Row, Lines, tuple[float, float]]:
    """The field's mean over time, and the span in which it drifted."""
    windows, finding = drift.windows, drift.finding
    firsts = np.arange(0, len(windows.time), 1 + len(windows.time) // _MOST_POINTS)
    sums = np.add.reduceat(windows.bucket_mean[:, finding.column] * windows.counts, firsts)
    means, times = sums / np.add.reduceat(windows.counts, firsts), windows.time / SECOND
    points = list(zip(times[firsts].tolist(), means.tolist(), strict=True))
    marked = finding.since / SECOND, finding.until / SECOND if finding.until else times[-1]
    return drift.item, Lines(TimeAxis(times[0], times[-1]), [points]), marked


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _duration(seconds: float) -> str:
    unit, size = next(it for it in _UNITS if seconds >= it[1])
    return unit if seconds == size else f"{seconds / size:g} {unit}s"
