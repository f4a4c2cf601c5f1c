"""What a module of the user's keeps on itself, where it could hide a memory of earlier calls."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from policyserve.checkpoints.rllib.code_identity import is_users

_TORCH_OWN = frozenset(vars(torch.nn.Module()))
_DEPTH = 3


@dataclass(slots=True)
class Attribute:
    holder: dict[Any, Any]
    key: Any
    value: Any
    """Held, so that no later value can take its `id`."""
    stamp: Any


class Attributes:
    def __init__(self, module: Any) -> None:
        self._holders: dict[str, dict[Any, Any]] = {}
        for path, part in module.named_modules(prefix="self"):
            if is_users(type(part)):
                own = {name: value for name, value in vars(part).items() if name not in _TORCH_OWN}
                self._holders |= {path: vars(part), f"{path}._buffers": vars(part)["_buffers"]}
                self._holders |= _holders_in(own, path, _DEPTH)

    def snapshot(self) -> dict[str, Attribute]:
        return {
            f"{path}.{key}": Attribute(holder, key, value, _stamp(value))
            for path, holder in self._holders.items()
            for key, value in list(holder.items())
            if key not in _TORCH_OWN
        }

    def changed_since(self, earlier: dict[str, Attribute]) -> dict[str, Attribute]:
        return {
            name: now
            for name, now in self.snapshot().items()
            if name not in earlier or earlier[name].stamp != now.stamp
        }


def _holders_in(holder: dict[Any, Any], path: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if is_users(type(value)) or type(value).__name__ == "SimpleNamespace":
            value = getattr(value, "__dict__", value)
        if isinstance(value, dict) and depth and key != "model_config":
            yield f"{path}.{key}", value
            yield from _holders_in(value, f"{path}.{key}", depth - 1)


def _stamp(value: Any) -> Any:
    """Differs once the value is replaced or changed in place. It is taken at every call."""
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):
        return value.flat[:1024].tobytes()
    if isinstance(value, list | deque | set):
        return len(value), *map(id, islice(value, 64))
    return id(value)
