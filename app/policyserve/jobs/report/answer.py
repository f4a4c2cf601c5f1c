"""What a job comes to, in a sentence or two."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from policyserve.jobs.report import wording
from policyserve.jobs.report.limit_verdicts import worst_word
from policyserve.jobs.report.results import Result, Summary, Verdict
from policyserve.jobs.report.summary import ranked
from policyserve.jobs.report.wording import interval, listed, number, percent, signed

Shorten = Callable[[str], str]


def standing(summary: Summary) -> list[str]:
    """The policies' names, from the highest mean return over all conditions to the lowest."""
    totals: dict[str, float] = defaultdict(float)
    for result in summary["results"]:
        totals[result["policy"]] += result["mean_return"]
    return sorted(totals, key=lambda name: -totals[name])


def limits_by_word(summary: Summary) -> dict[tuple[str, str], dict[str, list[str]]]:
    """For each limit and policy, the conditions in which it got each verdict."""
    found: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for verdict in summary.get("verdicts", ()):
        for limit in verdict.get("limits", ()):
            by_word = found[limit["limit"], verdict["policy"]]
            by_word.setdefault(limit["verdict"], []).append(wording.conditions(verdict))
    return dict(sorted(found.items(), key=lambda item: item[0][0]))


def answer(summary: Summary) -> str:
    names = standing(summary)
    whole, labels = wording.short_names(names), wording.labels(names)

    def short(name: str) -> str:
        """A rank means nothing in a sentence that is read alone."""
        return whole[name] if labels[name].startswith("#") else labels[name]

    if verdicts := summary.get("verdicts"):
        is_contest = "overall" in summary and len(names) > 1
        winner = f" By return alone, {_of_overall(summary, short)}" if is_contest else ""
        return (_of_limits(verdicts, short) or _of_gate(verdicts, short)) + winner
    if "cross_play" in summary:
        return _of_cross_play(summary["results"], short)
    if "overall" in summary:
        return _of_scenarios(summary, short)
    best, *rest = ranked(summary["results"])
    name, mean = short(best["policy"]), number(best["mean_return"])
    if not rest:
        bounds = interval(best["confidence_interval"])
        return f"{name} has a mean return of {mean}{_where(best)} (95% interval {bounds})."
    lead = summary["comparisons"][0]
    gap = f"{number(lead['difference'])} ({interval(lead['confidence_interval'])})"
    start, other = f"{name} has the highest mean return{_where(best)}, {mean}", rest[0]["policy"]
    if not lead["difference"]:
        return f"{name} and {short(other)} share the highest mean return{_where(best)}, {mean}."
    if lead["significant"]:
        return f"{start}, and beats {short(other)} by {gap}."
    return f"{start}, but its lead over {short(other)}, {gap}, could be chance."


def _of_limits(verdicts: list[Verdict], short: Shorten) -> str | None:
    """None where the returns decide."""
    word = worst_word(verdict["verdict"] for verdict in verdicts)
    found = [(v, it) for v in verdicts for it in v.get("limits", ()) if it["verdict"] == word]
    if not found:
        return None
    if word == "pass":
        names = list(dict.fromkeys(short(verdict["policy"]) for verdict in verdicts))
        limits = listed(list(dict.fromkeys(limit["limit"] for _, limit in found)))
        kept = f"{listed(names)} {'keeps' if len(names) == 1 else 'keep'} {limits}."
        return f"{_of_gate(verdicts, short) if verdicts[0]['baseline'] else 'Pass:'} {kept}"
    verdict, limit = max(found, key=lambda it: it[0]["episodes_needed"] or 0)
    name, settling = short(verdict["policy"]), wording.settling(verdict).capitalize()
    others = {short(v["policy"]) for v in verdicts if v["verdict"] == word} - {name}
    return (
        f"{word.capitalize()}: {name}{_where(verdict)}. {limit['reason']}"
        + f" {settling}." * bool(verdict["episodes_needed"])
        + f" Also {'failing' if word == 'fail' else word}: {listed(sorted(others))}." * bool(others)
    )


