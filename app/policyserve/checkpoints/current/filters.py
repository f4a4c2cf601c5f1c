"""The trained statistics of a MeanStdFilter, frozen."""

import zlib
from typing import Any

import numpy as np

from policyserve.checkpoints.current.files import read_state, state_file
from policyserve.checkpoints.pickles import damaged
from policyserve.checkpoints.serialized import filter_moments
from policyserve.errors import CheckpointError, summarize
from policyserve.policy.transforms import Normalize
from policyserve.storage import Location

_EPSILON = 1e-6


class UntrainedFilterError(CheckpointError):
    """In a multi-agent run this only rules out the one agent, who may never have appeared."""


def read_filter(folder: Location, agent: Any) -> Normalize | None:
    """None where RLlib passes the observation through, as it does a discrete one."""
    file = state_file(folder)
    by_agent = read_state(file)
    try:
        saved = by_agent[agent]
        if saved["shape"] is None:
            return None
        (statistics,) = saved["running_stats"]
        count, mean, squares = filter_moments(statistics)
        centre, rescale = saved["de_mean_to_zero"], saved["de_std_to_one"]
        clip = float(saved["clip_by_value"]) if saved["clip_by_value"] else None
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise damaged(file, summarize(error)) from error
    if count < 2:
        whose = "" if agent is None else f" for the agent {agent}"
        raise UntrainedFilterError(
            f"{file} has no trained statistics{whose}: the filter saw {count} observations. Save "
            "the checkpoint after a training iteration, with merge_env_runner_states left on."
        )
    # RLlib takes the variance and the deviation in float32, and the rest in float64.
    deviation = np.sqrt(np.maximum(0, (squares / (count - 1.0)).astype(np.float32)))
    return Normalize(
        mean if centre else np.zeros_like(mean),
        np.asarray(deviation + _EPSILON) if rescale else np.ones_like(deviation),
        clip,
    )
