"""Check that a graph gives the outputs of the network that it was made from."""

from collections.abc import Callable, Iterable

import numpy as np

from policyserve.nests import Array

_BATCH_SIZES = (1, 2, 7, 33)


def is_close(ours: Array, theirs: Array) -> Array:
    """By row. Rounding errors grow with the largest of a row's numbers, masks apart."""
    ours, theirs = (side.reshape(len(side), -1).astype(float) for side in (ours, theirs))
    scale = np.abs(theirs).max(axis=1, keepdims=True, where=np.abs(theirs) < 1e6, initial=1)
    return np.asarray(np.isclose(ours, theirs, rtol=1e-4, atol=1e-4 * scale).all(axis=1))


def find_difference(
    outputs_for: Callable[[int], Iterable[tuple[str, Array, Array]]],
    close: Callable[[Array, Array], Array | bool] = is_close,
) -> tuple[str, int] | None:
    """The first output that differs, and the batch size, since an exporter may have fixed one.

    For a batch size, `outputs_for` gives each output's name, the graph's value and the network's.
    """
    for rows in _BATCH_SIZES:
        for name, ours, theirs in outputs_for(rows):
            if ours.shape != theirs.shape or not np.all(close(ours, theirs)):
                return name, rows
    return None
