"""A heartbeat, by which the caller tells a slow helper from one that hangs."""

from __future__ import annotations

import os

file: str | None = None


def tick() -> None:
    if file is not None:
        os.utime(file)
