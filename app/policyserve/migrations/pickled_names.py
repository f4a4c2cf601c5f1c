"""Pickled policies name the modules of the release that made them, so those names still import."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW = {
    "policyserve.client.aliases": "client.assignments",
    "policyserve.observations": "wire.observations",
    "policyserve.policy.legacy": "policy.old_transforms",
    "policyserve.policy.memory": "policy.state.memory",
    "policyserve.policy.network": "policy.networks.network",
    "policyserve.policy.onnx_network": "policy.networks.onnx_network",
    "policyserve.policy.tokens": "policy.state.tokens",
    "policyserve.rllib": "checkpoints.rllib",
    "policyserve.rllib.episode_window": "checkpoints.rllib.connectors.episode_window",
    "policyserve.rllib.forward": "checkpoints.rllib.modules.forward",
    "policyserve.rllib.modules": "checkpoints.rllib.modules.restoring",
    "policyserve.rllib.rules": "checkpoints.rllib.modules.rules",
    "policyserve.rllib.saved": "checkpoints.rllib.saved",
    "policyserve.rllib.torch_network": "checkpoints.rllib.modules.torch_network",
    "policyserve.rllib.unpickling": "checkpoints.rllib.unpickling",
    "policyserve.rllib.user_connector": "checkpoints.rllib.connectors.user_connector",
    "policyserve.schemas": "wire.steps",
}


class _EarlierNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _NOW else None

    def exec_module(self, module: ModuleType) -> None:
        current = import_module(f"policyserve.{_NOW[module.__name__]}")
        vars(module)["__getattr__"] = lambda name: getattr(current, name)


def install() -> None:
    sys.meta_path.append(_EarlierNames())
