"""Requests as values, so that code which plans them does no I/O and serves both clients."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """It may be sent more than once, so it must be safe to repeat."""

    method: str
    path: str
    body: dict[str, Any] | None = None
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Pause:
    seconds: float


Plan: TypeAlias = Generator[Call | Pause, Any, T]
"""Yields calls and is sent each one's decoded answer, or has its error thrown in."""
