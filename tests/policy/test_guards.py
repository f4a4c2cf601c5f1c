import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from documents import blocks
from policyserve import CheckpointError, InputError, StateVersionError, export, inspect, load
from policyserve.cli.main import main
from policyserve.policy.guards import KINDS, Guards

BUNDLES = Path(__file__).parents[1] / "bundles" / "format-1"
SAC = BUNDLES / "sac"
ANY = Box(-np.inf, np.inf, (1,))
TORQUES = Box(-2, 2, (2,))


def observations(policy, count=30):
    policy.observation_space.seed(0)
    return [policy.observation_space.sample() for _ in range(count)]


def play(policy, seen, **options):
    state, actions = None, []
    for t, observation in enumerate(seen):
        step = policy.act(observation, state=state, prev_reward=1.0, seed=t, **options)
        state = step.state
        actions.append(step.action)
    return np.array(actions)


def limited(guards, space, steps):
    guards, last, results = Guards(guards, ANY, space), None, []
    for t, action in enumerate(steps):
        action = np.array([action], space.dtype)
        last, kinds = guards.limit(action, action if last is None else last, np.array([t]))
        results.append((last[0].tolist(), [name for name, bit in KINDS.items() if kinds[0] & bit]))
    return results


def test_the_documented_guards_by_hand(tmp_path):
    (tmp_path / "guards.yaml").write_text(blocks("guards.md", "yaml")[0])
    assert limited(tmp_path / "guards.yaml", TORQUES, [[2, 0.25], [0.25, 0.5], [0, 2], [0, 2]]) == [
        ([0.25, 0.25], ["bounds", "change"]),
        ([0.25, 0.5], []),
        ([0, 0.75], ["bounds", "change"]),
        ([0, 1], ["bounds"]),
    ]


def test_a_discrete_action_moves_by_whole_numbers():
    gears = limited({"high": 3.5, "max_change": 1.5}, Discrete(6), [0, 5, 5, 5, 5, 0])
    assert [gear for gear, _ in gears] == [0, 1, 2, 3, 3, 2]


def test_only_the_named_parts_are_limited():
    space = Dict(gear=Discrete(3), wheels=Tuple([TORQUES, TORQUES]))
    guards = Guards({"low": {"wheels": [None, [0, None]]}}, ANY, space)
    least = np.full((1, 2), -2, np.float32)
    allowed, _ = guards.limit({"gear": np.array([0]), "wheels": (least, least)}, None, None)
    assert [wheel.tolist() for wheel in allowed["wheels"]] == [[[-2, -2]], [[0, -2]]]


@given(
    st.lists(st.floats(-2, 2, width=32), min_size=2, max_size=12),
    st.floats(-2, -0.01),
    st.floats(0.01, 2),
    st.floats(1e-4, 1),
)
def test_no_rounding_takes_an_action_past_a_limit(steps, low, high, change):
    guards = {"low": low, "high": high, "max_change": change, "start": 0}
    actions = np.array([0, *(action for action, _ in limited(guards, Box(-2, 2, ()), steps))])
    assert ((low <= actions) & (actions <= high)).all()
    assert np.abs(np.diff(actions)).max() <= change + 1e-15


@pytest.mark.parametrize(
    ("guards", "message"),
    [
        ({"hi": 1}, "received 'hi'"),
        ([1], "expected a mapping"),
        ("absent.yaml", "Cannot read absent.yaml"),
        ("{low: ", "not valid"),
        ({"strict": "no"}, "guards.strict"),
        ({"low": "1,5"}, "guards.low"),
        ({"low": float("nan")}, "guards.low"),
        ({"low": True}, "guards.low"),
        ({"low": [0, 0, 0]}, r"shape \(2,\)"),
        ({"low": 1, "high": 0}, "leave no value"),
        ({"low": 3}, "leave no value"),
        ({"max_change": 0}, "could never change"),
        ({"start": 0}, "give max_change"),
        ({"max_change": 1, "start": 1, "high": 0}, "guards.start"),
    ],
)
def test_a_mistake_is_named(guards, message):
    with pytest.raises(InputError, match=message):
        Guards(guards, ANY, TORQUES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_meaning_has_one_version_however_it_was_typed(tmp_path, encoding):
    guards = {"high": 3, "max_change": 0.001}
    (tmp_path / "g.yml").write_text("max_change: 1e-3\r\nhigh: 3.0  # Nm\r\n", encoding)
    (tmp_path / "g.json").write_text(json.dumps(guards, indent="\t"), encoding)
    spellings = guards, json.dumps(guards), tmp_path / "g.yml", str(tmp_path / "g.json")
    [version] = {load(SAC, guards=spelling).version for spelling in spellings}
    assert version not in (load(SAC).version, load(SAC, guards={"high": 3}).version)
    assert load(SAC, guards={"strict": False}).version == load(SAC).version


def test_a_rate_limit_travels_in_the_state():
    free, guarded = load(SAC), load(SAC, guards={"max_change": 0.01})
    seen = observations(free)
    own, actions = play(free, seen, explore=True), play(guarded, seen, explore=True)
    expected = [own[0]]
    for action in own[1:]:
        expected.append(action.clip(expected[-1] - 0.01, expected[-1] + 0.01))
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert np.abs(actions - own).max() > 0.1
    assert (play(pickle.loads(pickle.dumps(guarded)), seen, explore=True) == actions).all()
    with pytest.raises(InputError, match="state"):
        guarded.act(seen[0])
    state = guarded.act(seen[0], state=None).state
    with pytest.raises(StateVersionError):
        load(SAC, guards={"max_change": 1}).act(seen[0], state=state)


def test_strict_guards_name_the_number_that_is_outside():
    tilted = [0, 0, 0.5, 0]
    assert load("demo").act(tilted).action == 1
    with pytest.raises(InputError, match=r"observations\[1\]\[2\]: expected a number from -0.418"):
        load("demo", guards={"strict": True}).act_batch([[0, 0, 0, 0], tilted])


def test_a_masked_policy_is_not_limited():
    with pytest.raises(InputError, match="masked"):
        load(BUNDLES / "masked", guards={"high": 1})


def test_a_bundle_keeps_its_guards(tmp_path):
    guards = {"low": -0.1, "max_change": 0.05, "strict": True}
    assert main(["export", str(SAC), "--guards", json.dumps(guards), "--out", str(tmp_path)]) == 0
    assert "max_change 0.05" in inspect(tmp_path)["modules"]["default_policy"]["transforms"][-1]
    bundled, source = load(tmp_path), load(SAC, guards=guards)
    seen = observations(source)
    assert bundled.version == source.version == load(tmp_path, guards=guards).version
    assert (play(bundled, seen, explore=True) == play(source, seen, explore=True)).all()
    assert load(export(tmp_path, out=tmp_path.with_name("again"))).version == source.version
    for looser in ({"low": -1}, {}):
        with pytest.raises(CheckpointError, match="has its own guards"):
            load(tmp_path, guards=looser)


def test_guards_that_do_not_fit_are_not_exported(tmp_path):
    with pytest.raises(InputError, match="leave no value"):
        export(SAC, out=tmp_path, guards={"low": 99})
    assert not list(tmp_path.iterdir())
