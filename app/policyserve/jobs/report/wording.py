"""Numbers and verdicts as the terminal and the report both show them."""

from policyserve.jobs.report.results import Comparison

_LONGEST_LABEL = 24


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
