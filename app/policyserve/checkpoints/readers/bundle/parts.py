"""Transforms, action rules and their statistics, to JSON and back.

A part is `{"name": ..., <its fields>}`. Among the fields, an array is `{"array", "dtype"}`, a
space is `{"space"}` and a dict is `{"dict"}`.
"""

import dataclasses
import inspect
from typing import Any

import gymnasium
import numpy as np

from policyserve import spaces
from policyserve.errors import IncurableError
from policyserve.policy import distributions, old_stack_transforms, transforms

_PARTS: dict[Any, Any] = {
    vars(cls)["name"]: cls
    for module in (transforms, distributions, old_stack_transforms)
    for cls in vars(module).values()
    if inspect.isclass(cls)
    and dataclasses.is_dataclass(cls)
    and isinstance(vars(cls).get("name"), str)
}


def can_store(part: Any) -> bool:
    return _PARTS.get(getattr(part, "name", None)) is type(part)


def to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"array": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, gymnasium.Space):
        return {"space": spaces.to_json(value)}
    if isinstance(value, dict):
        return {"dict": {str(key): to_json(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if can_store(value):
        return {key: to_json(setting) for key, setting in value.settings().items()}
    return value.item() if isinstance(value, np.generic) else value


def from_json(form: Any) -> Any:
    match form:
        case {"name": str(name), **fields}:
            if name not in _PARTS:
                raise IncurableError(
                    f"The bundle uses {name!r}, which this policyserve does not know. Upgrade it."
                )
            return _PARTS[name](**{str(key): from_json(item) for key, item in fields.items()})
        case {"array": values, "dtype": dtype}:
            return np.array(values, dtype)
        case {"space": space}:
            return spaces.from_json(space)
        case {"dict": dict(items)}:
            return {key: from_json(item) for key, item in items.items()}
        case list():
            return tuple(from_json(item) for item in form)
    return form
