"""The numbers of a MeanStdFilter, in any release."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import tree

from ..failures import Refusal


def describe_filter(found: Any) -> list[dict[str, Any]]:
    """No step, or one. Each release has its own epsilon, so the scale is measured."""
    if found is None or type(found).__name__ == "NoFilter":
        return []
    if not (type(found).__name__.endswith("MeanStdFilter") and is_rllibs(found)):
        raise Refusal(f"its observation filter, {type(found).__name__}, is code of its own")
    if found.shape is None:
        return []
    statistics = found.running_stats if hasattr(found, "running_stats") else found.rs
    unclipped = copy.copy(found)
    unclipped.clip = None

    def mean(part: Any) -> Any:
        return np.asarray(part.mean, float) * bool(found.demean)

    means = tree.map_structure(mean, statistics)
    slopes = unclipped(tree.map_structure(lambda part: np.asarray(part + 1), means))
    parts = [
        {"mean": np.asarray(centre), "scale": np.asarray(1 / slope), "clip": found.clip or None}
        for centre, slope in zip(tree.flatten(means), tree.flatten(slopes))
    ]
    if tree.is_nested(means):
        shapes = tree.flatten_up_to(means, found.shape)
        kept = [None if shape is None else part for shape, part in zip(shapes, parts)]
        return [{"name": "normalize_parts", "parts": kept}]
    casts_back = unclipped(np.asarray(means, "f4")).dtype == "f4"
    return [{"name": "normalize" if casts_back else "normalize_as_float", **parts[0]}]


def is_rllibs(value: Any) -> bool:
    """Its examples count as the owner's code."""
    module = type(value).__module__
    return module.startswith("ray.rllib.") and not module.startswith("ray.rllib.examples.")
