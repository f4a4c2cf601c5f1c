"""From an action that the env got, back to the module's action that would have given it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.policy.transforms import PerAgent, Transform, is_scaled
from policyserve.spaces import Space

Bounds = Mapping[str, Space]
"""The space that a policy unsquashes its actions to, by agent. Empty if it does not."""
EVERY_AGENT = ""


def bounds_of(action_transforms: Sequence[Transform]) -> dict[str, Space]:
    """Nothing can undo a user's connector, so that is taken to leave actions as they are."""
    found = {}
    for step in action_transforms:
        for agent, own in (
            step.by_agent if isinstance(step, PerAgent) else {EVERY_AGENT: step}
        ).items():
            if own.unsquashes_to is not None:
                found[agent] = own.unsquashes_to
    return found


def to_module_actions(bounds: Bounds, actions: Nest, agents: Sequence[Any] | None = None) -> Nest:
    if EVERY_AGENT in bounds:
        return nests.map_leaves(_squashed, spaces.structure(bounds[EVERY_AGENT]), actions)
    if not bounds or agents is None:
        return actions
    rows = (
        (bounds.get(agent), nests.take(actions, slice(i, i + 1))) for i, agent in enumerate(agents)
    )
    return nests.concatenate(
        [it if own is None else to_module_actions({EVERY_AGENT: own}, it) for own, it in rows]
    )


def _squashed(part: Space, leaf: Array) -> Array:
    if not (is_scaled(part) and part.is_bounded()):
        return leaf
    if part.low.dtype.kind in "iu":
        return np.asarray(leaf - part.low)
    if part.dtype not in (np.float32, np.float64):
        return leaf
    return squash(part, leaf)


def squash(box: Box, leaf: Array) -> Array:
    """From the bounds of a Box of floats to [-1, 1]."""
    width = np.where(box.high > box.low, box.high.astype(float) - box.low, 1)
    return np.asarray(2 * (leaf.astype(float) - box.low) / width - 1, leaf.dtype)
