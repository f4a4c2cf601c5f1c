"""Numbers and verdicts as the terminal and the report both show them."""

from collections.abc import Mapping
from typing import Any

from policyserve.jobs.report.results import Comparison, LimitVerdict, Result, Verdict

_LONGEST_LABEL = 24
_CHECKED = {
    "episodes": "The first episodes agree with RLlib's own sampler.",
    "actions": "The actions agree with RLlib's, and the episodes are unchecked.",
    None: "Not compared with RLlib.",
}


def number(value: float | None) -> str:
    """About four significant digits, with an exponent only at the extremes."""
    if value is None:
        return "n/a"
    size = abs(value)
    if size and not 1e-3 <= size < 1e9:
        return f"{value:.2e}"
    decimals = 0 if size >= 1e4 else 1 if size >= 100 or not size else 2 if size >= 1 else 4
    return f"{value:,.{decimals}f}"


def interval(bounds: list[float] | None) -> str:
    return "n/a" if bounds is None else f"{number(bounds[0])} to {number(bounds[1])}"


def percent(share: float) -> str:
    """0% and 100% mean exactly that."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def verdict(comparison: Comparison) -> str:
    return "better" if comparison["significant"] else "could be chance"


def signed(value: float | None) -> str:
    return f"+{number(value)}" if value and value > 0 else number(value)


def limit(verdict: LimitVerdict) -> str:
    word = {"pass": "kept", "fail": "broken", "inconclusive": "unsettled"}[verdict["verdict"]]
    return f"{number(verdict['mean'])} ({interval(verdict['confidence_interval'])}) {word}"


def settling(verdict: Verdict) -> str:
    """Empty unless it is inconclusive."""
    if verdict["verdict"] != "inconclusive":
        return ""
    if needed := verdict["episodes_needed"]:
        return f"about {needed:,} episodes would settle it"
    return "it lies on the margin, so more episodes may not settle it"


def conditions(item: Mapping[str, Any]) -> str:
    """Of a result, a comparison or a verdict. Empty in a job without scenarios or opponents."""
    scenario, opponent = item.get("scenario"), item.get("opponent")
    return " ".join(filter(None, [scenario, opponent and f"against {opponent}"]))


def checked(results: list[Result], label: Mapping[str, str]) -> list[str]:
    """A sentence for each outcome of the check, which names its policies if it is not of all."""
    names: dict[str, dict[str, None]] = {}
    for result in results:
        text = f"{_CHECKED[result.get('checked')]} {result.get('checked_reason') or ''}".rstrip()
        names.setdefault(text, {})[label[result["policy"]]] = None
    return [f"{', '.join(its)}: " * (len(names) > 1) + text for text, its in names.items()]


def run_to_time_limit(results: list[Result]) -> bool:
    """Then truncation is how the env ends, and nothing to point out."""
    return all(r["truncated_share"] == 1 and not r["capped_episodes"] for r in results)


def short_names(names: list[str]) -> dict[str, str]:
    """Paths without the folders that all of them start or end with."""
    paths = [name.split("/") for name in names]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while len(paths) > 1 and all(any(p[rest]) and p[end] == paths[0][end] for p in paths):
            paths = [path[rest] for path in paths]
    return {name: "/".join(path) for name, path in zip(names, paths, strict=True)}


def labels(ranked_names: list[str]) -> dict[str, str]:
    """For use below the ranking. A long name, such as a Tune trial's, gives way to its rank."""
    short = short_names(ranked_names)
    return {
        name: short[name] if len(short[name]) <= _LONGEST_LABEL else f"#{rank}"
        for rank, name in enumerate(ranked_names, 1)
    }
