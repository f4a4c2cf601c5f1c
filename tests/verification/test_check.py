"""Scores against RLlib's own sampler: the check, and the rules that it holds our loop to."""

import ctypes
import functools
import json
import shutil
import socket
import sys
from dataclasses import replace

import pytest
from gymnasium.wrappers import OrderEnforcing
from ray.rllib.algorithms.ppo import PPOConfig

import policyserve
from parity import sampled_toys as toys
from parity.training import algorithm_of
from policyserve import CheckError
from policyserve.checkpoints.readers.old_stack import reader
from policyserve.cli.main import main
from policyserve.verification.helper.envs.changes import find_change

pytestmark = pytest.mark.usefixtures("checked_jobs")

HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) > 0


def new(env, model=None, **env_config):
    config = (
        PPOConfig()
        .environment(env, env_config=env_config, disable_env_checking=True)
        .env_runners(num_env_runners=0, rollout_fragment_length=12, explore=False)
        .training(train_batch_size=12, minibatch_size=12)
        .debugging(seed=1, log_level="ERROR", log_sys_usage=False)
    )
    if env is toys.Comings:
        config.multi_agent(
            policies={"first", "rest"},
            policy_mapping_fn=lambda agent, *_, **__: "first" if agent in "ac" else "rest",
        )
    return config if model else config.rl_module(model_config={"fcnet_hiddens": [8]})


def old(env, model=None, **env_config):
    model = {"fcnet_hiddens": [8], **(model or {})}
    return (
        new(env, model, **env_config)
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .training(model=model)
    )


REMEMBERS = {"use_lstm": True, "lstm_cell_size": 4, "lstm_use_prev_reward": True, "max_seq_len": 4}
CASES = {
    "plain": lambda: new(toys.Levels),
    "other_weights": lambda: new(toys.Levels).debugging(seed=2),
    "chaotic": lambda: new(toys.Chaotic),
    "noisy": lambda: new(toys.Levels, noisy=True),
    "oddly_named": lambda: new(toys.OddlyNamed, level=3),
    "drawn": lambda: new(toys.Drawn),
    "comings": lambda: new(toys.Comings, loose=False),
    "old_comings": lambda: old(toys.Comings, loose=True),
    "old_arrivals": lambda: old(toys.Comings, loose=True, late_rewards=False),
    "old_comings_remembered": lambda: old(toys.Comings, REMEMBERS, loose=True),
    "old_comings_clipped": lambda: old(toys.Comings, loose=True).environment(clip_rewards=True),
    "old_vector": lambda: old(toys.ByIndex).env_runners(
        num_envs_per_env_runner=3, rollout_fragment_length=4
    ),
    "sets_level": lambda: new(toys.Levels).callbacks(toys.SetsLevel),
    "sets_level_in_noise": lambda: new(toys.Levels, noisy=True).callbacks(toys.SetsLevel),
    "sets_level_by_function": lambda: new(toys.Levels).callbacks(
        on_episode_created=lambda **given: toys.SetsLevel().on_episode_created(**given)
    ),
    "old_sets_level": lambda: old(toys.Levels).callbacks(toys.SetsLevelOfOldStack),
    "sets_class": lambda: new(toys.Levels).callbacks(toys.SetsLevelOfClass),
    "curriculum": lambda: new(toys.Levels).callbacks(toys.Curriculum),
    "logs": lambda: new(toys.Levels).callbacks(toys.Logs),
    "logs_and_sets_level": lambda: new(toys.Levels).callbacks([toys.Logs, toys.SetsLevel]),
}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        with algorithm_of(CASES[name]()) as algorithm:
            algorithm.save_checkpoint(str(folder))
        return folder

    return save


