"""The one private API of Ray Tune that we touch: the registry behind `register_env` and models."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def registered_env(name: str) -> Callable[[Any], Any] | None:
    """Imports no Ray: if Tune has not been imported, nothing can have been registered."""
    registry = sys.modules.get("ray.tune.registry")
    if registry is None or not name.isascii():
        return None
    entries, key = registry._global_registry, (registry.ENV_CREATOR, name)
    return entries.get(*key) if entries.contains(*key) else None


@dataclass(frozen=True)
class Registry:
    """All that a process has registered, pickled as Tune keeps it."""

    entries: dict[tuple[str, str], bytes]

    @classmethod
    def of_this_process(cls) -> "Registry":
        """Once Ray has started, they are in its cluster instead."""
        registry = sys.modules.get("ray.tune.registry")
        return cls(dict(registry._global_registry._to_flush) if registry else {})

    def restore(self) -> None:
        if self.entries:
            sys.modules["ray.tune.registry"]._global_registry._to_flush.update(self.entries)
