"""Read from a callback's code whether it changes its env.

It may do so only after many episodes, or on a result of training, so no short run shows it.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

_SETTER = re.compile(
    r"(?!set_(weights|state)$)_?(set|update|increase|raise|advance|next|change|switch)_\w+"
)
_NOT_ENVS = ("self", "algorithm", "trainer", "worker", "policy", "episode", "result")
_BY_NAME = {"setattr", "set_attr", "set_wrapper_attr", "call"}
_CLEARED = (None, 0, "", ())


def layers(env: Any) -> Iterator[Any]:
    for _ in range(20):
        if not hasattr(env, "__dict__"):
            return
        yield env
        env = vars(env).get("env")


def find_change(hook: Any, env: Any) -> str | None:
    """Such as `sets the env's level`. What the env's own code never reads does not count."""
    classes = [cls for layer in layers(env) for cls in type(layer).__mro__ if _is_owners(cls)]
    methods = [getattr(it, "fget", it) for cls in classes for it in vars(cls).values()]
    own = {code for method in methods for code in _codes(method, None, set())}
    loaded = {s.argval for code in own for s in dis.get_instructions(code) if _loads(s)}
    keys = {it for code in own for it in code.co_consts if isinstance(it, str)}
    namespaces = [getattr(method, "__globals__", {}) for method in methods]

    def has(name: str) -> bool:
        return any(name in vars(layer) or hasattr(type(layer), name) for layer in layers(env))

    def is_read(name: Any) -> bool:
        is_the_owners = name in loaded and (has(name) or any(name in it for it in namespaces))
        return is_the_owners or (not classes and isinstance(name, str) and has(name))

    for code in _codes(hook, getattr(hook, "__self__", None), set(own)):
        texts = [it for it in code.co_consts if isinstance(it, str)]
        by_name = texts if _BY_NAME.intersection(code.co_names) else []
        for name in (*code.co_names, *by_name):
            if name == "make_env" or (_SETTER.fullmatch(name) and has(name)):
                return f"calls the env's {name}"
        for name in (*_stored(code, keys), *by_name):
            if is_read(name):
                return f"sets the env's {name}"
    return None


def _loads(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")


def _stored(code: CodeType, keys: set[Any]) -> Iterator[str]:
    """The attributes and globals that it assigns to, or to one of whose `keys`."""
    first = code.co_varnames[: min(code.co_argcount, 1)]
    others = {*_NOT_ENVS, *(first if code.co_name.startswith("on_") else ())}
    steps = list(dis.get_instructions(code))
    for end, step in enumerate(steps):
        if step.opname == "STORE_SUBSCR" and str(steps[end - 1].argval) in keys:
            end -= 2
            if not _loads(steps[end]):
                continue
        elif step.opname not in ("STORE_ATTR", "STORE_GLOBAL"):
            continue
        start = end  # of a dotted name, which follows the value that it is given
        while steps[start].opname in ("LOAD_ATTR", "STORE_ATTR"):
            start -= 1
        path, value = [str(it.argval) for it in steps[start : end + 1]], steps[start - 1]
        is_cleared = value.opname.startswith(("LOAD_CONST", "BUILD_")) and value.argval in _CLEARED
        if not is_cleared and (path[0] not in others or any("env" in name for name in path)):
            yield path[-1]


def _codes(function: Any, owner: Any, seen: set[CodeType]) -> Iterator[CodeType]:
    """Its own, with those nested in it and those of the owner's functions that it names."""
    function = inspect.unwrap(getattr(function, "func", function))
    waiting = [getattr(function, "__code__", None)]
    while waiting:
        code = waiting.pop()
        if not isinstance(code, CodeType) or code in seen:
            continue
        seen.add(code)
        yield code
        waiting += code.co_consts
        modules = [
            it for it in map(function.__globals__.get, code.co_names) if inspect.ismodule(it)
        ]
        for name in code.co_names:
            places = (function.__globals__, vars(type(owner)), *map(vars, modules))
            called = next(
                (it[name] for it in places if name in it), getattr(type(owner), name, None)
            )
            if inspect.isfunction(called) and _is_owners(called):
                yield from _codes(called, owner, seen)


def _is_owners(value: Any) -> bool:
    name = getattr(value, "__module__", None) or ""
    file = getattr(getattr(value, "__code__", None), "co_filename", "")
    if name.startswith("ray.rllib.examples"):
        return True
    is_library = re.match(r"(ray|gym|gymnasium|pettingzoo|builtins|typing|abc)(\.|$)", name)
    return not (is_library or re.search(r"[/\\](lib[/\\]python|site-packages)", file))
