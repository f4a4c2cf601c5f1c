"""What both stacks and both frameworks share: a forward pass over named tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

from ..envs.spaces import is_a

LOGITS, VALUE = "action_dist_inputs", "value"
_STOCK_RULES = ("Categorical", "DiagGaussian", "MultiCategorical")
_STOCK_JOINS = ("MultiActionDistribution", "MultiDistribution")


@dataclass
class ForwardPass:
    rows: dict[str, Any]
    """Inputs of real calls, by the names that the graph gives them. The first began an episode."""
    compute: Callable[[dict[str, Any]], dict[str, Any]]
    """Gives LOGITS, then the next state, and VALUE if there is one."""


def rows_of(batches: list[Any]) -> Any:
    return tree.map_structure(lambda *parts: np.concatenate(parts), *batches)


def named(nest: Any, prefix: str) -> dict[str, Any]:
    """The leaves under dotted names, with floats as the network gets them."""
    return {
        ".".join(map(str, (prefix, *path))): leaf.astype("f4") if leaf.dtype == "f8" else leaf
        for path, leaf in tree.flatten_with_path(nest)
    }


def renested(template: Any, prefix: str, tensors: dict[str, Any]) -> Any:
    return tree.unflatten_as(template, [tensors[name] for name in named(template, prefix)])


def state_name(side: str, index: int) -> str:
    return f"state_{side}.{index:02}"


def has_stock_rule(cls: Any, space: Any) -> bool:
    """Whether it is the distribution that RLlib's catalog gives plain spaces of this kind."""
    cls = getattr(cls, "func", cls)
    if getattr(cls, "__name__", "") == "DistributionPartial":
        cls = cls.__bases__[0]
    if not getattr(cls, "__module__", "").startswith("ray.rllib.") or "example" in cls.__module__:
        return False
    name = cls.__name__.replace("Torch", "")
    return name in _STOCK_RULES + _STOCK_JOINS and _is_plain(space)


def _is_plain(space: Any) -> bool:
    if is_a(space, "Dict"):
        in_order = list(space.spaces) == sorted(space.spaces)
        return in_order and all(map(_is_plain, space.spaces.values()))
    if is_a(space, "Tuple"):
        return all(map(_is_plain, space.spaces))
    is_vector = len(space.shape) == 1 and (
        is_a(space, "MultiDiscrete") or (is_a(space, "Box") and space.dtype.kind == "f")
    )
    return is_vector or is_a(space, "Discrete")


def action_rule(stock: bool, logits: Any, actions: Any) -> dict[str, Any]:
    """Without a stock rule, the graph gives the greedy action's leaves, joined as floats."""
    if stock:
        return {"expected": logits, "leaves": None}
    leaves = tree.flatten(actions)
    joined = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], 1).astype("f4")
    return {"expected": joined, "leaves": [(leaf.shape[1:], leaf.dtype.name) for leaf in leaves]}
