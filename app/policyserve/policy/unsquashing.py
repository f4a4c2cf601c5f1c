"""From an action that the env got, back to the module's action that would have given it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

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
        return squash(bounds[EVERY_AGENT], actions)
    if not bounds or agents is None:
        return actions
    rows = (
        (bounds.get(agent), nests.take(actions, slice(i, i + 1))) for i, agent in enumerate(agents)
    )
    return nests.concatenate([it if own is None else squash(own, it) for own, it in rows])


def squash(space: Space, actions: Nest) -> Nest:
    """The inverse of RLlib's `unsquash_action`, and so what a policy must learn to act alike.

    RLlib's `normalize_action` is not: it leaves integers unshifted, and divides by infinite bounds.
    """
    return nests.map_leaves(_squashed, spaces.structure(space), actions)


def is_squashed(part: Space) -> TypeGuard[Box]:
    """Whether `squash` changes the actions of this simple space."""
    if not (is_scaled(part) and part.is_bounded()):
        return False
    if part.low.dtype.kind in "iu":
        return bool(part.low.any())
    return part.dtype in (np.float32, np.float64)


def _squashed(part: Space, leaf: Array) -> Array:
    if not is_squashed(part):
        return leaf
    if part.low.dtype.kind in "iu":  # 100 less -100 fits no int8
        return leaf.astype(np.int64) - part.low.astype(np.int64)
    width = np.where(part.high > part.low, part.high.astype(float) - part.low, 1)
    return np.asarray(2 * (leaf.astype(float) - part.low) / width - 1, leaf.dtype)
