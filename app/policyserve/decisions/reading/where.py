"""`--where`: which tags an episode must have to be read."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve.errors import InputError
from policyserve.nests import Array

Where = Mapping[str, str | Iterable[str]] | Iterable[str] | str | None
"""`{"site": "s07"}`, or texts such as `site=s07`."""


class TagFilter:
    """Every name must match, and any of the values that are given for one name will do."""

    def __init__(self, where: Where = None) -> None:
        self._wanted: dict[str, list[str]] = {}
        for name, value in _pairs(where):
            self._wanted.setdefault(name, []).append(value)

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def __str__(self) -> str:
        return " and ".join(
            " or ".join(repr(f"{name}={value}") for value in values)
            for name, values in self._wanted.items()
        )

    def accepts(self, tags: pa.Array | pa.ChunkedArray) -> Array:
        accepted = np.ones(len(tags), bool)
        for name, values in self._wanted.items():
            accepted &= np.asarray(pc.is_in(look_up(tags, name), pa.array(values)))
        return accepted


def look_up(maps: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Each map's value for a name, or null."""
    found = pc.map_lookup(maps, pa.scalar(name), "first")
    return found.combine_chunks() if isinstance(found, pa.ChunkedArray) else found


def _pairs(where: Any) -> list[tuple[str, str]]:
    def listed(value: Any) -> list[Any]:
        return list(value) if np.iterable(value) and not isinstance(value, str) else [value]

    if where is None:
        return []
    if isinstance(where, Mapping):
        pairs = [(name, it) for name, values in where.items() for it in listed(values) or [None]]
    else:
        pairs = [
            it.partition("=")[::2] if isinstance(it, str) else (it, None) for it in listed(where)
        ]
    if not all(_is_text(part) for pair in pairs for part in pair):
        raise InputError(
            "where: expected a tag's name and value as text, such as site=s07, or "
            f"{{'site': 's07'}} in Python, received {where!r:.80}."
        )
    return pairs


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value != ""
