"""Show how far some work is, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LOG_PERIOD_S = 5.0

Report = Callable[[str, int, int], None]
"""Is told what is being counted, how many are done, and how many there are."""


@contextmanager
def reporting(shown: bool, *, keep_last: bool = False) -> Iterator[Report]:
    """A bar on a terminal; a line now and then anywhere else."""
    if not shown:
        yield lambda what, done, total: None
    elif (console := Console(stderr=True)).is_terminal:
        columns = BarColumn(), TextColumn("{task.description}")
        # If rich redirected the streams, it would draw through the guard that escapes its codes.
        apart: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        with Progress(*columns, console=console, transient=not keep_last, **apart) as bar:
            task = bar.add_task("", total=None)
            yield lambda what, done, total: bar.update(
                task, description=_describe(what, done, total), completed=done, total=total
            )
    else:
        logged, unlogged = time.monotonic(), ""

        def report(what: str, done: int, total: int) -> None:
            nonlocal logged, unlogged
            unlogged = _describe(what, done, total)
            if time.monotonic() - logged >= LOG_PERIOD_S:
                print(unlogged, file=sys.stderr, flush=True)
                logged, unlogged = time.monotonic(), ""

        try:
            yield report
        finally:
            if keep_last and unlogged:
                print(unlogged, file=sys.stderr, flush=True)


def _describe(what: str, done: int, total: int) -> str:
    return f"{done:,}/{total:,} {what}"
