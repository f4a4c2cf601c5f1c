"""`policyserve.inspect`."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Unpack

import numpy as np
from gymnasium.spaces import Dict, Tuple

from policyserve import spaces
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.pickles.custom_spaces import noting_unknown_spaces
from policyserve.checkpoints.plan import describe
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import find_source
from policyserve.checkpoints.tune.ranking import Ranking
from policyserve.envs import redaction
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.policy.guards import describe_guards


@spelling_out_options
def inspect(
    source: Any,
    *,
    load: bool = False,
    module_id: str | None = None,
    **options: Unpack[SourceKeywords],
) -> dict[str, Any]:
    """Describe a source, as `policyserve inspect --json` does, without running any of its code.

    `load=True` does run it, and adds each module's runtime, version, statefulness and notes.
    """
    with ExitStack() as stack:
        unknown = [] if load else stack.enter_context(noting_unknown_spaces())
        found = find_source(source, given := SourceOptions.of(options))
        checkpoint = found.open(given)
    chosen = checkpoint.module_ids if module_id is None else [checkpoint.choose_module(module_id)]
    modules, faults = {}, []
    for name in chosen:
        try:
            modules[name] = _describe_module(checkpoint, name, load, unknown)
        except CheckpointError as error:
            if load:
                raise
            modules[name] = {"refused": str(error), **_outline(checkpoint, name)}
            faults.append(error)
    # One module must not hide the rest, but a checkpoint that is all damage is an error.
    if faults and len(faults) == len(chosen) and all(map(_is_damage, faults)):
        raise faults[0]
    return {
        "checkpoint": str(checkpoint.location),
        "format": checkpoint.format,
        "algorithm": checkpoint.algorithm,
        "ray_version": checkpoint.ray_version,
        "env": checkpoint.env.name,
        "env_config": redaction.redacted(_plain(checkpoint.env.config)),
        "multi_agent": checkpoint.multi_agent,
        "modules": modules,
        "ranking": found.ranking and _describe_ranking(found.ranking),
    }


def _is_damage(error: CheckpointError) -> bool:
    return not (isinstance(error, UnsupportedError) or error.cures)


def _outline(checkpoint: Checkpoint, module_id: str) -> dict[str, Any]:
    try:
        with noting_unknown_spaces():
            known = checkpoint.outline(module_id)
    except CheckpointError:
        return {}
    return {k: v if k == "network" else _space_form(v) for k, v in known.items() if v is not None}


def _space_form(space: spaces.Space) -> dict[str, Any]:
    """A space that we do not know has only its `type`."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {str(k): _space_form(v) for k, v in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [_space_form(part) for part in space]}
    try:
        return spaces.to_json(space)
    except UnsupportedError:
        return {"type": str(space)}


def _describe_module(
    checkpoint: Checkpoint, module_id: str, load: bool, unknown: list[UnsupportedError]
) -> dict[str, Any]:
    guards = checkpoint.options.guards
    if not load:
        if unknown:
            with checkpoint.refusing(module_id):
                raise unknown[0].reworded(unknown[0].reason)
        described = describe(checkpoint.plan(module_id))
        described["transforms"] += [describe_guards(guards)] if guards else []
        return described
    plan, function = checkpoint.load(module_id)
    function = function.guarded(guards) if guards else function
    return describe(plan) | {
        "transforms": function.describe_transforms(),
        "runtime": function.network.runtime,
        "device": str(function.network.device),
        "version": function.version,
        "stateful": function.memory is not None,
        "notes": list(function.notes),
    }


def _describe_ranking(ranking: Ranking) -> dict[str, Any]:
    return {
        "metric": ranking.metric,
        "mode": ranking.mode,
        "checkpoints": [
            {
                "checkpoint": str(candidate.location),
                "trial": candidate.trial,
                "iteration": candidate.iteration,
                "score": candidate.score,
            }
            for candidate in ranking.candidates
        ],
        "failed_trials": ranking.failed_trials,
        "unreported": ranking.unreported,
    }


def _plain(value: Any, depth: int = 0) -> Any:
    """An env's config may hold anything; what JSON cannot carry is shown as text."""
    if depth > 20:
        return "..."
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)
