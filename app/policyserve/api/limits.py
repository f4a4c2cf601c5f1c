"""How large a request may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve.wire.budgets import LONG_ARRAY, Budget

_SPARE_VALUES = 2**15  # so that an observation of the wrong shape is read, and told its shape
_FIELDS_A_ROW = 8


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 8 * 2**20
    max_observations: int = 4096
    """In one `act_batch` request."""
    max_depth: int = 32
    """Of lists and maps inside each other."""

    def budget(self, space: Mapping[str, Any] | None = None, rows: int = 1) -> Budget:
        """For a body with up to `rows` observations of a space, given in its JSON form."""
        values, loose = _count(space) if space else (0, 0)
        longest = int(min(max(values, self.max_observations), self.max_body_bytes))
        spare = _SPARE_VALUES + rows * _FIELDS_A_ROW
        if space and "spaces" not in space and values < math.inf:
            # A whole batch is then one array. If that is not long, it is within what is spare.
            return Budget(self.max_depth, spare + rows * values, spare + LONG_ARRAY, longest)
        return Budget(self.max_depth, spare + rows * values, spare + rows * loose, longest)

    def tensor_budget(self) -> Budget:
        """For `/v2`, where each tensor is one array."""
        loose = _SPARE_VALUES + self.max_observations * 4 * _FIELDS_A_ROW
        return Budget(self.max_depth, math.inf, loose, self.max_observations)


def _count(space: Mapping[str, Any]) -> tuple[float, float]:
    """An observation's values, and how many of them are outside long arrays."""
    kind = space["type"]
    if kind == "Dict":
        parts = [_count(part) for part in space["spaces"].values()]
        return 1 + sum(part[0] for part in parts), 1 + sum(part[1] for part in parts)
    if kind == "Tuple":
        values = 1 + sum(_count(part)[0] for part in space["spaces"])
        return values, values
    if "shape" not in space and kind not in ("Discrete", "MultiDiscrete"):
        return math.inf, math.inf
    shape = space["shape"] if "shape" in space else np.shape(space.get("nvec", 0))
    values = sum(math.prod(shape[:level]) for level in range(len(shape) + 1))
    return values, 1 if math.prod(shape) > LONG_ARRAY else values
