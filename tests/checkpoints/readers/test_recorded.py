"""Checkpoints that earlier releases wrote act as they did in those releases."""

import shutil
from fnmatch import fnmatch

import pytest

import policyserve
from checkpoints.recordings import case_names, env_for, load_case, load_quickly, replay
from policyserve import UnsupportedError

NOISY = [f"{release}/old-torch-dqn_noisy" for release in ("2.5.1", "2.9.3", "2.61.0")]
CASES = [name for name in case_names() if name not in NOISY and "-tf1-" not in name]
QUICK = [
    "1.3.0/old-tf-*",
    "2.9.3/old-torch-*",
    "2.7.2/*-ppo",
    "2.10.0/*-ppo",
    "2.40.0/*-ppo_filter",
]
REFUSED = {
    "*-tf*-ppo_attention": "attention net",
    "1.*-ppo_attention": "attention net",
    "2.0.*-ppo_attention": "attention net",
    "*-tf*-dqn_noisy": "noisy layers",
    "1.*-dqn_noisy": "noisy layers",
    "2.0.*-dqn_noisy": "noisy layers",
    "1.[01].*/*-ppo_nested": "did not encode MultiDiscrete",
    "1.[01].*/*-ppo_two_agents": "did not encode MultiDiscrete",
    "1.3.0/old-torch-dqn_atoms": "dueling distributional DQN",
    "1.8.0/*-ppo_half_bounded": "no float bounds",
    "1.8.0/*-ppo_integers": "no float bounds",
    "1.8.0/*-ppo_camera": "it has no weight",
    "1.8.0/*-ppo_no_preprocessor": "it has no weight",
    **{
        f"{release}/old-torch-{case}": "left the weights of those torch branches out"
        for release in ("1.13.0", "2.0.1")
        for case in ("*_matrix", "ppo_camera", "ppo_no_preprocessor")
    },
    **{
        f"{release}/new-torch-ppo_{case}": "trained with connectors"
        for release in ("2.10.0", "2.20.0", "2.31.0")
        for case in ("filter*", "flatten*", "frames", "previous", "two_agents_filter")
    },
}


def refusal(name):
    return next((why for pattern, why in REFUSED.items() if fnmatch(name, pattern)), None)


def cases(names):
    """`make test` takes one release of each layout, and of the new stack only a few cases."""

    def is_quick(name):
        return any(fnmatch(name, pattern) for pattern in QUICK)

    return [pytest.param(name, marks=[pytest.mark.slow] * (not is_quick(name))) for name in names]


@pytest.mark.parametrize("name", cases(name for name in CASES if not refusal(name)))
def test_it_acts_as_rllib_did(recorded, name):
    assert "action" in replay(recorded(name), load_quickly)


@pytest.mark.parametrize("name", cases(name for name in CASES if refusal(name)))
def test_it_is_refused_by_name(recorded, name):
    with pytest.raises(UnsupportedError, match=refusal(name)):
        replay(recorded(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(
            n
            for n in CASES
            if n.startswith(("1.3.0/old-tf-", "2.9.3/old-torch")) and not refusal(n)
        ),
        "2.2.0/old-tf2-td3",
        "1.13.0/old-torch-ppo_swish",
        "2.7.2/hybrid-torch-ppo_vision",
        "2.10.0/new-torch-ppo_two_agents",
        "2.35.0/new-torch-ppo_previous",
        "2.40.0/new-torch-ppo_filter_parts",
        "2.40.0/new-torch-dqn_atoms",
    ],
)
def test_its_bundle_acts_as_rllib_did(recorded, tmp_path, name):
    case = recorded(name)
    policyserve.export(case / "checkpoint", out=tmp_path, env=env_for(case))
    assert "action" in replay(case, lambda _, m: policyserve.load(tmp_path, module_id=m))


@pytest.mark.parametrize(
    "name", ["old-torch-ppo_filter", "old-tf-sac", "old-torch-ppo_lstm_box_msgpack"]
)
def test_a_policy_folder_is_enough(recorded, tmp_path, name):
    case = recorded(f"2.9.3/{name}")
    alone = shutil.copytree(case / "checkpoint/policies/default_policy", tmp_path / "alone")
    assert "action" in replay(case, lambda *_: policyserve.load(alone))


def test_noisy_layers_draw_by_the_seed(recorded):
    policy = load_case(recorded(NOISY[1]))
    seen = policy.observation_space.sample()
    first, again, other = (
        policy.act(seen, seed=seed, include=["q_values"]).q_values.tolist() for seed in (0, 0, 1)
    )
    assert first == again != other


def test_a_policy_folder_picks_its_policy(recorded):
    case = recorded("2.9.3/old-torch-ppo_two_agents")
    assert "value" in replay(case, lambda _, m: policyserve.load(case / "checkpoint/policies" / m))