@pytest.fixture
def output(tmp_path, monkeypatch):
    """A folder and a tracker for callbacks to write to. Call it once the checkpoint is saved."""
    with socket.create_server(("127.0.0.1", 0)) as tracker:

        def offer():
            (tmp_path / "kept.txt").write_text("mine")
            monkeypatch.chdir(tmp_path)
            monkeypatch.setenv("TOY_OUTPUT", str(tmp_path))
            monkeypatch.setenv("TOY_TRACKER", str(tracker.getsockname()[1]))
            monkeypatch.setenv("TOY_NATIVE", "1" * HAS_LANDLOCK)
            tracker.setblocking(False)
            return tracker

        yield offer


def result_of(source, **options):
    return policyserve.evaluate(source, **{"episodes": 6, **options})["results"][0]


@pytest.mark.parametrize(
    "name",
    ["chaotic", "comings", "old_comings", *slow("old_comings_remembered", "old_comings_clipped")],
)
def test_our_loop_meets_the_episodes_of_rllibs_sampler(saved, name):
    found = policyserve.verify(saved(name), episodes=4 if name == "chaotic" else 30)
    assert (found.disagreement, found.difference, found.checked) == (None, None, "episodes")


@pytest.mark.parametrize("name", ["noisy", "drawn"])
def test_an_env_that_cannot_repeat_itself_has_its_actions_checked(saved, name):
    found = policyserve.verify(saved(name))
    assert (found.ok, found.checked) == (True, "actions")
    assert "does not repeat" in found.checked_reason


@pytest.mark.parametrize(
    ("hook", "change"),
    [
        (toys.SetsLevel().on_episode_created, "sets the env's level"),
        (toys.Curriculum().on_train_result, "sets the env's level"),
        (toys.PromotesLate().on_episode_end, "sets the env's level"),
        (toys.PromotesClass().on_train_result, "sets the env's level"),
        (toys.ReportsThenPromotes().on_episode_start, "calls the env's set_level"),
        (lambda env, **_: env.set_attr("level", 2), "sets the env's level"),
        (lambda runner: runner.make_env(), "calls the env's make_env"),
        (toys.adds_noise, "sets the env's config"),
        (toys.tunes, None),
        (toys.Tallies().on_episode_end, None),
        (toys.Tallies().on_train_result, None),
        (toys.Logs().on_episode_start, None),
    ],
)
def test_a_change_to_the_env_is_read_from_a_hooks_code(hook, change):
    env = OrderEnforcing(toys.Levels())
    env.reset(seed=0)
    assert find_change(hook, env) == change


def test_a_checkpoints_class_gets_its_config_as_from_rllib(saved):
    assert result_of(saved("oddly_named"), check=False)["mean_return"] == pytest.approx(180, abs=6)


def test_each_sub_env_plays_its_share(saved):
    returns = result_of(saved("old_vector"), check=False)["returns"]
    assert returns == pytest.approx([0, 60, 120, 0, 60, 120], abs=6)
    assert policyserve.verify(saved("old_vector")).checked == "episodes"


def test_a_callback_that_sets_the_task_stops_the_job(saved, tmp_path, capsys):
    assert main(["evaluate", str(saved("sets_level")), "--out", str(tmp_path), "--json"]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    for part in ("seed 0, at step 0, the reward is", "level from 0 to 2", "callbacks", "--env"):
        assert part in " ".join(printed.err.split())
    assert not (tmp_path / "summary.json").exists()
    assert json.loads((tmp_path / "failure.json").read_text())["code"] == "check_failed"


@pytest.mark.slow
def test_naming_the_env_cures_it(saved):
    result = result_of(saved("sets_level"), env=toys.LevelTwo)
    assert result["checked"] == "actions"
    assert result["mean_return"] == pytest.approx(120, abs=6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("sets_level_in_noise", "sets_level_by_function", "old_sets_level", "sets_class"),
        *("curriculum", "logs_and_sets_level"),
    ],
)
def test_so_does_any_other_way_to_set_it(saved, output, name):
    source = saved(name)
    output()
    with pytest.raises(CheckError, match=r"callback.*--env"):
        result_of(source)


