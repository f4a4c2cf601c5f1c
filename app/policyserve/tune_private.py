"""The one private API of Ray Tune that we touch: the registry behind `register_env`."""

import sys
from collections.abc import Callable
from typing import Any


def registered_env(name: str) -> Callable[[Any], Any] | None:
    """Imports no Ray: if Tune has not been imported, nothing can have been registered."""
    registry = sys.modules.get("ray.tune.registry")
    if registry is None or not name.isascii():
        return None
    entries, key = registry._global_registry, (registry.ENV_CREATOR, name)
    return entries.get(*key) if entries.contains(*key) else None
