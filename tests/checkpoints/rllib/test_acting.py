"""The promises of `act` and `act_batch`, on real checkpoints."""

import pickle

import numpy as np
import pytest

import policyserve
from parity.episodes import assert_same_actions, observations, play
from parity.zoo import REFUSED, cases
from policyserve import InputError, StateVersionError, UnsupportedError

VARIED = [
    "nested",
    "masked",
    "lstm",
    "frames",
    "dqn",
    "sac",
    "history",
    "switches",
    "centres_the_batch",
]


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize("name", cases(VARIED, quick=["masked", "lstm", "dqn", "history"]))
def test_a_row_does_not_depend_on_its_batch(loaded, name, explore):
    policy = loaded(name)
    states = [None, *(step.state for step in play(policy, 4))]  # episodes of five ages
    seen, rewards, seeds = (
        observations(policy, 5, seed=1),
        [0, 1, -2, 3, 0.5],
        [7, 8, 9, 7, 2**64 - 1],
    )
    together = policy.act_batch(
        seen, states=states, prev_rewards=rewards, explore=explore, seeds=seeds
    )
    alone = [
        policy.act(o, state=state, prev_reward=reward, explore=explore, seed=seed)
        for o, state, reward, seed in zip(seen, states, rewards, seeds, strict=True)
    ]
    assert_same_actions(alone, [policyserve.Step(a, None, "") for a in together.actions])


@pytest.mark.parametrize("name", ["ppo", "sac", "switches"])
def test_exploring_varies_without_a_seed(loaded, name):
    policy = loaded(name)
    actions = policy.act_batch(observations(policy, 1) * 200, explore=True).actions
    assert len(np.unique(actions, axis=0)) > 1


def test_exploring_obeys_the_mask(loaded):
    observation = {"action_mask": [0, 1, 0, 1], "observations": [1, 2, 3]}
    steps = loaded("masked").act_batch([observation] * 500, explore=True, seeds=range(500))
    assert set(steps.actions) == {1, 3}
    with pytest.raises(InputError, match=r"observations\[1\].action_mask.*all zeros"):
        loaded("masked").act_batch([observation, observation | {"action_mask": [0] * 4}])


@pytest.mark.parametrize("name", cases(["lstm", "history", "script_module"], quick=["lstm"]))
def test_a_policy_pickles_into_another_process(loaded, run_python, tmp_path, name):
    (tmp_path / "policy").write_bytes(pickle.dumps(loaded(name)))
    script = (
        "import pickle, sys; from parity.episodes import play;"
        "steps = play(pickle.load(open('policy', 'rb')), explore=True);"
        "pickle.dump((steps, 'torch' in sys.modules), open('steps', 'wb'))"
    )
    assert run_python("-c", script, cwd=tmp_path).stderr == ""
    steps, needed_torch = pickle.loads((tmp_path / "steps").read_bytes())
    assert_same_actions(steps, play(loaded(name), explore=True))
    assert needed_torch == (name != "lstm")


@pytest.mark.slow
def test_loading_starts_no_ray_and_needs_no_env(zoo, run_python, tmp_path):
    script = (
        "import sys, policyserve, ray, msgpack; before = msgpack.unpackb;"
        "print(policyserve.load(sys.argv[1]).act([1, 2, 3]).action in range(4));"
        "print(ray.is_initialized(), 'parity' in sys.modules, msgpack.unpackb is before)"
    )
    done = run_python("-c", script, zoo / "ppo_msgpack", pythonpath=tmp_path)
    assert (done.stdout.split(), done.stderr) == (["True", "False", "False", "True"], "")


@pytest.mark.parametrize("name", ["lstm", "history", "script_module"])
def test_the_version_ignores_path_and_runtime(loaded, copy_of, name):
    moved = policyserve.load(copy_of(name), runtime="torch")
    assert moved.version == loaded(name).version
    state = play(loaded(name))[-1].state
    assert moved.act(observations(moved, 1)[0], state=state, prev_reward=0).version == moved.version


def test_the_version_follows_the_filter(loaded, copy_of, zoo):
    folder, state = copy_of("filter"), "env_runner/env_to_module_connector/MeanStdFilter/state.pkl"
    (folder / state).write_bytes((zoo / "filter_options" / state).read_bytes())
    assert policyserve.load(folder).version != loaded("filter").version


