"""`evaluate` and `rollout` as users call them, on the demo policy."""

import json
import os
import signal
import subprocess
import sys

import gymnasium as gym
import pytest

import policyserve
from api.toy_policies import Site, serving
from jobs import toy_envs
from jobs.toy_jobs import data_of, return_by_hand, returns, run, walker
from policyserve.cli.terminal import guard_output
from policyserve.process.progress import reporting
from serving.servers import wait_until

WALK = "jobs.toy_envs:Walk"


def test_json_has_a_result_a_source_and_nothing_else_reaches_stdout(command):
    env = ["--env", "jobs.toy_envs:Chatty"]
    code, out, err = command("evaluate", "a=demo", "demo", "demo", *env, "--episodes", 3, "--json")
    results, policy = json.loads(out)["results"], policyserve.load("demo")
    assert code == 0
    assert [result["policy"] for result in results] == ["a", "demo", "demo (2)"]
    assert results[0]["version"] == policy.version
    assert results[0]["returns"] == [return_by_hand(policy, toy_envs.Walk(), i) for i in range(3)]
    assert "from C" in err
    assert "9/9 episodes" in err


def test_the_checkpoints_own_env_is_the_default_and_no_ray_starts(run_python):
    code = (
        "import sys, policyserve;"
        "summary = policyserve.evaluate('demo', episodes=1, seed=7);"
        "print(summary['env'], summary['results'][0]['returns'], 'ray' in sys.modules)"
    )
    expected = return_by_hand(policyserve.load("demo"), gym.make("CartPole-v1"), 7)
    assert run_python("-c", code).stdout.strip() == f"CartPole-v1 [{expected}] False"


@pytest.mark.parametrize(("least", "code"), [(20, 0), (20.5, 1)])
def test_min_return_sets_the_exit_code(command, least, code):
    found, out, err = command("evaluate", "demo", "--max-steps", 20, "--min-return", least)
    assert found == code
    assert "greedy" in out
    assert ("below 20.5" in err) == bool(code)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--episodes", 0], "above 0"),
        (["--seed", -1], "seed: expected"),
        (["--min-return", "nan"], "expected a number"),
        (["--step-timeout", -1], "step_timeout"),
        (["--video"], "needs --out"),
        (["--top", 2], "Tune folder"),
        (["--agent", "north"], "AGENT=MODULE"),
        (["--agent", "north=nobody"], "default_policy"),
        (["--env", "Pendulum-v1"], "observation space"),
        (["--out", "ftp://host/job"], "not supported"),
    ],
)
def test_bad_input_exits_with_2(command, arguments, message):
    code, out, err = command("evaluate", "demo", *arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_a_failed_run_exits_with_1(command, fault, tmp_path):
    env = ["--env", "jobs.toy_envs:Faulty", "--env-config", json.dumps(fault("raise")[0])]
    code, _, err = command("rollout", "demo", *env, "--out", tmp_path / "out")
    assert code == 1
    assert "the same command resumes" in err


@pytest.mark.parametrize(
    "options",
    [{"episode": 3}, {"episodes": 2.5}, {"explore": "no"}, {"env": lambda: 0}, {"workers": 0}],
    ids=lambda options: "-".join(options),
)
def test_python_refuses_bad_options(options):
    with pytest.raises(policyserve.InputError, match=next(iter(options))):
        policyserve.evaluate("demo", **options)


def test_python_takes_an_env_class_and_names(tmp_path):
    summary = policyserve.evaluate({"mine": "demo"}, env=toy_envs.Walk, episodes=5, out=tmp_path)
    assert (summary["env"], summary["results"][0]["policy"]) == (WALK, "mine")
    assert json.loads((tmp_path / "summary.json").read_text()) == {"format_version": 1, **summary}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=repr)
def test_the_same_command_resumes_a_process_that_was_ended(command, fault, tmp_path, how):
    config, switch = fault("wait", at=60)
    rollout = ["rollout", "demo", "--explore", "--env", "jobs.toy_envs:Faulty"]
    rollout += ["--env-config", json.dumps(config), "--out"]
    process = subprocess.Popen(
        [sys.executable, "-m", "policyserve", *rollout, tmp_path / "ended"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        wait_until(switch.read_text)
        process.send_signal(how)
        assert (
            process.wait(20) == {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 143}[how]
        )
    finally:
        process.kill()
    switch.unlink()
    assert "has 4 of 8 shards" in command(*rollout, tmp_path / "ended")[2]
    command(*rollout, tmp_path / "undisturbed")
    assert data_of(tmp_path / "ended") == data_of(tmp_path / "undisturbed")


@pytest.mark.parametrize("explore", [False, True])
def test_a_served_policy_scores_as_it_does_in_process(tmp_path, explore):
    with serving(Site({"walker": walker()})) as url:
        source = f"{url}/v1/policies/walker"
        served = policyserve.evaluate(source, env=WALK, episodes=24, explore=explore)
        with pytest.raises(policyserve.InputError, match="--env"):
            policyserve.evaluate(source)
        with pytest.raises(policyserve.InputError, match="not recorded"):
            policyserve.rollout(source, env=WALK, out=tmp_path)
    assert returns(served) == returns(run(tmp_path, explore=explore))


def test_a_terminal_gets_the_bar_with_its_control_codes(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # so that the guards go afterwards
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    guard_output()
    with reporting(True) as report:
        report("episodes", 1, 2)
        wait_until(lambda: "\x1b[2K" in capsys.readouterr().err, timeout=10)
