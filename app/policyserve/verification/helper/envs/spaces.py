"""Spaces of Gym and of Gymnasium, in any release, told apart by the names of their classes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from ..failures import Refusal

_WIDEST = 1e4
"""Bounds further apart than this say nothing of where observations lie."""


def is_a(value: Any, name: str) -> bool:
    return any(cls.__name__ == name for cls in type(value).__mro__)


def draw(space: Any, rng: Any, key: Any = None) -> Any:
    """A member of modest size. An action mask in it allows at least one action."""
    import numpy as np

    if is_a(space, "Dict"):
        return OrderedDict((name, draw(part, rng, name)) for name, part in space.spaces.items())
    if is_a(space, "Tuple"):
        return tuple(draw(part, rng) for part in space.spaces)
    if "mask" in str(key) and space.shape and np.all(getattr(space, "low", 0) <= 0):
        allowed = rng.rand(*space.shape) < 0.6
        allowed.flat[rng.randint(allowed.size)] = True
        return allowed.astype(space.dtype)
    if not is_a(space, "Box"):
        space.seed(int(rng.randint(2**31)))
        return space.sample()
    low, high = space.low.astype(float), space.high.astype(float)
    high = np.where(high == -np.inf, np.inf, high)  # a slip in one of RLlib's own examples
    centre, wide = np.clip(0, low, high), high / 2 - low / 2 > _WIDEST / 2
    low = np.where(wide, np.maximum(low, centre - 2), low)
    high = np.where(wide, np.minimum(high, centre + 2), high)
    values = np.asarray(rng.uniform(low, high))
    return (values if space.dtype.kind == "f" else values.round()).astype(space.dtype)


def to_plain(space: Any) -> dict[str, Any]:
    """The form that a bundle's manifest has."""
    if is_a(space, "Box"):
        sides = {"low": space.low, "high": space.high}
        return {"type": "Box", "shape": list(space.shape), "dtype": space.dtype.name, **sides}
    if is_a(space, "Discrete"):
        return {"type": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if is_a(space, "MultiDiscrete"):
        start = getattr(space, "start", 0 * space.nvec)
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start.tolist()}
    if is_a(space, "MultiBinary"):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if is_a(space, "Simplex"):
        return {"type": "Simplex", "shape": list(space.shape), "dtype": space.dtype.name}
    if is_a(space, "Dict"):
        return {"type": "Dict", "spaces": {k: to_plain(v) for k, v in space.spaces.items()}}
    if is_a(space, "Tuple"):
        return {"type": "Tuple", "spaces": [to_plain(part) for part in space.spaces]}
    raise Refusal(f"it has a {type(space).__name__} space, whose members have no fixed shape")
