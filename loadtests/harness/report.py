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


def fill(page: Path, name: str, text: str) -> None:
    """Replace what the page has between `<!-- NAME -->` and the next `<!-- end -->`."""
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    filled = place.sub(lambda _: f"\n{text}\n\n", page.read_text("utf-8"), count=1)
    page.write_text(filled, "utf-8")


def plot(results: Results, names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = {name: [run.per_second for run in results[f"{name} [64]"]] for name in names}
    figure = Figure(figsize=(7.5, 2.3), layout="constrained")
    axes = figure.subplots()
    for name, seen in sorted(rates.items(), key=lambda item: median(item[1])):
        middle, colour = median(seen), "#2563eb" if name.startswith("policyserve") else "#b6bcc6"
        spread = [[middle - min(seen)], [max(seen) - middle]]
        bars = axes.barh(name, middle, 0.6, xerr=spread, color=colour, ecolor="#374151")
        axes.bar_label(bars, [f"{middle:,.0f}"], padding=5)
    axes.set_xlabel("JSON queries a second at 64 connections: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    axes.margins(x=0.12)
    figure.savefig(path, dpi=130, metadata={"Software": None} if path.suffix == ".png" else None)
