"""`policyserve.inspect`."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from policyserve import spaces
from policyserve.checkpoints.base import Checkpoint
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_ranked
from policyserve.checkpoints.tune.ranking import Ranking
from policyserve.errors import CheckpointError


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
    checkpoint, ranking = open_ranked(source, SourceOptions.of(options))
    chosen = checkpoint.module_ids if module_id is None else [checkpoint.choose_module(module_id)]
    return {
        "checkpoint": str(checkpoint.location),
        "format": checkpoint.format,
        "algorithm": checkpoint.algorithm,
        "ray_version": checkpoint.ray_version,
        "env": checkpoint.env.name,
        "env_config": _plain(checkpoint.env.config),
        "multi_agent": checkpoint.multi_agent,
        "modules": {name: _describe_module(checkpoint, name, load) for name in chosen},
        "ranking": ranking and _describe_ranking(ranking),
    }


def _describe_module(checkpoint: Checkpoint, module_id: str, load: bool) -> dict[str, Any]:
    try:
        summary = checkpoint.summarize(module_id)
    except CheckpointError as error:
        # A module that we cannot act with must not hide the rest; damage stays an error.
        if load or error.code != "unsupported":
            raise
        return {"refused": str(error)}
    described: dict[str, Any] = {
        "network": summary.network,
        "observation_space": spaces.to_json(summary.observation_space),
        "action_space": spaces.to_json(summary.action_space),
        "transforms": summary.transforms,
    }
    if load:
        function = checkpoint.build(module_id)
        described |= {
            "transforms": function.describe_transforms(),
            "runtime": function.network.runtime,
            "device": str(function.network.device),
            "version": function.version,
            "stateful": function.memory is not None,
            "notes": list(function.notes),
        }
    return described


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
