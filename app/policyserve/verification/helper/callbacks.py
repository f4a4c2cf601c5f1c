"""Run a checkpoint's own callbacks in its sampler, and note what they do to the env."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from .failures import Refusal, explain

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
_REACHES_ENVS = re.compile(r"envs?|foreach_env(_with_\w+)?|get_sub_environments|make_env")
_CHANGES = re.compile(
    r"(?!set_(weights|state|policy|is_policy|global))(set|update|increase|advance|next)_\w+"
    r"|setattr|make_env"
)


class Callbacks:
    """One that fails is passed over: it may need its tracker, or a run that is training."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.env: Any = None
        self.not_run: list[str] = []
        self.stopped: dict[str, str] = {}
        """Why, by the name of the hook."""
        self.changes: list[str] = []
        """What they set in the env before its first step."""
        self._hooks: dict[str, list[Any]] = {name: [] for name in _OF_THE_SAMPLER}
        self._unseen: list[Any] = []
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
        setters = [_name(hook) for hook in self._unseen if _changes_envs(hook)]
        return {
            "not_run": self.not_run,
            "stopped": self.stopped,
            "changes": self.changes,
            "unseen_setter": next(iter(setters), None),
        }

    def _add(self, hooks_named: Callable[[str], list[Any]]) -> None:
        for name in (*_OF_THE_SAMPLER, *_OF_THE_ALGORITHM):
            for hook in filter(callable, hooks_named(name)):
                if not getattr(hook, "__module__", "").startswith("ray.rllib.callbacks."):
                    self._hooks.get(name, self._unseen).append(hook)

    def _call(self, name: str, **keywords: Any) -> None:
        self._played |= name == "on_episode_step"
        for hook in self._hooks[name]:
            before = _settings(self.env) if name in _BEFORE_PLAY and not self._played else {}
            try:
                hook(**keywords)
            except Refusal as missing:
                self.not_run = self.not_run or [str(missing)]
            except Exception as error:
                if _name(hook) not in self.stopped:
                    self.stopped[_name(hook)] = explain(error)
                    self._unseen.append(hook)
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
    for depth in range(20):
        if not hasattr(env, "__dict__"):
            break
        for name, value in {**vars(type(env)), **vars(env)}.items():
            if not name.startswith("__") and _is_plain(value):
                found[depth, name] = repr(value)
        env = vars(env).get("env")
    return found


def _is_plain(value: Any, depth: int = 2) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and len(items) < 100 and all(_is_plain(v, depth - 1) for v in items)
    return isinstance(value, (bool, int, float, str, type(None), np.ndarray, np.generic))


def _changes_envs(hook: Any) -> bool:
    """Read from its code, since what it does depends on results that only training has."""
    owner = getattr(hook, "__self__", None)
    return any(_changes(code, False) for code in _codes(hook, owner, set()))


def _changes(code: CodeType, reaches: bool) -> bool:
    names = [*code.co_names, *(c for c in code.co_consts if isinstance(c, str))]
    steps = list(dis.get_instructions(code))
    loaded = " ".join(str(step.argval) for step in steps if re.match("LOAD_(?!CONST)", step.opname))
    reaches |= any(map(_REACHES_ENVS.fullmatch, re.findall(r"\w+", loaded)))
    stores = any(
        step.opname == "STORE_ATTR" and "self" not in str(before.argval)
        for before, step in zip(steps, steps[1:])
    )
    inner = (_changes(c, reaches) for c in code.co_consts if isinstance(c, CodeType))
    return (reaches and (stores or any(map(_CHANGES.fullmatch, names)))) or any(inner)


def _codes(function: Any, owner: Any, seen: set[CodeType]) -> Iterator[CodeType]:
    """Its own, and that of the owner's functions and methods that it names."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None)
    if code is None or code in seen:
        return
    seen.add(code)
    yield code
    for name in _names(code):
        called = function.__globals__.get(name) or getattr(type(owner), name, None)
        is_rllibs = re.match(r"ray\.(?!rllib\.examples)", getattr(called, "__module__", "") or "")
        if inspect.isfunction(called) and not is_rllibs:
            yield from _codes(called, owner, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
