"""`log compare`: what each policy earned in service, beside a baseline."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.plays import Plays
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.jobs.report.statistics import shared_confidence
from policyserve.process.progress import reporting


def log_compare(
    uri: Uri,
    baseline: str,
    *,
    max_regression: float = 0.0,
    by: str | None = None,
    limits: str | Sequence[str] | None = None,
    since: Since = None,
    where: Where = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Compare the returns in a decision log. It may be called as often as you like.

    Args:
        baseline: The ID of the policy that the others are held against.
        max_regression: How much less than the baseline a policy may earn, and still pass.
        by: A tag, such as `site`. Policies are compared within each value, and then combined.
        limits: Bounds on the mean of a measure for each episode, such as `violations<=0.1`.
        since: Take the episodes that began after this time, or this long ago.
        where: Take the episodes that have these tags.

    Returns:
        `results` has each policy's whole `episodes` and their `mean_return`. `verdicts` has pass,
        fail or inconclusive for each policy but the baseline, with its `reason`, its `limits`, and
        in `groups` a row for each value of the tag. Returns are compared only over the times when
        both played.
    """
    criteria = Criteria.of(max_regression, by, limits)
    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        with closing(Plays(log.newest(baseline, "baseline"), criteria)) as plays:
            plays.read(log)
            plays.check_names()
            others = sorted(plays.policies.keys() - {baseline})
            verdicts = [it.verdict(shared_confidence(len(others))) for it in plays.compare(others)]
    return {
        "results": [{"policy": it} | plays.policies[it].result() for it in (baseline, *others)],
        "verdicts": verdicts,
        "notes": _notes(plays)
        + [
            f"The log names no alias that chose {it['policy']}, so its verdict assumes that it "
            f"and {baseline} had the same kind of callers."
            for it in verdicts
            if it["episodes"] and not it["chosen_by_alias"]
        ],
        "skipped_files": log.skipped,
    }


def _notes(plays: Plays) -> list[str]:
    notes = [
        f"{name} served {len(it.versions)} versions, which count as one. --since takes only "
        "later episodes."
        for name, it in sorted(plays.policies.items())
        if len(it.versions) > 1
    ]
    if any(it.left_out for it in plays.policies.values()):
        notes.append("Episodes that are left out are in no mean, but widen the intervals.")
    if any(it.overridden for it in plays.policies.values()):
        notes.append("What an overriding action earned counts as the policy's own.")
    if plays.other_spaces:
        names = ", ".join(sorted({f"{it.policy} ({it.version})" for it in plays.other_spaces}))
        notes.append(f"Left out, for having other spaces than the baseline: {names}.")
    if plays.unnamed:
        notes.append(f"{plays.unnamed:,} decisions lack an episode_id or a step.")
    return notes
