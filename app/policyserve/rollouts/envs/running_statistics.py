"""Find a part of an env that learns statistics as it is played, which no checkpoint holds."""

import pickle
import re
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import numpy as np

from policyserve import envs
from policyserve.errors import EnvError

_MEAN = re.compile(r"mean|avg|average|(^|_)(mu|m)$", re.I)
_SPREAD = re.compile(r"var|std|sigma|sq|(^|_)(m2|s)$", re.I)
_COUNT = re.compile(r"count|num|seen|samples|steps|(^|_)n$", re.I)
_DEPTH = 2

Snapshot = dict[tuple[str, ...], dict[str, Any]]
"""The numbers of each object in an env, by its layer's name and the attributes that lead there."""


def snapshot(env: Any) -> Snapshot:
    found: Snapshot = {}
    for layer in envs.layers(env):
        found.update(_objects((type(layer).__name__,), layer))
    return found


def check_none_learnt(
    env: Any, before: Snapshot, reset: Callable[[], object], *, repeatable: bool
) -> None:
    """Statistics that are only logged leave the env repeatable, and a reset clears an episode's."""
    after_reset, core = None, type([*envs.layers(env)][-1]).__name__
    for path, now in snapshot(env).items():
        first, named = before.get(path, {}), "normali" in path[0].lower()
        changed = [name for name in now if not _same(now[name], first.get(name))]
        kinds = [any(map(kind.search, changed)) for kind in (_MEAN, _SPREAD)]
        if not (any(kinds) if named else all(kinds) and not repeatable):
            continue
        if after_reset is None:
            reset()
            after_reset = snapshot(env)
        last = after_reset.get(path, {})
        counts = (name for name in changed if _COUNT.search(name) and np.ndim(now[name]) == 0)
        keeps_count = any(last.get(name, 0) >= now[name] > first.get(name, 0) for name in counts)
        if keeps_count or (not repeatable and (named or path[0] != core)):
            raise EnvError(
                f"The env normalises with statistics that it learns as it is played, in "
                f"{'.'.join(path)}. No checkpoint holds those of training, so a new env would "
                "give the policy other observations, or the score another scale. Give --env a "
                "factory that restores and freezes the statistics of observations (in Gymnasium, "
                "`update_running_mean = False`) and leaves rewards raw. If they were not saved, "
                "train again with RLlib's MeanStdFilter, which is."
            )


def _objects(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    fields = {str(name): each for name, each in list(fields.items())[:200]}
    kinds = (_MEAN, _SPREAD, _COUNT)
    yield (
        path,
        {
            name: np.array(each)
            for name, each in fields.items()
            if isinstance(each, Number | np.ndarray) and any(kind.search(name) for kind in kinds)
        },
    )
    for name, each in fields.items() if len(path) <= _DEPTH else ():
        if not (hasattr(each, "step") or callable(each) or isinstance(each, type(np))):
            yield from _objects((*path, name), each)


def _same(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)
