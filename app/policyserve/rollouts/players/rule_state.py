"""What a rule keeps outside an episode's own copy of it: globals, closures, class attributes."""

import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from policyserve.policy.code_files import is_users_module
from policyserve.policy.fingerprint import fingerprint, names_in

_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
"""A job seeds these for each episode."""


def shared_state(rule: Any) -> dict[str, str]:
    """A hash of each value that the rule can reach by name, through the user's own code."""
    package = _module_of(rule).partition(".")[0]
    state: dict[str, str] = {}
    seen: dict[int, tuple[Any, str]] = {}
    waiting = [("its attributes", rule)]
    while waiting:
        name, value = waiting.pop()
        if _is_seeded(value):
            continue
        if id(value) not in seen:
            seen[id(value)] = value, fingerprint(_readable(value))
            waiting += _reached_from(name, value, package)
        state[name] = seen[id(value)][1]
    return state


def _reached_from(name: str, value: Any, package: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, MethodType):
        yield from ((f"{name}.__func__", value.__func__), (f"{name}.__self__", value.__self__))
    elif isinstance(value, partial):
        yield f"{name}.func", value.func
    elif isinstance(value, staticmethod | classmethod | property):
        yield name, getattr(value, "__func__", None) or getattr(value, "fget", None)
    elif isinstance(value, ModuleType) or not _is_own(_module_of(value), package):
        return
    elif isinstance(value, FunctionType):
        yield from _used_by(value, package)
    elif isinstance(value, type):
        yield from ((f"{value.__name__}({base.__name__})", base) for base in value.__bases__)
        for key, member in vars(value).items():
            if callable(member) or not key.startswith(("__", "_abc_")):
                yield f"{value.__name__}.{key}", member
    else:
        yield type(value).__name__, type(value)
        # One by one, since an object that holds a lock cannot be read as a whole.
        yield from ((f"{name}.{key}", it) for key, it in getattr(value, "__dict__", {}).items())


def _used_by(function: FunctionType, package: str) -> Iterator[tuple[str, Any]]:
    code, title = function.__code__, function.__qualname__
    yield f"the defaults of {title}", [function.__defaults__, function.__kwdefaults__]
    yield from ((f"{title}.{key}", value) for key, value in vars(function).items())
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            yield f"{name} of {title}", cell.cell_contents
    names = dict.fromkeys(names_in(code))
    scopes = [function.__globals__]
    scopes += [vars(sys.modules[it]) for it in names if it in sys.modules and _is_own(it, package)]
    for scope in scopes:
        for name in (name for name in names if name in scope):
            if not isinstance(value := scope[name], ModuleType):
                yield f"{scope.get('__name__')}.{name}", value
            elif _is_own(value.__name__, package) and all(vars(value) is not it for it in scopes):
                scopes.append(vars(value))


def _readable(value: Any) -> Any:
    if isinstance(value, type | FunctionType | ModuleType):
        return value.__name__  # what it holds is followed by name
    if isinstance(value, GeneratorType):
        place = value.gi_frame and value.gi_frame.f_lasti
        return place, dict(inspect.getgeneratorlocals(value))
    return (value.args, value.keywords) if isinstance(value, partial) else value


def _is_seeded(value: Any) -> bool:
    owner = value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else None
    return any(owner is generator for generator in _GLOBAL_GENERATORS)


def _module_of(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    return str(getattr(value if callable(value) else type(value), "__module__", ""))


def _is_own(module: str, package: str) -> bool:
    return module.partition(".")[0] == package or is_users_module(module)
