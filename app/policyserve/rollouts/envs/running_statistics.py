"""Find a part of an env that learns statistics as it is played, which no checkpoint holds."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from policyserve import envs
from policyserve.envs.simulators.simulator import Simulator
from policyserve.errors import EnvError
from policyserve.verification.helper.envs.insides import COUNT, MEAN, SPREAD, statistics_of

Snapshot = dict[tuple[str, ...], dict[str, Any]]
"""The numbers of each object in an env, by its layer's name and the attributes that lead there."""


def snapshot(env: Any) -> Snapshot:
    core = envs.innermost(env)
    return core.statistics() if isinstance(core, Simulator) else statistics_of(env)


def check_none_learnt(
    env: Any, before: Snapshot, reset: Callable[[], object], *, repeatable: bool
) -> None:
    """Statistics that are only logged leave the env repeatable, and a reset clears an episode's."""
    after_reset, found = None, snapshot(env)
    for path, now in found.items():
        first, named = before.get(path, {}), "normali" in path[0].lower()
        changed = [name for name in now if not _same(now[name], first.get(name))]
        kinds = [any(map(kind.search, changed)) for kind in (MEAN, SPREAD)]
        if not (any(kinds) if named else all(kinds) and not repeatable):
            continue
        if after_reset is None:
            reset()
            after_reset = snapshot(env)
        last = after_reset.get(path, {})
        counts = (name for name in changed if COUNT.search(name) and np.ndim(now[name]) == 0)
        keeps_count = any(last.get(name, 0) >= now[name] > first.get(name, 0) for name in counts)
        if keeps_count or (not repeatable and (named or path[0] != [*found][-1][0])):
            raise EnvError(
                f"The env normalises with statistics that it learns as it is played, in "
                f"{'.'.join(path)}. No checkpoint holds those of training, so a new env would "
                "give the policy other observations, or the score another scale. Give --env a "
                "factory that restores and freezes the statistics of observations (in Gymnasium, "
                "`update_running_mean = False`) and leaves rewards raw. If they were not saved, "
                "train again with RLlib's MeanStdFilter, which is."
            )


def _same(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)
