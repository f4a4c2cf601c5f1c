"""A job's results as text."""

from collections.abc import Callable, Mapping

from policyserve.cli.tables import print_rows, print_table
from policyserve.jobs.report import wording
from policyserve.jobs.report.answer import answer, limits_by_word, standing
from policyserve.jobs.report.results import CrossPlay, InfoDifference, Result, Summary
from policyserve.jobs.report.summary import by_conditions, is_large, ranked
from policyserve.jobs.report.wording import conditions, interval, number, percent, signed

Names = Mapping[str, str]


def print_summary(summary: Summary) -> None:
    results = [result for group in by_conditions(summary["results"]) for result in ranked(group)]
    first, last_seed = results[0], summary["seed"] + results[0]["episodes"] - 1
    names, fixed_opponent = standing(summary), "opponent" in first and "cross_play" not in summary
    short, label = wording.short_names(names), wording.labels(names)
    print(
        f"{summary['env']}, seeds {summary['seed']} to {last_seed}, "
        f"{'sampled' if first['explore'] else 'greedy'} actions, "
        f"at most {summary['max_steps']} steps"
        + (f", against {first['opponent']}" if fixed_opponent else "")
    )
    for name in names:
        if label[name] != short[name]:
            print(f"{label[name]} is {short[name]}")
    if len(names) > 1:
        _print_overall(summary, label)
    if is_large(summary):
        _print_grid(summary, names, label)
        _print_measure_ranges(results, names, label)
        _print_limit_counts(summary, label)
    else:
        _print_each_result(summary, results, label)
    lines = [f"check: {line}" for line in wording.checked(summary["results"], label)]
    lines += [f"note: {note}" for note in summary["notes"]]
    if summary["dataset"]:
        lines.append(f"dataset: {summary['dataset']}")
    if summary["uri"]:
        folder, mark, query = summary["uri"].partition("?")
        lines.append(f"report: {folder}/report.html{mark}{query}")
    if lines:
        print("", *lines, sep="\n")
    if len(results) > 1 or "verdicts" in summary:
        print("", answer(summary), sep="\n")


def _print_each_result(summary: Summary, results: list[Result], label: Names) -> None:
    for matrices in summary.get("cross_play", ()):
        _print_cross_play(matrices, label)
    if "cross_play" not in summary:
        _print_scores(results, label, summary.get("worst_scenarios", {}))
        _print_agents(results, label)
    _print_measures(results, label)
    print_rows(
        {"guards altered": label[r["policy"]], "": conditions(r)}
        | {kind: percent(share) for kind, share in r["interventions"].items()}
        for r in results
        if "interventions" in r
    )
    if "cross_play" not in summary and not any(v["baseline"] for v in summary.get("verdicts", ())):
        _print_comparisons(summary, label)
    _print_verdicts(summary, label)


def _print_overall(summary: Summary, label: Names) -> None:
    count = len(by_conditions(summary["results"]))
    print_rows(
        {
            "overall": label[it["policy"]],
            "mean": number(it["mean_return"]),
            "95% interval": interval(it["confidence_interval"]),
            "behind the best": _gap(it["behind"], number) if it["behind"] else "",
            "best in": f"{len(it['best_in'])} of {count}",
            "worst scenario": summary["worst_scenarios"][it["policy"]],
        }
        for it in summary.get("overall", ())
    )


def _print_grid(summary: Summary, names: list[str], label: Names) -> None:
    """A row for each scenario. The rest is in the report, and in `--json`."""
    words = {(v["policy"], v["scenario"]): v["verdict"] for v in summary.get("verdicts", ())}
    best_in = {it["policy"]: it["best_in"] for it in summary["overall"] if len(names) > 1}
    cells = {(r["policy"], r["scenario"]): r for r in summary["results"]}
    scenarios = list(dict.fromkeys(scenario for _, scenario in cells))

    def cell(name: str, scenario: str) -> str:
        mean = number(cells[name, scenario]["mean_return"])
        mark = "*" if scenario in best_in.get(name, ()) else " "
        return f"{words.get((name, scenario), '')} {mean:>7}{mark}".lstrip()

    print_table(
        ["mean return" + " (* best)" * bool(best_in), *(f"{label[name]} " for name in names)],
        [[scenario, *(cell(name, scenario) for name in names)] for scenario in scenarios],
    )


def _print_limit_counts(summary: Summary, label: Names) -> None:
    print_table(
        ["limit", "policy", *(f"{it} in" for it in wording.KEPT.values())],
        [
            [limit, label[name], *(str(len(by_word.get(it, ()))) for it in wording.KEPT)]
            for (limit, name), by_word in limits_by_word(summary).items()
        ],
        names=2,
    )


