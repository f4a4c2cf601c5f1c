"""Run a checkpoint's own callbacks in its sampler, and note what they do to the env."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..failures import Refusal, explain
from .changes import find_change, layers

_BEFORE_PLAY = (
    *("on_environment_created", "on_sub_environment_created"),
    *("on_episode_created", "on_episode_start"),
)
_OF_THE_SAMPLER = (
    *_BEFORE_PLAY,
    *("on_episode_step", "on_episode_end", "on_sample_end"),
    *("on_create_policy", "on_postprocess_trajectory"),
)
_OF_THE_ALGORITHM = ("on_algorithm_init", "on_checkpoint_loaded", "on_train_result")


class Callbacks:
    """One that fails is passed over: it may need its tracker, or a run that is training."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.env: Any = None
        self.not_run: list[str] = []
        self.stopped: dict[str, str] = {}
        """Why, by the name of the hook."""
        self.changes: list[str] = []
        """What they set in the env before its first step."""
        self._hooks: dict[str, list[Any]] = {
            name: [] for name in (*_OF_THE_SAMPLER, *_OF_THE_ALGORITHM)
        }
        self._played = False
        for cls in _listed(settings.get("callbacks_class")):
            try:
                made = cls()
            except Exception as error:
                self.not_run.append(f"{getattr(cls, '__name__', cls)} ({explain(error)})")
                continue
            for each in getattr(made, "_callback_list", [made]):
                self._add(partial(_method, each))
        self._add(lambda name: _listed(settings.get(f"callbacks_{name}")))

    def as_class(self) -> type:
        from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

        hooks = {name: staticmethod(partial(self._call, name)) for name in _OF_THE_SAMPLER}
        return type("OwnCallbacks", (AlgorithmConfig().callbacks_class,), hooks)

    def report(self) -> dict[str, Any]:
        found = ((h, find_change(h, self.env)) for hooks in self._hooks.values() for h in hooks)
        setters = (f"{_name(hook)}, which {change}," for hook, change in found if change)
        return {
            "not_run": self.not_run,
            "stopped": self.stopped,
            "changes": self.changes,
            "setter": next(setters, None),
        }

    def _add(self, hooks_named: Callable[[str], list[Any]]) -> None:
        for name in self._hooks:
            for hook in filter(callable, hooks_named(name)):
                if not getattr(hook, "__module__", "").startswith("ray.rllib.callbacks."):
                    self._hooks[name].append(hook)

    def _call(self, name: str, **keywords: Any) -> None:
        self._played |= name == "on_episode_step"
        for hook in self._hooks[name]:
            before = _settings(self.env) if name in _BEFORE_PLAY and not self._played else {}
            try:
                hook(**keywords)
            except Refusal as missing:
                self.not_run = self.not_run or [str(missing)]
            except Exception as error:
                self.stopped.setdefault(_name(hook), explain(error))
            after = _settings(self.env) if before else {}
            self.changes += [
                f"{_name(hook)} changed the env's {key[1]} from {value:.40} to {after[key]:.40}"
                for key, value in before.items()
                if after.get(key, value) != value
            ]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value] * (value is not None)


def _method(callback: Any, name: str) -> list[Any]:
    return [getattr(callback, name, None)]


def _name(hook: Any) -> str:
    return str(getattr(hook, "__qualname__", hook)).rpartition("<locals>.")[2]


def _settings(env: Any) -> dict[tuple[int, str], str]:
    """The plain attributes of an env and of those that it wraps, as text."""
    found = {}
    for depth, layer in enumerate(layers(env)):
        for name, value in {**vars(type(layer)), **vars(layer)}.items():
            if not name.startswith("__") and _is_plain(value):
                found[depth, name] = repr(value)
    return found


def _is_plain(value: Any, depth: int = 2) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and len(items) < 100 and all(_is_plain(v, depth - 1) for v in items)
    return isinstance(value, (bool, int, float, str, type(None), np.ndarray, np.generic))
