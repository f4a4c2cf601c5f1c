"""The trained statistics of a MeanStdFilter, frozen."""

import zlib
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.checkpoints.pickles.inert import damaged
from policyserve.checkpoints.pickles.serialized import filter_moments
from policyserve.checkpoints.readers.new_stack.files import read_state, state_file
from policyserve.errors import CheckpointError, summarize
from policyserve.policy.transforms import Normalize, NormalizeParts, RowMap
from policyserve.storage import Location

_EPSILON = 1e-6


class UntrainedFilterError(CheckpointError):
    """In a multi-agent run this only rules out the one agent, who may never have appeared."""


def read_filter(folder: Location, agent: Any) -> RowMap | None:
    """None where RLlib passes the observation through, as it does a discrete one."""
    file = state_file(folder)
    by_agent = read_state(file)
    try:
        saved = by_agent[agent]
        shape = saved["shape"]
        if shape is None:
            return None
        # msgpack makes a list of a Tuple's shapes.
        nested = isinstance(shape, dict) or (
            isinstance(shape, list | tuple) and not all(isinstance(n, int) for n in shape)
        )
        pairs = zip(nests.leaves(shape) if nested else [shape], saved["running_stats"], strict=True)
        parts = [None if s is None else _frozen(file, agent, saved, stats) for s, stats in pairs]
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise damaged(file, summarize(error)) from error
    return NormalizeParts(tuple(parts)) if nested else parts[0]


def _frozen(file: Location, agent: Any, saved: dict[str, Any], statistics: Any) -> Normalize:
    count, mean, squares = filter_moments(statistics)
    if count < 2:
        whose = "" if agent is None else f" for the agent {agent}"
        raise UntrainedFilterError(
            f"{file} has no trained statistics{whose}: the filter saw {count} observations. Save "
            "the checkpoint after a training iteration, with merge_env_runner_states left on."
        )
    # RLlib takes the variance and the deviation in float32, and the rest in float64.
    deviation = np.sqrt(np.maximum(0, (squares / (count - 1.0)).astype(np.float32)))
    return Normalize(
        mean if saved["de_mean_to_zero"] else np.zeros_like(mean),
        np.asarray(deviation + _EPSILON) if saved["de_std_to_one"] else np.ones_like(deviation),
        float(saved["clip_by_value"]) if saved["clip_by_value"] else None,
    )
