"""Make the env that a name stands for: a Gymnasium ID, or `module:name`."""

import copy
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from policyserve.errors import EnvError, PolicyServeError, summarize

_HOW_TO_NAME = "Name it with --env: a Gymnasium ID, module:Class or module:factory_function."


class EnvConfig(dict[str, Any]):
    """A dict with the attributes of RLlib's EnvContext, which envs written for RLlib read."""

    worker_index = 0
    vector_index = 0
    num_workers = 0
    remote = False
    recreated_worker = False


@dataclass(frozen=True)
class EnvSpec:
    name: str | None
    """None where the checkpoint names no env that could be imported."""
    config: Mapping[str, Any] = field(default_factory=dict)

    def overridden(self, name: str | None, config: Mapping[str, Any] | None) -> "EnvSpec":
        """With the user's choices. The saved config stays unless another one is given."""
        return EnvSpec(name or self.name, self.config if config is None else config)

    def make(self) -> Any:
        if self.name is None:
            raise EnvError(f"The checkpoint names no env that can be imported. {_HOW_TO_NAME}")
        try:
            return _resolve(self.name)(EnvConfig(copy.deepcopy(dict(self.config))))
        except PolicyServeError:
            raise
        except Exception as error:
            raise EnvError(
                f"Making the env {self.name} with the config {dict(self.config)} failed "
                f"({summarize(error)}). Check --env and --env-config."
            ) from error


def _resolve(name: str) -> Callable[[EnvConfig], Any]:
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        try:
            target: Any = importlib.import_module(module_name)
        except ImportError as error:
            raise EnvError(
                f"Cannot import {module_name} for the env {name} ({summarize(error)}). Install "
                "it or put its folder on PYTHONPATH."
            ) from error
        for part in attribute.split("."):
            target = getattr(target, part, None)
        if callable(target):
            return lambda config: _call(target, config)

    def from_registry(config: EnvConfig) -> Any:
        try:
            return gymnasium.make(attribute, disable_env_checker=True, **config)
        except gymnasium.error.UnregisteredEnv as error:
            raise EnvError(
                f"No env is known as {name!r} here; a name given to tune.register_env exists only "
                f"in the training script. {_HOW_TO_NAME} (Gymnasium says: {error})"
            ) from error

    return from_registry


def _call(factory: Callable[..., Any], config: EnvConfig) -> Any:
    """RLlib passes the config as one dict; a Gymnasium class takes it as keywords, or not at all."""
    parameters = list(inspect.signature(factory).parameters.values())
    first = parameters[0] if parameters else None
    takes_dict = (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD, first.VAR_POSITIONAL)
        and first.name not in config
        and (first.default is first.empty or any(w in first.name for w in _CONFIG_WORDS))
    )
    return factory(config) if takes_dict else factory(**config)


_CONFIG_WORDS = ("conf", "cfg", "ctx", "context")
