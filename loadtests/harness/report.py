"""The benchmark's tables, in Markdown, and its plot."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.wrk import Figures

Results = Mapping[str, Sequence[Figures]]


@dataclass(frozen=True)
class Comparison:
    ours: str
    peer: str
    by_latency: bool = False
    """The peer's p50 over ours, in place of our rate over the peer's."""


@dataclass(frozen=True)
class Target:
    name: str
    ours: str
    other: str
    goal: float
    by_latency: bool = False
    """Our p50 over the other's may be at most the goal. A ratio of rates must reach it."""


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figures(results: Results) -> str:
    rows = []
    for name, runs in results.items():
        rates = [run.per_second for run in runs]
        p50, p99 = median(run.p50_ms for run in runs), median(run.p99_ms for run in runs)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        rows.append((name, f"{median(rates):,.0f}", spread, f"{p50:.3g}", f"{p99:.3g}"))
    return table(("What [connections]", "Actions a second", "Range", "p50 ms", "p99 ms"), rows)


def ratios(results: Results, comparisons: Sequence[Comparison]) -> str:
    """Each round gives one ratio, of two figures that were measured seconds apart."""
    rows = []
    for row in comparisons:
        seen = [
            peer.p50_ms / ours.p50_ms if row.by_latency else ours.per_second / peer.per_second
            for ours, peer in zip(results[row.ours], results[row.peer], strict=True)
        ]
        spread, by = f"{min(seen):.2f} to {max(seen):.2f}", "p50" if row.by_latency else "rate"
        rows.append((row.ours, row.peer, by, f"{median(seen):.2f}", spread))
    return table(("This", "Against", "By", "Times as fast", "Range"), rows)


def targets(results: Results, wanted: Sequence[Target]) -> str:
    rows = []
    for target in wanted:
        goal = f"at {'most' if target.by_latency else 'least'} {target.goal:.2f}"
        if not {target.ours, target.other} <= results.keys():
            rows.append((target.name, "", "", goal, "not measured"))
            continue
        seen = [
            ours.p50_ms / other.p50_ms if target.by_latency else ours.per_second / other.per_second
            for ours, other in zip(results[target.ours], results[target.other], strict=True)
        ]
        ratio, spread = median(seen), f"{min(seen):.2f} to {max(seen):.2f}"
        met = ratio <= target.goal if target.by_latency else ratio >= target.goal
        rows.append((target.name, f"{ratio:.2f}", spread, goal, "yes" if met else "no"))
    return table(("What", "Ratio", "Range", "Target", "Met"), rows)


def fill(page: Path, name: str, text: str) -> None:
    """Replace what the page has between `<!-- NAME -->` and the next `<!-- end -->`."""
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    filled = place.sub(lambda _: f"\n{text}\n\n", page.read_text("utf-8"), count=1)
    page.write_text(filled, "utf-8")


def plot(results: Results, names: Sequence[str], limit: str, path: Path) -> None:
    """`limit` computes nothing, and is drawn as an outline."""
    from matplotlib.figure import Figure

    names = [name for name in names if f"{name} [64]" in results and f"{name} [1]" in results]
    names.sort(key=lambda name: median(run.per_second for run in results[f"{name} [64]"]))
    figure = Figure(figsize=(9.5, 1 + 0.36 * len(names)), layout="constrained")
    busy, alone = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for name in names:
        style = {"color": "#2563eb" if name.startswith("policyserve") else "#b6bcc6"}
        if name == limit:
            style = {"color": "white", "edgecolor": "#6b7280", "linestyle": "--"}
        for axes, seen in (
            (busy, [run.per_second for run in results[f"{name} [64]"]]),
            (alone, [1000 * run.p50_ms for run in results[f"{name} [1]"]]),
        ):
            middle = median(seen)
            spread = [[middle - min(seen)], [max(seen) - middle]]
            bars = axes.barh(name, middle, 0.6, xerr=spread, ecolor="#374151", **style)
            axes.bar_label(bars, [f"{middle:,.0f}"], padding=5)
    busy.set_title("64 callers: JSON queries a second\nMore is better", loc="left", fontsize=10)
    alone.set_title("One caller: p50 in microseconds\nLess is better", loc="left", fontsize=10)
    for axes in (busy, alone):
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        axes.margins(x=0.16)
    figure.savefig(path, dpi=130, metadata={"Software": None} if path.suffix == ".png" else None)
