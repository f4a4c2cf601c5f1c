"""Prepare a batch for the wire; split one among policies and join their answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from policyserve import nests
from policyserve.spaces import Space
from policyserve.wire.fields import PLURALS
from policyserve.wire.observations import mismatch, read_observations


def for_the_wire(space: Space, observations: Any) -> Any:
    if isinstance(space, Tuple) and isinstance(observations, tuple):
        # msgpack has no tuples, and only that tells a vector env's parts from a list of rows.
        return _rows(space, observations)
    if type(observations) is list and observations and not isinstance(space, Dict | Tuple):
        first = observations[0]
        if type(first) is np.ndarray and all(
            type(row) is np.ndarray and row.shape == first.shape and row.dtype == first.dtype
            for row in observations
        ):
            return np.array(observations)
    return observations


def by_row(space: Space, request: dict[str, Any]) -> dict[str, Sequence[Any]]:
    """The request's fields that have an item for each observation."""
    columns = {"observations": _rows(space, request["observations"])}
    count = len(columns["observations"])
    for name in PLURALS.values():
        if (values := request.get(name)) is not None:
            if name == "tags" and isinstance(values, Mapping):
                values = [values] * count
            values = values.tolist() if isinstance(values, np.ndarray) else values
            if not isinstance(values, list | tuple | range) or len(values) != count:
                raise mismatch(name, f"a list as long as observations, {count}", values)
            columns[name] = list(values)
    return dict(columns)


def take(space: Space, columns: dict[str, Sequence[Any]], rows: Sequence[int]) -> dict[str, Any]:
    """These rows of `by_row`'s fields, as fields of a request."""
    part = {name: [column[row] for row in rows] for name, column in columns.items()}
    return part | {"observations": for_the_wire(space, part["observations"])}


def join(answers: Sequence[dict[str, Any]], rows: Sequence[int]) -> dict[str, Any]:
    """`rows` gives the place in the caller's batch of each row of the answers, in turn."""
    order = np.argsort(rows)
    joined: dict[str, Any] = {"version": "+".join(sorted({a["version"] for a in answers}))}
    for name in answers[0].keys() - {"version"}:
        parts = [answer[name] for answer in answers]
        if isinstance(parts[0], np.ndarray):
            joined[name] = np.concatenate(parts)[order]
        else:
            items = [item for part in parts for item in part]
            joined[name] = [items[index] for index in order]
    return joined


def _rows(space: Space, observations: Any) -> list[Any]:
    stacked, count = read_observations(space, observations)
    return [nests.take(stacked, row) for row in range(count)]
