"""Bundles of real checkpoints."""

import json

import pytest

import policyserve
from parity.episodes import assert_same_actions, play
from parity.zoo import cases
from policyserve.checkpoints.sources import open_checkpoint

# One for each transform, rule and kind of state that a bundle stores.
BUNDLED = [
    *("filter", "lstm", "nested", "clipped", "masked", "filter_then_frames", "previous", "dqn"),
    *("sac", "crew", "crew_in_turns", "script_module"),
]


@pytest.mark.parametrize("name", cases(BUNDLED, quick=["filter", "lstm"]))
def test_a_bundle_acts_as_its_source(zoo, loaded, tmp_path, name):
    bundle = policyserve.export(zoo / name, out=tmp_path / "bundle")
    for module_id in open_checkpoint(zoo / name).module_ids:
        source = loaded(name, module_id=module_id, runtime="torch")
        bundled = policyserve.load(bundle, module_id=module_id)
        assert (bundled.version, bundled.stateful) == (source.version, source.stateful)
        assert bundled.observation_space == source.observation_space
        for explore in (False, True):
            assert_same_actions(play(bundled, explore=explore), play(source, explore=explore), 1e-4)


def test_an_episode_can_move_from_a_checkpoint_to_its_bundle(zoo, loaded, tmp_path):
    bundled = policyserve.load(policyserve.export(zoo / "lstm", out=tmp_path))
    state = play(loaded("lstm"))[-1].state
    ours, theirs = (p.act([1, 2, 3], state=state, prev_reward=1) for p in (bundled, loaded("lstm")))
    assert ours.state == theirs.state


def test_a_fixed_agent_mapping_is_kept_and_a_varying_one_is_not(zoo, tmp_path):
    fixed = open_checkpoint(policyserve.export(zoo / "crew", out=tmp_path / "fixed"))
    assert [fixed.agents.mapping()(agent, "0") for agent in ("bow", "cox")] == ["rower", "cox"]
    varying = open_checkpoint(policyserve.export(zoo / "self_play", out=tmp_path / "varying"))
    with pytest.raises(policyserve.CheckpointError, match="--agent"):
        varying.agents.mapping()("bow", "0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "culprit"),
    [("pixels", "ToFloats"), ("branches", "Branches")],
)
def test_code_that_cannot_be_captured_is_refused_by_name(zoo, tmp_path, name, culprit):
    with pytest.raises(policyserve.UnsupportedError, match=culprit):
        policyserve.export(zoo / name, out=tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("name", cases(["filter", "script_module"], ["filter"]))
def test_a_bundle_holds_no_path_of_its_machine(zoo, tmp_path, name):
    policyserve.export(zoo / name, out=tmp_path)
    for file in tmp_path.iterdir():
        assert b"site-packages" not in file.read_bytes()
        assert str(zoo.folder).encode() not in file.read_bytes()
    assert json.loads((tmp_path / "manifest.json").read_text())["origin"]["checkpoint"] == name
