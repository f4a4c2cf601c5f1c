"""The benchmark's tables, and its plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from workloads import FASTAPI, LITSERVE, NO_OP, OURS, STOCK, Comparison
from wrk import Figures

Results = Mapping[str, Sequence[Figures]]

_PLOTTED = {
    OURS: "policyserve (keys and metrics on)",
    NO_OP: "Ray Serve, tuned, doing nothing",
    FASTAPI: "FastAPI, bare RLModule",
    LITSERVE: "LitServe, batched, bare RLModule",
    STOCK: "Ray Serve as it ships, bare RLModule",
}


def print_figures(results: Results) -> None:
    columns = ("what [connections]", "actions/s", "range", "p50 ms", "p99 ms")
    table = Table(*columns, box=box.MARKDOWN)
    for name, runs in results.items():
        rates = [run.per_second for run in runs]
        p50, p99 = median(run.p50_ms for run in runs), median(run.p99_ms for run in runs)
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        table.add_row(name, f"{median(rates):,.0f}", spread, f"{p50:.3g}", f"{p99:.3g}")
    Console(width=160, markup=False).print(table)


def print_ratios(results: Results, comparisons: Sequence[Comparison]) -> None:
    """Each round gives one ratio, of two figures that were measured seconds apart."""
    table = Table("this", "over", "ratio", "range", "target", box=box.MARKDOWN)
    for row in comparisons:
        ratios = [
            peer.p50_ms / ours.p50_ms if row.by_latency else ours.per_second / peer.per_second
            for ours, peer in zip(results[row.ours], results[row.peer], strict=True)
        ]
        verdict = ""
        if row.target is not None:
            verdict = f"{row.target:g}: {'met' if median(ratios) >= row.target else 'MISSED'}"
        peer = f"{row.peer} (its p50 over ours)" if row.by_latency else row.peer
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        table.add_row(row.ours, peer, f"{median(ratios):.2f}", spread, verdict)
    Console(width=160, markup=False).print(table)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rates = {
        name: [run.per_second for run in results[f"{name} [64]"]]
        for name in _PLOTTED
        if f"{name} [64]" in results
    }
    figure = Figure(figsize=(7.5, 2.3), layout="constrained")
    axes = figure.subplots()
    for name, seen in sorted(rates.items(), key=lambda item: median(item[1])):
        middle, colour = median(seen), "#2563eb" if name == OURS else "#b6bcc6"
        spread = [[middle - min(seen)], [max(seen) - middle]]
        bars = axes.barh(_PLOTTED[name], middle, 0.6, xerr=spread, color=colour, ecolor="#374151")
        axes.bar_label(bars, [f"{middle:,.0f}"], padding=5)
    axes.set_xlabel("JSON queries a second at 64 connections: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    axes.margins(x=0.12)
    figure.savefig(path, dpi=130, metadata={"Software": None} if path.suffix == ".png" else None)
