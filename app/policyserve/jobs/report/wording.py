"""Numbers and verdicts as the terminal and the report both show them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from policyserve.jobs.report.results import Comparison, LimitVerdict, Result, Verdict

KEPT = {"pass": "kept", "inconclusive": "unsettled", "fail": "broken"}
"""What a verdict means for a limit."""

_LONGEST_LABEL = 24
_MOST_NAMED = 4
_TRIAL = re.compile(
    r"_[0-9a-f]{5}_(?P<number>\d{5})(_\d+)?(_(?P<settings>[^/]*?=[^/]*?))?"
    r"(_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d)?(/checkpoint_(?P<checkpoint>\d+))?$"
)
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


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def verdict(comparison: Comparison) -> str:
    return "better" if comparison["significant"] else "could be chance"


def signed(value: float | None) -> str:
    return f"+{number(value)}" if value and value > 0 else number(value)


def limit(verdict: LimitVerdict) -> str:
    word = KEPT[verdict["verdict"]]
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
    paths = _trimmed([name.split("/") for name in names])
    return {name: "/".join(path) for name, path in zip(names, paths, strict=True)}


def labels(ranked_names: list[str]) -> dict[str, str]:
    """A long name gives way to what tells it from the others, or else to its rank."""
    short = short_names(ranked_names)
    long = [name for name in ranked_names if len(short[name]) > _LONGEST_LABEL]
    taken = {short[name] for name in ranked_names}
    for texts in (*_of_trials(long), _unshared([short[name] for name in long])):
        fit = all(0 < len(text) <= _LONGEST_LABEL for text in texts)
        if fit and len(set(texts) - taken) == len(long):
            return short | dict(zip(long, texts, strict=True))
    return short | {name: f"#{ranked_names.index(name) + 1}" for name in long}


def _of_trials(names: list[str]) -> Iterator[list[str]]:
    """Ways to name Tune's checkpoints, the most telling first."""
    trials = [found for name in names if (found := _TRIAL.search(name))]
    if len(trials) < len(names):
        return
    settings = [(it["settings"] or "").split(",") for it in trials]
    varied = [",".join(s for s in own if any(s not in it for it in settings)) for own in settings]
    numbers = [f"trial {int(it['number'])}" for it in trials]
    saved = [f"checkpoint {int(it['checkpoint'] or 0)}" for it in trials]
    yield varied
    yield numbers
    yield [f"{number}, {checkpoint}" for number, checkpoint in zip(numbers, saved, strict=True)]


def _unshared(names: list[str]) -> list[str]:
    """Without the words that all of them start or end with."""
    words = [re.findall(r"[^/_-]+[/_-]*|[/_-]+", name) for name in names]
    return ["".join(it).strip("/_-") for it in _trimmed(words)]


def _trimmed(lists: list[list[str]]) -> list[list[str]]:
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while len(lists) > 1 and all(any(it[rest]) and it[end] == lists[0][end] for it in lists):
            lists = [it[rest] for it in lists]
    return lists