@pytest.mark.slow
def test_verify_and_a_bundle_know_of_such_a_callback(saved, tmp_path):
    assert policyserve.verify(saved("sets_level")).difference.what == "reward"
    bundle = policyserve.export(saved("sets_level"), out=tmp_path)
    with pytest.raises(policyserve.EnvError, match=r"callback.*--env"):
        result_of(bundle)
    assert result_of(bundle, env=toys.LevelTwo)["mean_return"] == pytest.approx(120, abs=6)


@pytest.mark.slow
def test_callbacks_reach_no_file_and_no_tracker(saved, output, tmp_path):
    source = saved("logs")
    tracker = output()
    result = result_of(source)
    assert result["checked"] == "episodes"
    assert "Logs.on_episode_end was cut short" in result["checked_reason"]
    assert "on_episode_start" not in result["checked_reason"]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"kept.txt": "mine"}
    with pytest.raises(BlockingIOError):
        tracker.accept()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "off", "found"),
    [
        ("old_arrivals", {"old_stack": False}, "the episode has ended here|the return is"),
        ("old_comings", {"counts_every_reward": True}, "the return is"),
        ("old_vector", {"envs_per_worker": 1}, "seed 1, at step 0, the reward is"),
    ],
)
def test_without_a_rule_of_the_sampler_the_check_stops_the_job(
    saved, monkeypatch, name, off, found
):
    assert result_of(saved(name), episodes=10)["checked"] == "episodes"
    rules = reader.old_stack_rules
    monkeypatch.setattr(reader, "old_stack_rules", lambda *given: replace(rules(*given), **off))
    with pytest.raises(CheckError, match=found):
        result_of(saved(name), episodes=10)


@pytest.mark.slow
def test_a_job_is_checked_once_and_says_why_not(saved, tmp_path, monkeypatch):
    def outcomes(**options):
        sources = [saved("plain"), "random"]
        results = policyserve.evaluate(sources, episodes=4, out=tmp_path, **options)["results"]
        return [(result["checked"], result["checked_reason"]) for result in results]

    baseline = (None, "It is not a checkpoint, so RLlib cannot play it.")
    assert outcomes(check=False) == [(None, "--no-check was given."), baseline]
    assert outcomes() == [("episodes", None), baseline]
    monkeypatch.delattr("policyserve.jobs.checking.CheckProcess")
    assert outcomes() == outcomes(check=False) == [("episodes", None), baseline]
    assert "agree with RLlib" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_loaded_policy_is_checked_unless_its_files_have_changed(saved, tmp_path):
    policy = policyserve.load(shutil.copytree(saved("plain"), tmp_path / "latest"))
    assert result_of(policy)["checked"] == "episodes"
    shutil.copytree(saved("other_weights"), tmp_path / "latest", dirs_exist_ok=True)
    assert "has changed" in result_of(policy)["checked_reason"]


@pytest.mark.slow
def test_guards_seats_and_scenarios_raise_no_alarm(saved):
    summary = policyserve.evaluate(
        saved("comings"),
        episodes=4,
        explore=True,
        agents={"b": "first"},
        guards={"low": 0.5},
        scenarios={"one": {"x": 1}, "two": {"x": 2}},
    )
    assert [result["checked"] for result in summary["results"]] == ["episodes"] * 2


@pytest.mark.slow
def test_a_server_checks_its_jobs(saved, tmp_path):
    from jobs.thread_server import jobs_server
    from policyserve.jobs.queue.schemas import ServedSource

    served = {
        name: ServedSource(
            location=str(saved(name)),
            module_id="default_policy",
            options={},
            version=policyserve.load(saved(name)).version,
        )
        for name in ("plain", "sets_level")
    }
    with jobs_server(tmp_path, {}, served) as url, policyserve.Client(url) as client:

        def results(name, **options):
            return client.jobs.wait(client.jobs.submit(name, episodes=4, **options))["results"]

        assert results("plain")[0]["checked"] == "episodes"
        assert results("sets_level", check=False)[0]["checked"] is None
        with pytest.raises(policyserve.JobError, match="level from 0 to 2"):
            results("sets_level")