def _print_measure_ranges(results: list[Result], names: list[str], label: Names) -> None:
    rows = []
    for measure in results[0].get("info", {}):
        for name in names:
            means = {
                r["scenario"]: r["info"][measure]["mean"] for r in results if r["policy"] == name
            }
            if known := {it: mean for it, mean in means.items() if mean is not None}:
                ends = (pick(known, key=known.__getitem__) for pick in (min, max))
                mean = number(sum(known.values()) / len(known))
                rows.append(
                    [measure, label[name], mean, *(f"{number(known[it])} in {it}" for it in ends)]
                )
    print_table(["measure", "policy", "mean", "lowest", "highest"], rows, names=2)


def _gap(gap: InfoDifference, show: Callable[[float | None], str]) -> str:
    return show(gap["difference"]) + " (chance?)" * (not gap["significant"])


def _print_scores(results: list[Result], label: Names, worst: Names) -> None:
    several, limited = len(by_conditions(results)) > 1, wording.run_to_time_limit(results)
    print_rows(
        {
            "policy": label[r["policy"]],
            "": r.get("scenario", "")
            + " (worst)" * (several and worst[r["policy"]] == r["scenario"]),
            "mean": number(r["mean_return"]),
            "95% interval": interval(r["confidence_interval"]),
            "IQM": number(r["interquartile_mean"]),
            "std": number(r["std_return"]),
            **{f"{p}%": number(r["percentiles"][p]) for p in ("5", "50", "95")},
            "length": number(r["mean_length"]),
            "truncated": "" if limited else percent(r["truncated_share"]),
            "won": percent(r["win_rate"]) if "win_rate" in r else "",
            "drawn": percent(r["draw_rate"]) if "draw_rate" in r else "",
        }
        for r in results
    )


def _print_agents(results: list[Result], label: Names) -> None:
    print_rows(
        {
            "agent": f"{label[r['policy']]}: {agent}" if len(label) > 1 else agent,
            "": r.get("scenario", ""),
            "mean": number(mean),
        }
        for r in results
        for agent, mean in (r["mean_agent_returns"] or {}).items()
    )


def _print_cross_play(matrices: CrossPlay, label: Names) -> None:
    names, scenario = matrices["policies"], matrices["scenario"]
    title = f"{f'{scenario}: ' if scenario else ''}first agent's return (won)"
    print_rows(
        {title: label[name]}
        | {
            f"vs {label[other]}": f"{number(mean)} ({percent(won)})"
            for other, mean, won in zip(names, *row, strict=True)
        }
        for name, *row in zip(names, matrices["mean_returns"], matrices["win_rates"], strict=True)
    )


def _print_measures(results: list[Result], label: Names) -> None:
    for name, first in results[0].get("info", {}).items():
        title = name if name.endswith(f":{first['reduction']}") else f"{name}:{first['reduction']}"
        print_rows(
            {
                title: label[r["policy"]],
                "": conditions(r),
                "mean": number(r["info"][name]["mean"]),
                "95% interval": interval(r["info"][name]["confidence_interval"]),
            }
            for r in results
        )


def _print_comparisons(summary: Summary, label: Names) -> None:
    comparisons = summary["comparisons"]
    pairing = "paired by seed" if summary["repeatable"] else "unpaired"
    coverage = "joint 95%" if len(comparisons) > 1 else "95% interval"
    print_rows(
        {
            pairing: f"{label[c['policy']]} vs {label[c['baseline']]}",
            "": c.get("scenario", ""),
            "difference": number(c["difference"]),
            coverage: interval(c["confidence_interval"]),
            "P(improvement)": percent(c["probability_of_improvement"]),
            "verdict": wording.verdict(c),
        }
        | {f"in {name}": _gap(gap, signed) for name, gap in c.get("info", {}).items()}
        for c in comparisons
    )


def _print_verdicts(summary: Summary, label: Names) -> None:
    print_rows(
        {
            f"gate on {label[v['baseline']]}" if v["baseline"] else "gate": label[v["policy"]],
            "": conditions(v),
            "difference": signed(v["difference"]) if v["baseline"] else "",
            "95% interval": interval(v["confidence_interval"]) if v["baseline"] else "",
            **{it["limit"]: wording.limit(it) for it in v.get("limits", ())},
            "verdict": v["verdict"],
            "episodes to settle": f"about {n:,}" if (n := v["episodes_needed"]) else "",
        }
        for v in summary.get("verdicts", ())
    )
