"""A pickled Policy names the modules and classes of the release that made it, so those import."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_RLLIB = "checkpoints.rllib"
_NETWORK = [f"{_RLLIB}.modules.network"]
_OLD_STACK = ["policy.old_stack_transforms", "policy.transforms", "policy.distributions"]
_MODULES = {
    f"{_RLLIB}.modules.torch_network": _NETWORK,
    f"{_RLLIB}.old_stack": [],
    f"{_RLLIB}.old_stack.live": [],
    f"{_RLLIB}.old_stack.live.building": ["checkpoints.readers.old_stack.networks.policy_inputs"],
    f"{_RLLIB}.old_stack.live.recipe": [f"{_RLLIB}.policy_recipe"],
    "client.aliases": ["client.assignments"],
    "observations": ["wire.observations"],
    "policy.legacy": _OLD_STACK,
    "policy.memory": ["policy.state.memory"],
    "policy.network": ["policy.networks.network"],
    "policy.old_transforms": _OLD_STACK,
    "policy.onnx_network": ["policy.networks.onnx_network"],
    "policy.tokens": ["policy.state.tokens"],
    "rllib": [],
    "rllib.episode_window": [f"{_RLLIB}.connectors.episode_window"],
    "rllib.forward": [f"{_RLLIB}.modules.forward"],
    "rllib.modules": [f"{_RLLIB}.modules.restoring"],
    "rllib.rules": [f"{_RLLIB}.modules.rules"],
    "rllib.saved": [f"{_RLLIB}.saved"],
    "rllib.torch_network": _NETWORK,
    "rllib.unpickling": [f"{_RLLIB}.unpickling"],
    "rllib.user_connector": [f"{_RLLIB}.connectors.user_connector"],
    "schemas": ["wire.steps"],
}
"""From a module that is gone to those that hold its contents now."""
_CLASSES = {"Habits": ("Traits", {"witness": "reference"}), "Witness": ("ReferenceCall", {})}
"""From a class of those modules to its present name, and the present names of its fields."""


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inside = name.partition(".")
        is_moved = package == "policyserve" and inside in _MODULES
        return ModuleSpec(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, _MODULES[module.__name__.partition(".")[2]])


def _find(homes: list[str], name: str) -> Any:
    name, fields = _CLASSES.get(name, (name, {}))
    for home in homes:
        if (found := getattr(import_module(f"policyserve.{home}"), name, None)) is not None:
            return _with_fields_renamed(found, fields) if fields else found
    raise AttributeError(name)


def _with_fields_renamed(cls: type, fields: dict[str, str]) -> type:
    class Pickled:
        def __setstate__(self, state: dict[str, Any]) -> None:
            vars(self).update({fields.get(key, key): value for key, value in state.items()})
            self.__class__ = cls

    return Pickled


def install() -> None:
    sys.meta_path.append(_MovedModules())
