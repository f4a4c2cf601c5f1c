"""What a caller reports of a step: its reward, its measures and the action that was applied."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.errors import InputError
from policyserve.nests import Nest
from policyserve.spaces import Space
from policyserve.wire.observations import mismatch, read_observation
from policyserve.wire.tags import check_name

LARGEST_REWARD = float(np.finfo(np.float32).max)
MAX_MEASURES = 32


def read_number(value: Any, field: str) -> float:
    value = plain_scalar(value)
    if type(value) not in (int, float) or not abs(value) <= LARGEST_REWARD:
        raise mismatch(field, f"a finite number within ±{LARGEST_REWARD:.2g}", value)
    return float(value)


def read_info(info: Any, field: str = "info") -> dict[str, float] | None:
    """True and false count as 1 and 0, as they do in an env's `info` for `evaluate`."""
    if info is None:
        return None
    if not isinstance(info, Mapping):
        raise mismatch(field, 'names with a number for each, such as {"violations": 1}', info)
    if len(info) > MAX_MEASURES:
        raise InputError(
            f"{field}: expected at most {MAX_MEASURES} measures, received {len(info)}."
        )
    measures = {}
    for name, given in info.items():
        check_name(name, field)
        value = plain_scalar(given)
        number = int(value) if type(value) is bool else value
        measures[name] = read_number(number, f"{field}[{name!r}]")
    return measures or None


def read_action(space: Space, value: Any, field: str) -> Nest:
    """As a batch of one row. Unlike an observation, it must lie within a Box's bounds."""
    action = read_observation(space, value, field, hints=False)
    parts = nests.named_leaves(spaces.structure(space), field)
    for (name, part), leaf in zip(parts.items(), nests.leaves(action), strict=True):
        if isinstance(part, Box) and (outside := (leaf < part.low) | (leaf > part.high)).any():
            at = tuple(np.argwhere(outside)[0, 1:].tolist())
            raise InputError(
                f"{name}{list(at) or ''}: expected a number from {part.low[at]:g} to "
                f"{part.high[at]:g}, as the action space has, received {leaf[0][at]!s}."
            )
    return nests.map_leaves(np.ndarray.copy, action)  # its owner may reuse the array


def plain_scalar(value: Any) -> Any:
    """Of NumPy's own numbers, which msgpack can carry too, and of a tensor's."""
    is_scalar = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
    return value.item() if is_scalar else value
