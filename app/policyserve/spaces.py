"""Gymnasium spaces: their JSON form, their parts, and made-up members for probes."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from policyserve import nests
from policyserve.errors import UnsupportedError
from policyserve.nests import Array, Nest

Space: TypeAlias = spaces.Space[Any]

MASK_KEY = "action_mask"


def unsupported_space(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} spaces are not supported. Train with Box, Discrete, MultiDiscrete, MultiBinary, "
        "Dict or Tuple spaces, converting in an env wrapper."
    )


def structure(space: Space) -> Nest:
    """The space as plain dicts and tuples, with its simple spaces as the leaves."""
    if isinstance(space, Dict):
        return {key: structure(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(structure(part) for part in space.spaces)
    return space


def to_json(space: Space) -> dict[str, Any]:
    """Policy versions hash this form: changing it changes every version."""
    if isinstance(space, Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": _bound_to_json(space.low),
            "high": _bound_to_json(space.high),
        }
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {str(k): to_json(v) for k, v in space.spaces.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    raise unsupported_space(type(space).__name__)


def from_json(form: dict[str, Any]) -> Space:
    match form["type"]:
        case "Box":
            dtype, shape = np.dtype(form["dtype"]), tuple(form["shape"])
            low, high = (np.full(shape, np.array(form[side], dtype)) for side in ("low", "high"))
            return Box(low, high, shape, dtype.type)
        case "Discrete":
            return Discrete(form["n"], start=form["start"])
        case "MultiDiscrete":
            return MultiDiscrete(form["nvec"], start=form["start"])
        case "MultiBinary":
            shape = form["shape"]
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Dict":
            return Dict([(key, from_json(part)) for key, part in form["spaces"].items()])
        case "Tuple":
            return Tuple([from_json(part) for part in form["spaces"]])
    raise unsupported_space(str(form["type"]))


def _bound_to_json(bound: Array) -> Any:
    """One number where all agree, so that an image's space stays short. JSON has no infinity."""
    if bound.size and (bound == bound.flat[0]).all():
        bound = np.array(bound.flat[0])
    if bound.dtype.kind != "f":
        return bound.tolist()
    plain = bound.astype(object)
    plain[bound == np.inf], plain[bound == -np.inf] = "inf", "-inf"
    return plain.tolist()


def shorthand(space: Space) -> str:
    """One line for people, such as `Box(4,) float32 in [-1, 1]`."""
    if isinstance(space, Box):
        bounds = f" in [{space.low.min():g}, {space.high.max():g}]" if space.low.size else ""
        return f"Box{space.shape} {space.dtype}{bounds}"
    if isinstance(space, Dict):
        return "{" + ", ".join(f"{k}: {shorthand(v)}" for k, v in space.spaces.items()) + "}"
    if isinstance(space, Tuple):
        return "(" + ", ".join(shorthand(part) for part in space.spaces) + ")"
    return str(space)


def same_layout(first: Space, second: Space) -> bool:
    """Whether a member of one has the keys, shapes and choices of the other. Bounds may differ."""
    ours, theirs = (nests.named_leaves(structure(space), "") for space in (first, second))

    def agree(a: Space, b: Space) -> bool:
        if isinstance(a, Box) and isinstance(b, Box):
            return a.shape == b.shape
        return to_json(a) == to_json(b)

    return ours.keys() == theirs.keys() and all(agree(ours[name], theirs[name]) for name in ours)


def examples(space: Space, count: int, seed: int = 0) -> Nest:
    """A batch of varied members of modest size. Every action mask in it allows an action."""
    rng = np.random.default_rng(seed)
    batch = nests.map_leaves(lambda leaf: _leaf_examples(leaf, count, rng), structure(space))
    if isinstance(batch, dict) and isinstance(mask := batch.get(MASK_KEY), np.ndarray):
        allowed = rng.random((count, mask[0].size)) < 0.6
        allowed[np.arange(count), rng.integers(mask[0].size, size=count)] = True
        batch[MASK_KEY] = allowed.reshape(mask.shape).astype(mask.dtype)
    return batch


def _leaf_examples(space: Space, count: int, rng: np.random.Generator) -> Array:
    shape = (count, *(space.shape or ()))
    if isinstance(space, Box):
        low, high = space.low.astype(float), space.high.astype(float)
        reach = 1 if np.dtype(space.dtype).kind == "f" else 255
        centre = np.clip(0, low, high)
        low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
        values = low + rng.random(shape) * (high - low)
        return np.asarray(values if reach == 1 else values.round(), space.dtype)
    if isinstance(space, Discrete):
        return np.asarray(int(space.start) + rng.integers(int(space.n), size=shape), space.dtype)
    if isinstance(space, MultiDiscrete):
        return np.asarray(space.start + rng.integers(space.nvec, size=shape), space.dtype)
    if isinstance(space, MultiBinary):
        return rng.integers(2, size=shape).astype(space.dtype)
    raise unsupported_space(type(space).__name__)
