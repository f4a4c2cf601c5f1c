"""What a log comes to, in sentences: how each policy is doing, and what needs a look."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.report.times import to_the_minute
from policyserve.jobs.report.wording import interval, listed, number, percent, signed

Row = dict[str, Any]

_OFTEN = 0.1
"""Of decisions that are guarded or overridden, and of episodes that are left out."""
_LEAST_AT_A_SITE = 10
"""Of such decisions. Among many sites, some have a high share of a few by chance."""
_MOST_DRIFTS = 8
_WORDS = {"pass": "passes", "fail": "fails", "inconclusive": "is not settled"}
_REFERENCES = {"filter": "in training", "past": "before", "others": "elsewhere"}


def answer(report: Row) -> list[str]:
    """A line for each policy, with those that are judged first."""
    verdicts = {it["policy"]: it for it in report["verdicts"]}
    lines = []
    for result in sorted(report["results"], key=lambda it: it["policy"] not in verdicts):
        name, count = result["policy"], result["episodes"]
        earned = (
            f"has a mean return of {number(result['mean_return'])} in {_counted(count, 'episode')}"
            if count
            else f"has made {_counted(result['decisions'], 'decision')}, and has no whole episode"
        )
        if (verdict := verdicts.get(name)) is None:
            role = ", the baseline," if verdicts and name == report["baseline"] else ""
            lines.append(f"{name}{role} {earned}.")
            continue
        line = f"{name} {_WORDS[verdict['verdict']]}. {verdict['reason']}"
        if bounds := verdict["confidence_interval"]:
            gap = f"{signed(verdict['difference'])} ({interval(bounds)})"
            lines.append(f"{line} Its return differs from {verdict['baseline']}'s by {gap}.")
        else:
            lines.append(f"{line} It {earned}.")
    return lines


def attention(report: Row, criteria: Criteria) -> list[str]:
    lines = [*_of_drift(report["drift"]), *_of_verdicts(report["verdicts"])]
    for result in report["results"]:
        groups = [it for it in report["groups"] if it["policy"] == result["policy"]]
        lines += _of_policy(result, groups)
        if result["policy"] == report["baseline"]:
            lines += _of_baseline(result, criteria)
    if count := len(report["skipped_files"]):
        lines.append(f"{_counted(count, 'file')} of the log could not be read.")
    return lines


def at(tags: Iterable[Row]) -> str:
    """Such as ` at site s01 and s02`. Each has one tag, or none."""
    pairs = [pair for it in tags for pair in it.items() if pair[1] is not None]
    return f" at {pairs[0][0]} {listed([value for _, value in pairs])}" if pairs else ""


def change(item: Row) -> str:
    """What a field did."""
    value, usual = f"{item['value']:.4g}", f"{item['usual']:.4g} {_REFERENCES[item['reference']]}"
    if item["kind"] == "stuck":
        return f"stuck at {value}"
    if item["kind"] == "shifted" or not item["usual"]:
        return f"moved to a mean of {value}, from {usual}"
    ratio = item["value"] / item["usual"]
    times = f"{float(f'{max(ratio, 1 / ratio):.2g}'):,.10g}"
    return f"about {times} times {'larger' if ratio > 1 else 'smaller'} ({value}, and {usual})"


def period(item: Row) -> str:
    if item["until"]:
        return f"from {to_the_minute(item['since'])} to {to_the_minute(item['until'])} UTC"
    return f"since {to_the_minute(item['since'])} UTC"


def _of_drift(items: list[Row]) -> Iterator[str]:
    alike = defaultdict(list)
    for item in sorted(items, key=lambda it: it["until"] is not None):
        alike[item["field"], item["kind"], item["until"] is None].append(item)
    for (field, _, lasts), (first, *others) in list(alike.items())[:_MOST_DRIFTS]:
        also = at(it["tags"] for it in others)
        yield (
            f"{field}{at([first['tags']])} {'has been' if lasts else 'was'} {change(first)} "
            f"{period(first)}." + f" The like was found{also}." * bool(also)
        )
    if rest := len(alike) - min(len(alike), _MOST_DRIFTS):
        yield f"Drift was found in {_counted(rest, 'more case')}."


def _of_verdicts(verdicts: list[Row]) -> Iterator[str]:
    for verdict in verdicts:
        name, line = verdict["policy"], -verdict["max_regression"]
        if verdict["verdict"] == "fail":
            yield f"{name} fails against {verdict['baseline']}. Roll back if it is still live."
            continue
        rows = [it for it in verdict.get("groups", ()) if it["confidence_interval"]]
        if where := at(it["tags"] for it in rows if it["confidence_interval"][1] < line):
            yield f"{name} earns clearly less than {verdict['baseline']}{where}."


def _of_policy(result: Row, groups: list[Row]) -> Iterator[str]:
    name = result["policy"]
    for share, what in (
        ("overridden_share", "overridden"),
        ("guarded_share", "changed by a guard"),
    ):
        enough = (it for it in groups if round(it[share] * it["decisions"]) >= _LEAST_AT_A_SITE)
        often = sorted((it for it in enough if it[share] >= _OFTEN), key=lambda it: -it[share])
        if result[share] >= _OFTEN:
            yield f"{percent(result[share])} of {name}'s actions were {what}."
        elif where := at(it["tags"] for it in often):
            most = f"{'Up to ' * (len(often) > 1)}{percent(often[0][share])}"
            yield f"{most} of {name}'s actions{where} were {what}."
    # Each caller may have an episode under way.
    lost, begun = result["left_out"] - max(len(groups), 1), result["left_out"] + result["episodes"]
    if result["episodes"] and lost >= _OFTEN * begun:
        yield (
            f"{result['left_out']:,} of {name}'s {begun:,} episodes are not whole. `log compare` "
            "says why."
        )


def _of_baseline(result: Row, criteria: Criteria) -> Iterator[str]:
    """It gets no verdict, but may be outside a limit too."""
    for limit, measure in zip(criteria.limits, criteria.measures(), strict=True):
        mean = result["info"].get(measure.key) if measure.reduction == "sum" else None
        if mean is not None and not limit.holds(mean):
            yield f"{result['policy']} has a mean of {number(mean)}, which is outside {limit}."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
