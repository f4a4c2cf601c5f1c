"""Each transform, action rule and guard gives the same in its graph as in NumPy."""

import functools
import inspect

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from exporting.linear_policies import Runner, linear_policy, side_by_side
from exporting.unity import UNITY_OPERATORS
from policyserve.checkpoints.readers.bundle.parts import _PARTS
from policyserve.exporting.onnx.network import plain_network
from policyserve.exporting.onnx.whole_policy import whole_policy
from policyserve.policy import distributions as d
from policyserve.policy import old_stack_transforms as old
from policyserve.policy import transforms as t

VECTOR, BYTES = Box(-3, 3, (3,)), Box(0, 255, (2, 3), np.uint8)
DOUBLES = Box(-1, 1, (3,), np.float64)
MIXED = Dict(
    z=VECTOR, a=Tuple([Discrete(3), MultiDiscrete([2, 4])]), flags=MultiBinary(2), image=BYTES
)
SHIFTED = Dict(a=Discrete(3, start=-1), b=MultiDiscrete([2, 3], start=[5, 0]), c=VECTOR)
TWINS = Dict(a=VECTOR, b=VECTOR)
DIALS = Box(np.float32([-2, 0]), np.float32([2, 0.5]))
ONE_SIDED = Box(np.float32([0, -1]), np.float32([np.inf, 1]))
PANEL = Dict(dials=DIALS, switch=Discrete(3))
PANEL_RULE = d.Composite(PANEL, (d.Gaussian(), d.Categorical()), (4, 3))

CHOICE, TURNING = (Discrete(3), d.Categorical(), 3), (DIALS, d.Gaussian(), 4)
MEAN, SCALE = np.array([0.3, -0.2, 0.1]), np.array([0.05, 2.0, 0.7])
FILTER = t.Normalize(MEAN, SCALE, 5)


def previous(space, acting, actions, rewards):
    add = t.AddPrevious(acting[0], actions, rewards)
    return space, *acting, [add, t.Flatten(add.output_space(space))]


def past(source, ages, shape, dtype=np.float32, **options):
    return old.FeedPast(f"past_{source}", source, ages, np.zeros(shape, dtype), **options)


# The arguments of `linear_policy`, and then any guards.
CASES = {
    "filter": (VECTOR, *CHOICE, [FILTER]),
    "filter of doubles": (DOUBLES, *CHOICE, [t.Normalize(MEAN, SCALE, None)]),
    "filter that wraps bytes": (BYTES, *CHOICE, [t.Normalize(MEAN + 128, SCALE * 13 * np.pi, 10)]),
    "filter as float": (BYTES, *CHOICE, [old.NormalizeAsFloat(MEAN + 128, SCALE * 41, None)]),
    "filter by part": (
        SHIFTED,
        *CHOICE,
        [t.NormalizeParts((None, None, FILTER)), old.CountFromZero(SHIFTED), t.Flatten(SHIFTED)],
    ),
    "flatten": (MIXED, *CHOICE, [t.Flatten(MIXED, drop=("image",))]),
    "negative index": (it := Discrete(3, start=-2), *CHOICE, [t.Flatten(it)]),
    "unflattened": (MIXED, *CHOICE),
    "frames": (BYTES, *CHOICE, [t.StackFrames(3), old.AsFloat()]),
    "frames, then filter": (VECTOR, *CHOICE, [t.StackFrames(2), FILTER]),
    "fixed input": (VECTOR, *CHOICE, [t.FixInput(), FILTER, t.MarkFirstStep()]),
    "previous choices": previous(VECTOR, CHOICE, 3, 2),
    "previous dials": previous(MIXED, TURNING, 2, 0),
    "by agent": (
        VECTOR,
        *TURNING,
        [t.PerAgent({"bow": t.Normalize(-MEAN, SCALE, None), "cox": FILTER})],
        [t.PerAgent({"bow": t.Clip(DIALS), "cox": t.Unsquash(DIALS)})],
    ),
    "order": (
        TWINS,
        *CHOICE,
        [
            old.SwapParts({"a": ("b", None), "b": ("a", None)}),
            t.Flatten(TWINS),
            old.Reorder(np.array([5, 0, 3, 1, 2, 4])),
            old.CentreBytes(np.array([1, 2])),
        ],
    ),
    "fractions": (VECTOR, *CHOICE, [FILTER, old.DropFractions("int64")]),
    "first fractions": (VECTOR, *CHOICE, [FILTER, old.DropFractions("int8", True)]),
    "fed back": (
        VECTOR,
        *(PANEL, PANEL_RULE, 7),
        [old.FeedPreviousAction(PANEL), old.FeedPreviousReward(limit=0.5)],
        [t.Unsquash(PANEL)],
    ),
    "reward's sign": (VECTOR, *CHOICE, [old.FeedPreviousReward(sign=True)]),
    "views": (
        VECTOR,
        *(PANEL, PANEL_RULE, 7),
        [
            past("obs", (4, 1, 0), (3, 3)),
            past("actions", (2, 1), (2, 3)),
            past("rewards", (3, 2, 1), (3,), limit=1),
        ],
    ),
    "views of now": (VECTOR, *CHOICE, [past("obs", (0,), (3,)), past("rewards", (0,), ())]),
    "epsilon": (VECTOR, Discrete(3), d.EpsilonGreedy(0.1), 3),
    "several choices": (VECTOR, MultiDiscrete([2, 3]), d.MultiCategorical((2, 3)), 5),
    "squashed": (VECTOR, DIALS, d.SquashedGaussian(), 4, [], [t.Unsquash(DIALS)]),
    "tanh": (VECTOR, DIALS, d.TanhGaussian(-20), 4, [], [old.ClipThenUnsquash(DIALS)]),
    "one-sided": (VECTOR, ONE_SIDED, d.Deterministic(), 2, [], [old.UnsquashThenClip(ONE_SIDED)]),
    "clipped": (VECTOR, *TURNING, [], [t.Clip(DIALS)]),
    "whole box": (VECTOR, it := Box(2, 9, (2,), np.int32), d.Gaussian(), 4, [], [t.Unsquash(it)]),
    "read": (VECTOR, PANEL, d.ReadActions(PANEL, ((2,), ()), ("float32", "int64")), 3),
    "bounds": (VECTOR, *TURNING, [], [], {"low": [-0.1, None], "high": 0.3, "strict": True}),
    "change": (VECTOR, *TURNING, [], [], {"max_change": [0.1, None]}),
    "change from a start": (
        *(VECTOR, PANEL, PANEL_RULE, 7, [], []),
        {
            "max_change": {"dials": 0.07, "switch": 1.5},
            "start": {"dials": [0.1, None], "switch": 2},
        },
    ),
}


