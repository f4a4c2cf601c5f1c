import json

import numpy as np
import pytest
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from policyserve import InputError, nests, spaces
from policyserve.wire.observations import read_observation, read_observations
from wire.strategies import any_space

PAIR = Box(-1, 1, (2,), np.float32)
PIXELS = Box(0, 255, (2,), np.uint8)
NESTED = Dict(position=PAIR, gear=Tuple([Discrete(3), MultiBinary(2)]))


def assert_identical(first, second):
    for a, b in zip(nests.leaves(first), nests.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@given(any_space)
def test_a_space_survives_json(space):
    assert spaces.from_json(json.loads(json.dumps(spaces.to_json(space), allow_nan=False))) == space


@given(any_space, st.integers(1, 3))
def test_rows_plain_lists_and_stacked_arrays_read_alike(space, count):
    stacked = spaces.examples(space, count)
    rows = [nests.take(stacked, row) for row in range(count)]
    for form in (stacked, rows, json.loads(json.dumps(nests.to_plain(rows)))):
        batch, size = read_observations(space, form)
        assert size == count
        assert_identical(batch, stacked)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("zab"), inner),
    max_leaves=8,
)


@given(any_space, junk)
def test_junk_is_refused_or_read_as_finite_arrays_of_the_right_shape(space, value):
    for read in (
        lambda: (read_observation(space, value), 1),
        lambda: read_observations(space, value),
    ):
        try:
            batch, size = read()
        except InputError:
            continue
        for leaf, part in zip(
            nests.leaves(batch), nests.leaves(spaces.structure(space)), strict=True
        ):
            assert (leaf.shape, leaf.dtype) == ((size, *part.shape), part.dtype)
            assert np.isfinite(leaf).all()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (PAIR, [1, 2, 3], "observation: expected numbers of shape (2,), received shape (3,)"),
        (PAIR, [0, float("nan")], "observation[1]: expected a finite number"),
        (PAIR, [1e39, 0], "received 1e+39"),
        (PAIR, [10**400, 0], "overflows"),
        (PAIR, ["1", "2"], "received str '1'"),
        (PAIR, [0, None], "received null"),
        (PAIR, [True, False], "received bool True"),
        (PAIR, [[1], [2, 3]], "not a regular array"),
        (PAIR, ([0, 0], {}), "reset()'s (observation, info)"),
        (PAIR, ([0, 0], 1.0, False, False, {}), "step()'s whole tuple"),
        (PAIR, [[0, 0]], "use act_batch"),
        (PAIR, {"agent": [0, 0]}, "one agent's observation"),
        (PAIR, "[0, 0]", "not a string"),
        (PIXELS, [0, 256], "observation[1]: expected a whole number from 0 to 255, received 256"),
        (PIXELS, [0.5, 1], "received 0.5"),
        (Box(0, 9, (1,), np.int64), [2.0**63], "whole number"),
        (Box(0, 1, (4, 5, 3)), np.zeros((3, 4, 5)), "channels come first"),
        (Discrete(3), 3, "from 0 to 2, received 3"),
        (Discrete(3), -1, "received -1"),
        (MultiDiscrete([2, 5]), [2, 4], "observation[0]"),
        (NESTED, {"position": [0, 0]}, "missing ['gear']"),
        (NESTED, {"position": [0, 0], "gear": [0, [0, 1]], "x": 1}, "unknown ['x']"),
        (NESTED, {"position": [0, 0], "gear": [0, [0, 2]]}, "observation.gear[1][1]"),
    ],
)
def test_a_bad_observation_is_explained(space, value, message):
    with pytest.raises(InputError) as caught:
        read_observation(space, value)
    assert message in str(caught.value)


def test_values_outside_a_boxs_bounds_and_boolean_masks_pass():
    assert read_observation(PAIR, [7, -9]).tolist() == [[7, -9]]
    assert read_observation(Box(0, 1, (2,)), [True, False]).tolist() == [[1, 0]]


def test_a_bad_row_is_named():
    with pytest.raises(InputError, match=r"observations\[1\]: expected"):
        read_observations(PAIR, [[0, 0], [0]])
    with pytest.raises(InputError, match="received a single one"):
        read_observations(PAIR, [0, 0])
    with pytest.raises(InputError, match="at least one"):
        read_observations(PAIR, [])


@given(any_space)
def test_leaves_are_in_the_order_of_rllibs_tree_library(space):
    nest = spaces.structure(space)
    assert nests.leaves(nest) == tree.flatten(nest)
    numbers = list(range(len(tree.flatten(nest))))
    assert nests.rebuild(nest, numbers) == tree.unflatten_as(nest, numbers)


def test_a_vector_envs_whole_reset_is_recognised():
    with pytest.raises(InputError, match=r"reset\(\)'s \(observations, info\)"):
        read_observations(Box(-1, 1, (4,)), (np.zeros((3, 4)), {}))
