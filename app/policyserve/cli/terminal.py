"""Text from callers, checkpoints and envs must not steer the terminal that shows it."""

import sys
from collections.abc import Iterable
from typing import Any, TextIO

from policyserve.errors import printable


def guard_output() -> None:
    """From now on, whatever this process prints from Python is made printable."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Guarded | None):
            setattr(sys, name, _Guarded(stream))


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.rich_proxied_file = stream  # by this name, rich draws progress bars past the guard

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)