@functools.cache
def built(name, held_as):
    arguments = CASES[name]
    function = linear_policy(*arguments[:6], state=name in ("fed back", "change"))
    function = function.guarded(*arguments[6:] or [{}])
    network, _ = plain_network(function.network.graphs.act, 15)
    model = whole_policy(function, network, held_as, *function.agents[-1:])
    return function, model, Runner(model.SerializeToString())


@pytest.mark.parametrize("held_as", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**31))
def test_the_graph_gives_what_numpy_gives(name, held_as, seed):
    function, _, runner = built(name, held_as)
    for found, expected in side_by_side(function, runner, seed, *function.agents[-1:]):
        for tensor, values in expected.items():
            assert found[tensor].shape == values.shape
            assert found[tensor].dtype == (np.float32 if values.dtype.kind == "f" else np.int64)
            np.testing.assert_allclose(found[tensor], values, 2e-5, 2e-5, err_msg=tensor)


def test_every_part_that_a_bundle_can_hold_has_a_case():
    covered = set()
    for _, _, rule, _, *rest in CASES.values():
        covered |= {rule.name, *(part.name for side in rest[:2] for part in side)}
    assert covered == {name for name, part in _PARTS.items() if not inspect.isabstract(part)}


@pytest.mark.parametrize("name", CASES)
def test_unity_lists_every_operator_and_nothing_is_a_double(name):
    _, model, _ = built(name, "float32")
    assert {node.op_type for node in model.graph.node} <= UNITY_OPERATORS
    assert all(each.data_type != each.DOUBLE for each in model.graph.initializer)


@given(limit=st.floats(1e-3, 0.5), seed=st.integers(0, 2**31))
@settings(max_examples=15)
def test_rounding_never_carries_an_action_past_max_change(limit, seed):
    function = linear_policy(VECTOR, Box(-9, 9, (8,)), d.Deterministic(), 8)
    function = function.guarded({"max_change": limit, "start": 0.1})
    network, _ = plain_network(function.network.graphs.act, 15)
    runner = Runner(whole_policy(function, network, np.float32).SerializeToString())
    rng, state, last = np.random.default_rng(seed), runner.start(16), 0.1
    for _ in range(10):
        found = runner(rng.normal(size=(16, 3)) * 9, state)
        state, action = found["next_state"], found["action"].astype(float)
        assert limit * 0.999 < np.abs(action - last).max() <= limit
        last = action
