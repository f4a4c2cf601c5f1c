"""The numbers of an observation, each under a name such as `observation.price[0]`."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.policy.drift import TrainingRange
from policyserve.policy.function import PolicyFunction
from policyserve.spaces import Space

MOST_FIELDS = 512
"""Past this, the largest arrays are one field each."""

Moments = dict[str, tuple[float, float]]
"""A mean and a deviation, by field."""

_PROBES = 32


class Field(NamedTuple):
    name: str
    leaf: int
    place: int | None
    """In the flattened leaf, or None for all of it."""
    is_quantity: bool
    """False for a choice, whose number has no size."""


def fields_of(space: Space) -> list[Field]:
    parts = nests.named_leaves(spaces.structure(space), "observation")
    sizes = {name: math.prod(it.shape or ()) for name, it in parts.items()}
    fields = []
    for leaf, (name, part) in enumerate(parts.items()):
        if spaces.is_ragged(part):
            continue
        is_quantity = isinstance(part, Box)
        if sum(size for size in sizes.values() if size <= sizes[name]) > MOST_FIELDS:
            fields.append(Field(name, leaf, None, is_quantity))
            continue
        for place, index in enumerate(np.ndindex(part.shape)):
            fields.append(Field(name + "".join(f"[{i}]" for i in index), leaf, place, is_quantity))
    return fields


def values_of(observations: Nest, fields: list[Field]) -> Array:
    """A row an observation and a column a field. A whole array gives its mean."""
    leaves = [leaf.reshape(len(leaf), -1) for leaf in nests.leaves(observations)]
    values = np.empty((len(leaves[0]), len(fields)))
    for column, (_, leaf, place, _) in enumerate(fields):
        flat = leaves[leaf]
        values[:, column] = flat.mean(axis=1, dtype=float) if place is None else flat[:, place]
    return values


def filter_moments(function: PolicyFunction) -> Moments:
    """What the policy's filter measured in training, for each field that reaches it unchanged.

    Transforms may flatten, reorder and stack what comes before the filter. So made-up observations
    go in, and each field is looked for among the numbers that the filter gets.
    """
    moments = TrainingRange(function.observation_space, function.input_transforms).moments()
    if not moments or function.needs_all_agents or function.joint:
        return {}
    fields, batch = fields_of(function.observation_space), function.example_batch(_PROBES)
    given = values_of(batch.observations, fields).astype(np.float32)
    sought = {
        column.tobytes(): field.name
        for field, column in zip(fields, given.T, strict=True)
        if field.is_quantity and field.place is not None and np.ptp(column)
    }
    unfiltered, found = nests.leaves(function(batch).unfiltered), {}
    for leaf, both in moments.items():
        means, deviations = (np.broadcast_to(it, unfiltered[leaf].shape[1:]).flat for it in both)
        columns = unfiltered[leaf].reshape(_PROBES, -1).astype(np.float32).T
        for column, mean, deviation in zip(columns, means, deviations, strict=True):
            if math.isfinite(deviation) and (name := sought.get(column.tobytes())):
                found[name] = float(f"{mean:.9g}"), float(f"{deviation:.4g}")
    return found
