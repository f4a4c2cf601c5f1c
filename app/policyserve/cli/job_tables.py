"""A job's results as text."""

from collections.abc import Sequence

from policyserve.jobs.report.results import Summary
from policyserve.jobs.report.summary import ranked
from policyserve.jobs.report.wording import interval, labels, number, percent, short_names, verdict


def print_summary(summary: Summary) -> None:
    results, comparisons = ranked(summary["results"]), summary["comparisons"]
    first, last_seed = results[0], summary["seed"] + results[0]["episodes"] - 1
    names = [result["policy"] for result in results]
    short, label = short_names(names), labels(names)
    if comparisons and label != short:
        short = {name: f"#{rank} {short[name]}" for rank, name in enumerate(names, 1)}
    print(
        f"{summary['env']}, seeds {summary['seed']} to {last_seed}, "
        f"{'sampled' if first['explore'] else 'greedy'} actions, "
        f"at most {summary['max_steps']} steps"
    )
    _print_table(
        ["policy", "mean", "95% interval", "IQM", "std", "5%", "50%", "95%", "length", "truncated"],
        [
            [
                short[r["policy"]],
                number(r["mean_return"]),
                interval(r["confidence_interval"]),
                number(r["interquartile_mean"]),
                number(r["std_return"]),
                *(number(r["percentiles"][p]) for p in ("5", "50", "95")),
                number(r["mean_length"]),
                percent(r["truncated_share"]),
            ]
            for r in results
        ],
    )
    _print_table(
        ["agent", "mean"],
        [
            [f"{label[r['policy']]}: {agent}" if comparisons else agent, number(mean)]
            for r in results
            for agent, mean in (r["mean_agent_returns"] or {}).items()
        ],
    )
    pairing = "paired by seed" if summary["repeatable"] else "unpaired"
    coverage = "joint 95%" if len(comparisons) > 1 else "95% interval"
    _print_table(
        [pairing, "difference", coverage, "P(improvement)", "verdict"],
        [
            [
                f"{label[c['policy']]} vs {label[c['baseline']]}",
                number(c["difference"]),
                interval(c["confidence_interval"]),
                percent(c["probability_of_improvement"]),
                verdict(c),
            ]
            for c in comparisons
        ],
    )
    lines = [f"note: {note}" for note in summary["notes"]]
    if summary["dataset"]:
        lines.append(f"dataset: {summary['dataset']}")
    if summary["uri"]:
        folder, mark, query = summary["uri"].partition("?")
        lines.append(f"report: {folder}/report.html{mark}{query}")
    if lines:
        print("", *lines, sep="\n")


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for label, *cells in (header, *rows):
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
