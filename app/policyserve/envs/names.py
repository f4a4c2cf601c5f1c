"""Find what an env's name stands for: a registered name, a Gymnasium ID, or `module:name`."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from policyserve.envs.env_config import EnvConfig
from policyserve.envs.tune_private import registered_env
from policyserve.errors import EnvError, InputError, summarize

HOW_TO_NAME = "Name it with --env: a Gymnasium ID, module:Class or module:factory_function."
_CONFIG_WORDS = ("conf", "cfg", "ctx", "context", "params", "settings", "options")


def name_of(env: Any) -> str:
    """`env` as the Python API takes it: a name, or a class or function that has one."""
    if isinstance(env, str):
        return env
    name = f"{getattr(env, '__module__', None)}:{getattr(env, '__qualname__', '<instance>')}"
    if not callable(env) or "<" in name:
        raise InputError(
            "env: expected a Gymnasium ID, module:name, or a class or function defined at the top "
            f"of a module, received {env!r}. A job makes several envs, and stores their name."
        )
    return name


def resolve(name: str) -> Callable[[EnvConfig, dict[str, Any]], Any]:
    """In RLlib's order, so that a name means here what it meant in training."""
    if creator := registered_env(name):
        return partial(_create, creator)
    is_class_path = all(part.isidentifier() for part in name.split("."))
    separator = "." if is_class_path and name not in gymnasium.registry else ":"
    module_name, _, attribute = name.rpartition(separator)
    if module_name:
        try:
            target: Any = importlib.import_module(module_name)
        except Exception as error:
            raise EnvError(
                f"Cannot import {module_name} for the env {name} ({summarize(error)}). Install "
                "it, put its folder on PYTHONPATH, or give its file with --import."
            ) from error
        for part in attribute.split("."):
            target = getattr(target, part, None)
        if callable(target):
            return partial(call_factory, target)
    return partial(_from_registry, name, gymnasium.registry.get(attribute, attribute))


def _from_registry(name: str, entry: Any, config: EnvConfig, keywords: dict[str, Any]) -> Any:
    try:
        return gymnasium.make(entry, disable_env_checker=True, **{**config, **keywords})
    except gymnasium.error.UnregisteredEnv as error:
        module_name, _, attribute = name.rpartition(":")
        if module_name:
            close = difflib.get_close_matches(attribute, dir(sys.modules[module_name]), n=1)
            raise EnvError(
                f"{module_name} has no class or function {attribute!r}, and registers no such "
                f"ID. {f'Did you mean {module_name}:{close[0]}?' if close else HOW_TO_NAME}"
            ) from error
        raise EnvError(
            f"No env is known as {name!r} here. If your code registers it, with tune.register_env "
            f"or gymnasium.register, give that module with --import. Or name the env with "
            "--env: a Gymnasium ID, module:Class or module:factory_function. "
            f"(Gymnasium says: {error})"
        ) from error


def _create(creator: Callable[[Any], Any], config: EnvConfig, _keywords: dict[str, Any]) -> Any:
    return creator(config)


def call_factory(
    factory: Callable[..., Any],
    config: EnvConfig,
    keywords: dict[str, Any],
    takes_dict: bool = False,
) -> Any:
    """RLlib passes the config as one dict; a Gymnasium class takes keywords, or nothing."""
    parameters = inspect.signature(factory).parameters
    keywords = {name: value for name, value in keywords.items() if name in parameters}
    first = next(iter(parameters.values()), None)
    takes_dict = takes_dict or (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD, first.VAR_POSITIONAL)
        and first.name not in config
        and (first.default is first.empty or any(w in first.name for w in _CONFIG_WORDS))
    )
    return factory(config, **keywords) if takes_dict else factory(**{**config, **keywords})
