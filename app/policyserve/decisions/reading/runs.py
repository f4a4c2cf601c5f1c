"""Runs of equal items in a sorted array."""

import numpy as np

from policyserve.nests import Array


def changes(values: Array) -> Array:
    """Where an item is not like the one before it."""
    found = np.ones(len(values), bool)
    found[1:] = values[1:] != values[:-1]
    return found


def places_in_runs(values: Array) -> Array:
    """For each item, how many like it come just before it."""
    places = np.arange(len(values))
    return np.asarray(places - np.maximum.accumulate(np.where(changes(values), places, 0)))
