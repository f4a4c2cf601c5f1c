"""`log report`: read the log, and put together what it says."""

import os
from collections.abc import Sequence
from typing import Any

from policyserve.decisions.compare import log_compare
from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.reading.join import joined_parts
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.decisions.report.activity import MOST_MEASURES, Activity
from policyserve.decisions.report.answer import answer, attention
from policyserve.decisions.report.buckets import SECOND
from policyserve.decisions.report.observed import Observed, wanted_columns, with_values
from policyserve.decisions.report.page import render_report
from policyserve.decisions.report.times import iso
from policyserve.errors import InputError
from policyserve.process.progress import reporting
from policyserve.storage import Location
from policyserve.wire.observations import describe_value


def log_report(
    uri: Uri,
    out: Uri | None = None,
    *,
    baseline: str | None = None,
    max_regression: float = 0.0,
    by: str | None = None,
    limits: str | Sequence[str] | None = None,
    since: Since = None,
    where: Where = None,
    progress: bool = False,
) -> dict[str, Any]:
    """How each policy in a decision log is doing, and what needs a look.

    Args:
        out: A file or URI for the page.
        baseline: The policy that the others are held against. The default is the oldest that still
            acted when the newest came.
        by: A tag, such as `site`, by whose values everything is also given.
        max_regression, limits, since, where: As for `log_compare`, which gives the `verdicts`.

    Returns:
        `answer` and `attention` are sentences. `results`, `over_time` and `groups` have each
        policy's figures. Each item of `drift` names a `field` and the `tags` at which it drifted.
    """
    criteria, page = Criteria.of(max_regression, by, limits), _page_at(out)
    activity, observed = Activity(by), Observed(by)
    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        if baseline is not None:
            log.newest(baseline, "baseline")
        for episodes in joined_parts(log, wanted_columns, with_values):
            activity.add(episodes)
            observed.add(episodes)
        drift, notes = observed.drift()
    if (baseline := baseline or activity.incumbent()) is None:
        raise InputError(f"{log.root} has no decisions{' since that time' * bool(since)}.")
    compared = log_compare(
        uri,
        baseline,
        max_regression=max_regression,
        by=by,
        limits=limits,
        since=log.since,
        where=where,
        progress=progress,
    )
    if activity.has_more_measures:
        notes.append(f"The log has more than {MOST_MEASURES} measures, and the rest are not shown.")
    width, over_time = activity.over_time()
    found: dict[str, Any] = {
        "start": iso(activity.first),
        "end": iso(activity.last),
        "baseline": baseline,
        "results": activity.results(),
        "verdicts": compared["verdicts"],
        "drift": [it.item for it in drift],
        "groups": activity.by_tag(),
        "bucket_s": width / SECOND,
        "over_time": over_time,
        "worst_episodes": activity.worst,
        "notes": compared["notes"] + notes,
        "skipped_files": sorted({*log.skipped, *compared["skipped_files"]}),
        "report": page and str(page),
    }
    found = {"answer": answer(found), "attention": attention(found, criteria)} | found
    if page:
        page.write_bytes(render_report(found, drift, by, str(log.where)).encode())
    return found


def _page_at(out: Any) -> Location | None:
    """Checked first, since a large log takes a while to read."""
    if out is None:
        return None
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(
            f"out: expected a file such as report.html, received {describe_value(out)}."
        )
    if (page := Location.parse(out)).is_dir():
        raise InputError(f"out: {page} is a folder. Name a file, such as {page / 'report.html'}.")
    page.parent.check_writable()
    return page
