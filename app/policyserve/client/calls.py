"""Requests as values, so that code which plans them does no I/O and serves both clients."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: dict[str, Any] | None = None
    repeatable: bool = True
    """If False, it is sent again only when the server surely did not act on it."""


@dataclass(frozen=True)
class Pause:
    seconds: float


Plan: TypeAlias = Generator[Call | Pause, Any, T]
"""Yields calls and is sent each one's decoded answer, or has its error thrown in."""
