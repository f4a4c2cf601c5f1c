"""Show how far a reader is, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

LOG_PERIOD_S = 5.0

Report = Callable[[str, int, int], None]
"""Is told what is being counted, how many are done, and how many there are."""


@contextmanager
def reporting(shown: bool) -> Iterator[Report]:
    """A bar on a terminal; a line now and then anywhere else."""
    console = Console(stderr=True)
    if not shown:
        yield lambda what, done, total: None
    elif console.is_terminal:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("listing files", total=None)
            yield lambda what, done, total: bar.update(
                task, description=_describe(what, done, total), completed=done, total=total
            )
    else:
        logged = time.monotonic()

        def report(what: str, done: int, total: int) -> None:
            nonlocal logged
            if time.monotonic() - logged >= LOG_PERIOD_S:
                print(_describe(what, done, total), file=sys.stderr, flush=True)
                logged = time.monotonic()

        yield report


def _describe(what: str, done: int, total: int) -> str:
    return f"{done:,}/{total:,} {what}"