def _of_gate(verdicts: list[Verdict], short: Shorten) -> str:
    baseline, margin = short(verdicts[0]["baseline"] or ""), verdicts[0]["max_regression"]
    bar = f"more than {margin:,g} below {baseline}" if margin else f"below {baseline}"
    failed, open_ = ([v for v in verdicts if v["verdict"] == w] for w in ("fail", "inconclusive"))
    candidates = list(dict.fromkeys(verdict["policy"] for verdict in verdicts))
    cleared = [short(c) for c in candidates if all(v["policy"] != c for v in failed + open_)]
    worst = min(failed or open_ or verdicts, key=lambda verdict: verdict["difference"] or 0)
    name, where = short(worst["policy"]), _where(worst)
    gap = f"{signed(worst['difference'])} ({interval(worst['confidence_interval'])})"
    if not (failed or open_):
        if len(verdicts) == 1:
            return f"Pass: {name} is not {bar}{where}. The difference in mean return is {gap}."
        return (
            f"Pass: {listed(cleared)} {'is' if len(cleared) == 1 else 'are'} nowhere {bar}. The "
            f"lowest difference in mean return is {gap}, for {name}{where}."
        )
    found = f"{bar}{where}, with a difference in mean return of {gap}."
    failing = {short(verdict["policy"]) for verdict in failed}
    others = [other for other in map(short, candidates) if other != name]
    groups = {
        ("fails too", "fail too"): [it for it in others if it in failing],
        ("is inconclusive", "are inconclusive"): [
            it for it in others if it not in failing and it not in cleared
        ],
        ("passes", "pass"): cleared,
    }
    rest = [f"{listed(its)} {verbs[len(its) > 1]}" for verbs, its in groups.items() if its]
    if failed:
        return f"Fail: {name} is {found}" + f" Of the others, {'; '.join(rest)}." * bool(rest)
    own = [verdict for verdict in open_ if verdict["policy"] == worst["policy"]]
    hardest = max(own, key=lambda verdict: verdict["episodes_needed"] or 0)
    rest.insert(0, wording.settling(hardest).capitalize())
    return f"Inconclusive: {name} may be {found} {'; '.join(rest)}."


def _of_overall(summary: Summary, short: Shorten) -> str:
    best, second, *_ = summary["overall"]
    name, other, mean = short(best["policy"]), short(second["policy"]), number(best["mean_return"])
    lead = second["behind"]
    if not (lead and lead["difference"]):
        return f"{name} and {other} share the highest mean return overall, {mean}."
    gap = f"{number(lead['difference'])} ({interval(lead['confidence_interval'])})"
    if lead["significant"]:
        return f"{name} is best overall, with a mean return of {mean}, and beats {other} by {gap}."
    return (
        f"{name} has the highest mean return overall, {mean}, but its lead over {other}, {gap}, "
        "could be chance."
    )


def _of_scenarios(summary: Summary, short: Shorten) -> str:
    best, *others = summary["overall"]
    own = {r["scenario"]: r for r in summary["results"] if r["policy"] == best["policy"]}
    worst = summary["worst_scenarios"][best["policy"]]
    weakest = (
        f"worst scenario is {worst}, with a mean return of {number(own[worst]['mean_return'])}"
    )
    if not others:
        return f"For {short(best['policy'])}, the {weakest}."
    trailing = [name for name in own if name not in best["best_in"]]
    where = f"trails in {listed(trailing)}" if trailing else "trails in no scenario"
    return f"{_of_overall(summary, short)} {short(best['policy'])} {where}. Its {weakest}."


def _of_cross_play(results: list[Result], short: Shorten) -> str:
    """From both sides, since one of them may have the advantage."""
    wins: dict[str, list[float]] = defaultdict(list)
    for r in results:
        if r["policy"] != r["opponent"]:
            wins[r["policy"]].append(r["win_rate"])
            wins[r["opponent"]].append(max(1 - r["win_rate"] - r["draw_rate"], 0))
    shares = {name: round(sum(rates) / len(rates), 9) for name, rates in wins.items()}
    best, second, *_ = sorted(shares, key=lambda name: -shares[name])
    return (
        f"{short(best)} wins {percent(shares[best])} of its episodes against the others, counting "
        f"both sides. Next is {short(second)}, with {percent(shares[second])}."
    )


def _where(item: Mapping[str, Any]) -> str:
    text = wording.conditions(item)
    return f" in {text}" if item.get("scenario") else f" {text}".rstrip()
