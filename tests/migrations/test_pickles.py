import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from fixtures import recording_envs
from migrations.make_pickles import play
from policyserve import StateVersionError, nests

PICKLES = sorted(Path(__file__).with_name("pickles").glob("*/*.pkl"))


@pytest.mark.parametrize("file", PICKLES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_policy_pickled_by_a_release_acts_as_it_did(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "recording_envs", recording_envs)  # as a config names it
    policy, observations, recorded = pickle.loads(file.read_bytes())
    for again in (policy, pickle.loads(pickle.dumps(policy))):
        steps = play(again, observations)
        # An episode that began before the upgrade goes on from its token.
        resumed = again.act(observations[-1], state=recorded[-2].state, prev_reward=0.5)
        for ours, theirs in zip([*steps, resumed], [*recorded, recorded[-1]], strict=True):
            assert ours.version == theirs.version
            for a, b in zip(nests.leaves(ours.action), nests.leaves(theirs.action), strict=True):
                np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_pickled_policy_still_takes_tokens_of_the_earlier_version_that_it_knew():
    file = Path(__file__).with_name("pickles") / "67c939b/old_stack_lstm.pkl"
    policy, observations, recorded = pickle.loads(file.read_bytes())
    token = recorded[0].state.replace(policy.version, "e" * 16)
    with pytest.raises(StateVersionError):
        policy.act(observations[1], state=token, prev_reward=0.5)
    assert vars(policy._function)["former_version"] is None
    policy._function.former_version = "e" * 16
    step = policy.act(observations[1], state=token, prev_reward=0.5)
    np.testing.assert_allclose(step.action, recorded[1].action, atol=1e-5)