def test_traffic_does_not_change_a_policy(loaded):
    policy = loaded("filter")
    before = play(policy)
    policy.act_batch(np.full((500, 3), 1e4))
    assert_same_actions(before, play(policy), tolerance=0)


def test_state_and_reward_have_no_silent_default(loaded):
    policy, observation = loaded("lstm"), [1, 2, 3]
    with pytest.raises(InputError, match="state: expected the state of the previous step"):
        policy.act(observation)
    state = policy.act(observation, state=None).state
    with pytest.raises(InputError, match="prev_reward: expected the reward"):
        policy.act(observation, state=state)
    with pytest.raises(StateVersionError):
        loaded("previous").act(observation, state=state, prev_reward=0)
    with pytest.raises(InputError, match="cut or changed"):
        policy.act(observation, state=state[:-8], prev_reward=0)


@pytest.mark.parametrize("name", cases(["ppo", "pixels", "action_connector"], quick=["ppo"]))
def test_a_stateless_policy_ignores_what_it_does_not_need(loaded, name):
    policy = loaded(name)
    (observation,) = observations(policy, 1)
    step = policy.act(observation, state="any", prev_reward=3, agent_id="x")
    assert not policy.stateful
    assert step.state is None
    assert_same_actions([step], [policy.act(observation)])


@pytest.mark.parametrize(
    ("name", "module_id", "needed"),
    [
        ("crew", "rower", True),
        ("crew", "cox", False),
        ("self_play", "cox", True),
        ("crew_by_agent", "rower", True),
        ("crew_alike", "rower", False),
    ],
)
def test_agent_id_is_required_only_where_it_matters(loaded, name, module_id, needed):
    policy = loaded(name, module_id=module_id)
    if needed:
        with pytest.raises(InputError, match=r"agent_id: expected one of .*'stern'"):
            policy.act([1, 2, 3])
    else:
        assert policy.act([1, 2, 3]).action in range(4)


def test_agents_can_share_a_batch(loaded):
    policy, agents = loaded("crew", module_id="rower"), ["stern", "bow", "bow", "stern"]
    seen = observations(policy, 4)
    alone = [policy.act(o, agent_id=a).action for o, a in zip(seen, agents, strict=True)]
    np.testing.assert_allclose(policy.act_batch(seen, agent_ids=agents).actions, alone, atol=1e-5)


def test_a_multi_agent_checkpoint_needs_a_module_id(zoo):
    with pytest.raises(InputError, match=r"\['cox', 'rower'\]"):
        policyserve.load(zoo / "crew")


REASONS = {
    "reads_infos": "ReadsInfos reads the env's infos",
    "reads_the_start": "ReadsTheStart reads more than the last 65 observations",
    "counts": "CountsAloud changes its own attributes",
    "loses_a_layer": "LosesALayer has random weights",
    "two_filters": "two MeanStdFilters",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_matched_is_refused_by_name(zoo, name):
    with pytest.raises(UnsupportedError, match=REASONS[name]):
        policyserve.load(zoo / name)


def test_history_that_no_probe_saw_is_refused_at_the_call_not_padded(loaded):
    policy = loaded("looks_back_rarely")
    with pytest.raises(UnsupportedError, match="LooksBackRarely reads more than"):
        policy.act([200, 0, 0])
    assert policy.act([1, 0, 0]).action in range(4)


@pytest.mark.slow
def test_a_users_module_is_captured_only_if_it_has_no_branch(zoo, loaded, caplog):
    assert policyserve.load(zoo / "branches").runtime == "torch"
    assert "Branches has code with no fast path, so it runs in torch" in caplog.text
    with pytest.raises(
        UnsupportedError, match=r"Branches cannot be captured.*branches on the data"
    ):
        policyserve.load(zoo / "branches", runtime="onnx")
    captured = loaded("script_module", runtime="onnx")
    assert captured.runtime == "onnx"
    assert_same_actions(play(captured, 30), play(loaded("script_module"), 30))


def test_a_graph_that_differs_is_not_used(zoo, monkeypatch, caplog):
    from policyserve.policy.networks.onnx_network import Session

    run = Session.run
    monkeypatch.setattr(Session, "run", lambda self, named: [x + 1e-3 for x in run(self, named)])
    assert policyserve.load(zoo / "ppo").runtime == "torch"
    assert "differs from torch's" in caplog.text
