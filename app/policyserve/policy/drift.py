"""Notice observations unlike those of training."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.policy.transforms import Normalize, Transform
from policyserve.spaces import Space

DEVIATIONS = 6


class TrainingRange:
    """A Box's bounds, narrowed to six deviations where a filter measured the raw observations."""

    def __init__(self, space: Space, transforms: Sequence[Transform]) -> None:
        self._bounds: dict[int, tuple[Array, Array]] = {
            i: (part.low, part.high)
            for i, part in enumerate(nests.leaves(spaces.structure(space)))
            if isinstance(part, Box) and not _fills_its_type(part)
        }
        first = transforms[0] if transforms else None
        # A filter told to skip the mean or the deviation holds zeros or ones in their place.
        measured = isinstance(first, Normalize) and first.mean.any() and (first.scale != 1).any()
        if measured and isinstance(first, Normalize) and isinstance(space, Box):
            reach = DEVIATIONS * first.scale
            low, high = first.mean - reach, first.mean + reach
            self._bounds[0] = np.maximum(space.low, low), np.minimum(space.high, high)

    def count_outside(self, observations: Nest, rows: int) -> int:
        leaves = nests.leaves(observations)
        outside = np.zeros(rows, bool)
        for i, (low, high) in self._bounds.items():
            outside |= ((leaves[i] < low) | (leaves[i] > high)).reshape(rows, -1).any(axis=1)
        return int(np.count_nonzero(outside))


def _fills_its_type(box: Box) -> bool:
    """As an image's bounds do, which makes checking its pixels pointless."""
    return bool(box.dtype == np.uint8 and (box.low == 0).all() and (box.high == 255).all())
