"""Drift against filters that RLlib trained, with no bounds to notice it first."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from parity import toys
from policyserve.decisions.fields import fields_of, filter_moments
from policyserve.policy.drift import TrainingRange


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flatten_then_filter", {}),
        ("filter_then_frames", {}),
        ("history", {}),
        ("crew", {"module_id": "rower"}),
    ],
)
def test_the_wrong_unit_is_counted_and_ordinary_observations_are_not(loaded, name, options):
    function = loaded(name, **options)._function
    space, batch = function.observation_space, function.example_batch(40)
    measured = TrainingRange(Box(-np.inf, np.inf, space.shape), function.input_transforms)
    space.seed(0)
    rows = [space.sample() for _ in range(40)]
    if batch.agents:  # each keeps to its own part of the space
        rows = [toys.Crew({}).reset(seed=i)[0][agent] for i, agent in enumerate(batch.agents)]
    batch.observations = np.stack(rows)
    assert measured.count_outside(batch, function(batch).unfiltered) == 0
    batch.observations[:7, 0] = 1000
    assert measured.count_outside(batch, function(batch).unfiltered) == 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flatten_then_filter", "filter_then_frames", "history"])
def test_the_log_gets_the_filters_statistics_for_each_field(loaded, name):
    function = loaded(name)._function
    space, moments = function.observation_space, filter_moments(function)
    assert list(moments) == [field.name for field in fields_of(space)]
    means = np.array([mean for mean, _ in moments.values()]).reshape(space.shape)
    assert space.contains(means.astype(space.dtype))
