"""Gymnasium spaces: their JSON form, their parts, and made-up members for probes."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from policyserve import nests
from policyserve.errors import UnsupportedError
from policyserve.nests import Array, Nest

Space: TypeAlias = spaces.Space[Any]

MASK_KEY = "action_mask"


class Simplex(Box):
    """RLlib's space of shares that sum to 1 along the last axis. It never rescales them."""

    def __init__(self, shape: Any, dtype: Any = np.float32) -> None:
        super().__init__(0, 1, tuple(shape), np.dtype(dtype).type)
        self.concentration = np.ones(self.shape[-1])

    def sample(self, mask: None = None, probability: None = None) -> Array:
        return self.np_random.dirichlet(self.concentration, self.shape[:-1]).astype(self.dtype)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and np.allclose(np.sum(x, axis=-1), 1, atol=1e-4)


class Repeated(Sequence):
    """RLlib's list of at most `max_len` members of one space."""

    def __init__(self, feature_space: Space, max_len: int) -> None:
        super().__init__(feature_space)
        self.max_len = max_len

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return list(super().sample((int(self.np_random.integers(1, self.max_len + 1)), None)))

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and len(x) <= self.max_len and super().contains(tuple(x))


RAGGED = (Sequence, Text)
"""Their members differ in size, so a batch of them is an array of objects."""


def is_ragged(space: Space) -> bool:
    return any(isinstance(part, RAGGED) for part in nests.leaves(structure(space)))


def adopted(space: Any) -> Any:
    """An env's space, with ours in the place of RLlib's own two, which need Ray."""
    match type(space).__name__:
        case "Simplex":
            return Simplex(space.shape, space.dtype)
        case "Repeated" if hasattr(space, "child_space"):
            return Repeated(adopted(space.child_space), space.max_len)
    if type(space) is Dict:
        return Dict([(key, adopted(part)) for key, part in space.spaces.items()])
    return Tuple(map(adopted, space.spaces)) if type(space) is Tuple else space


def unsupported_space(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} spaces are not supported. Train with Box, Discrete, MultiDiscrete, MultiBinary, "
        "Simplex, Text, Sequence, Repeated, Dict or Tuple spaces, converting in an env wrapper."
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
    if isinstance(space, Simplex):
        return {"type": "Simplex", "shape": list(space.shape), "dtype": str(space.dtype)}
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
    if isinstance(space, Repeated):
        return {"type": "Repeated", "item": to_json(space.feature_space), "max_len": space.max_len}
    if isinstance(space, Sequence):
        return {"type": "Sequence", "item": to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "characters": space.characters}
    raise unsupported_space(type(space).__name__)


def from_json(form: dict[str, Any]) -> Space:
    match form["type"]:
        case "Box":
            return _box_from_json(form)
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
        case "Simplex":
            return Simplex(form["shape"], form["dtype"])
        case "Repeated":
            return Repeated(from_json(form["item"]), form["max_len"])
        case "Sequence":
            return Sequence(from_json(form["item"]), stack=form["stack"])
        case "Text":
            shortest = form["min_length"]
            return Text(form["max_length"], min_length=shortest, charset=form["characters"])
    raise unsupported_space(str(form["type"]))


def _box_from_json(form: dict[str, Any]) -> Box:
    dtype, shape = np.dtype(form["dtype"]), tuple(form["shape"])
    low, high = (np.full(shape, np.array(form[side], dtype)) for side in ("low", "high"))
    box = Box(low, high, shape, dtype.type)
    # Gymnasium keeps infinity as the type's last integer, which a small type may really reach.
    if dtype.kind == "i" and dtype.itemsize >= 4:
        box.bounded_below, box.bounded_above = low > np.iinfo(dtype).min, high < np.iinfo(dtype).max
    return box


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
    if isinstance(space, Simplex):
        return f"Simplex{space.shape} {space.dtype}"
    if isinstance(space, Sequence):
        most = f"up to {space.max_len}" if isinstance(space, Repeated) else "any number"
        return f"{most} of {shorthand(space.feature_space)}"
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
        if isinstance(a, Sequence) and isinstance(b, Sequence):
            return a.stack == b.stack and same_layout(a.feature_space, b.feature_space)
        return to_json(a) == to_json(b)

    return ours.keys() == theirs.keys() and all(agree(ours[name], theirs[name]) for name in ours)


def same_kinds(ours: list[tuple[Space, Space]], theirs: list[tuple[Space, Space]]) -> bool:
    """Whether two teams could play one env, however they group its agents into modules.

    Each module is given by its observation space and its action space.
    """
    fits = np.array([[all(map(same_layout, one, other)) for other in theirs] for one in ours])
    return bool(fits.any(axis=0).all() and fits.any(axis=1).all())


def examples(space: Space, count: int, seed: int = 0, among: Nest = None) -> Nest:
    """A batch of varied members of modest size, or of rows of the batch `among`.

    Every action mask in it allows an action.
    """
    rng = np.random.default_rng(seed)
    if among is not None:
        return nests.take(among, rng.integers(len(nests.leaves(among)[0]), size=count))
    batch = nests.map_leaves(lambda leaf: _leaf_examples(leaf, count, rng), structure(space))
    if isinstance(batch, dict) and isinstance(mask := batch.get(MASK_KEY), np.ndarray):
        allowed = rng.random((count, mask[0].size)) < 0.6
        allowed[np.arange(count), rng.integers(mask[0].size, size=count)] = True
        batch[MASK_KEY] = allowed.reshape(mask.shape).astype(mask.dtype)
    return batch


def sequence_member(space: Sequence, items: Nest, length: int) -> Any:
    """The first `length` of a batch of items, in the form that an env gives them."""
    if space.stack:
        return nests.take(items, slice(length))
    rows = [nests.take(items, row) for row in range(length)]
    return rows if isinstance(space, Repeated) else tuple(rows)


def _leaf_examples(space: Space, count: int, rng: np.random.Generator) -> Array:
    shape = (count, *(space.shape or ()))
    if isinstance(space, RAGGED):
        return nests.as_objects([_ragged_example(space, rng) for _ in range(count)])
    if isinstance(space, Simplex):
        return rng.dirichlet(space.concentration, shape[:-1]).astype(space.dtype)
    if isinstance(space, Box):
        low, high = space.low.astype(float), space.high.astype(float)
        high = np.where(high == -np.inf, np.inf, high)  # a slip in one of RLlib's own examples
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


def _ragged_example(space: Sequence | Text, rng: np.random.Generator) -> Any:
    if isinstance(space, Text):
        longest = min(space.max_length, space.min_length + 8)
        size = rng.integers(space.min_length, longest + 1)
        return "".join(rng.choice(list(space.characters), size))
    length = int(rng.integers(1, min(getattr(space, "max_len", 4), 4) + 1))
    items = examples(space.feature_space, length, int(rng.integers(2**32)))
    return sequence_member(space, items, length)
