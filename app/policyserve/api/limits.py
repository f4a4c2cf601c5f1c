"""How large a request may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve.errors import TooLargeError
from policyserve.wire.budgets import LONG_ARRAY, Budget

_SPARE_VALUES = 2**15  # so that an observation of the wrong shape is read, and told its shape
_FIELDS_A_ROW = 8
_ACTION_VALUES_A_ROW = 32  # a batch of larger actions may have to be split
_RAGGED_VALUES = 2**17  # in all the Sequences of one request


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 8 * 2**20
    max_observations: int = 4096
    """In one `act_batch` request."""
    max_depth: int = 32
    """Of lists and maps inside each other."""

    def check_rows(self, count: int) -> None:
        if count > self.max_observations:
            raise TooLargeError(
                f"observations: expected at most {self.max_observations}, received {count}. "
                "Split the batch."
            )

    def budget(
        self,
        space: Mapping[str, Any] | None = None,
        rows: int = 1,
        actions: Mapping[str, Any] | None = None,
        entries: int = 0,
    ) -> Budget:
        """For a body with up to `rows` observations of a space, given in its JSON form.

        Each row may also have one of `actions`, and as many tags or measures as `entries`.
        """
        values, loose, ragged = _count(space) if space else (0, 0, 0)
        action = _count(actions)[0] if actions else 0
        longest = min(max(values, action, ragged, self.max_observations), self.max_body_bytes)
        a_row = _FIELDS_A_ROW + entries + min(action, _ACTION_VALUES_A_ROW)
        spare = _SPARE_VALUES + rows * a_row + action + ragged
        if space and "spaces" not in space and not ragged:
            # A whole batch is then one array. If that is not long, it is within what is spare.
            return Budget(self.max_depth, spare + rows * values, spare + LONG_ARRAY, longest)
        return Budget(self.max_depth, spare + rows * values, spare + rows * loose, longest)

    def tensor_budget(self) -> Budget:
        """For `/v2`, where each tensor is one array."""
        loose = _SPARE_VALUES + self.max_observations * 4 * _FIELDS_A_ROW
        return Budget(self.max_depth, math.inf, loose, self.max_observations)


def _count(space: Mapping[str, Any]) -> tuple[int, int, int]:
    """An observation's values, those outside long arrays, and a request's room for Sequences."""
    if "spaces" in space:
        is_dict = space["type"] == "Dict"
        parts = space["spaces"].values() if is_dict else space["spaces"]
        values, loose, ragged = zip((1, 1, 0), *map(_count, parts), strict=True)
        return sum(values), sum(loose if is_dict else values), max(ragged)
    if "item" in space:
        return 1, 1, _RAGGED_VALUES + _count(space["item"])[0] * space.get("max_len", 1)
    shape = space["shape"] if "shape" in space else np.shape(space.get("nvec", 0))
    count = sum(math.prod(shape[:level]) for level in range(len(shape) + 1))
    return count, 1 if math.prod(shape) > LONG_ARRAY else count, 0
