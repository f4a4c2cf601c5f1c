"""Text from callers, checkpoints and envs must not steer the terminal that shows it."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control codes other than tab and newline, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Colours are dropped, since libraries log with them. Other codes are spelt out."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n"))
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)


def guard_output() -> None:
    """From now on, whatever this process prints from Python is made printable."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Guarded | None):
            setattr(sys, name, _Guarded(stream))


def _guard_record(record: logging.LogRecord) -> bool:
    """A logger's filter, for programs that use the library with handlers of their own."""
    message = record.getMessage()
    if (safe := printable(message)) != message:
        record.msg, record.args = safe, None
    return True


logging.getLogger("policyserve").addFilter(_guard_record)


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
