"""What a module of the user's keeps on itself, where it could hide a memory of earlier calls."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import Space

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
        is_torch = isinstance(module, torch.nn.Module)
        for path, part in module.named_modules(prefix="self") if is_torch else [("self", module)]:
            if _is_watched(type(part)):
                own = {name: value for name, value in vars(part).items() if name not in _TORCH_OWN}
                buffers = vars(part).get("_buffers", {})
                self._holders |= {path: vars(part), f"{path}._buffers": buffers}
                self._holders |= _holders_in(own, path, _DEPTH)

    def reseed(self, seed: int) -> None:
        """Its own generators. RLlib's random opponent samples its action space's."""
        for holder in self._holders.values():
            for key, value in holder.items():
                if isinstance(value, np.random.Generator):
                    value.bit_generator.state = type(value.bit_generator)(seed).state
                elif isinstance(value, np.random.RandomState):
                    value.seed(seed % 2**32)
                elif isinstance(value, torch.Generator):
                    value.manual_seed(seed)
                elif isinstance(value, random.Random | Space) and key != "observation_space":
                    value.seed(seed)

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


def _is_watched(cls: type) -> bool:
    return is_users(cls) or cls.__module__.startswith("ray.rllib.examples.")


def _holders_in(holder: dict[Any, Any], path: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if _is_watched(type(value)) or type(value).__name__ == "SimpleNamespace":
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
