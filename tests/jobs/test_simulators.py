"""Jobs whose env is in another process: a program, a socket, or another Python."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import venv
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Discrete

import policyserve
from documents import DOCS, blocks
from exporting.linear_policies import linear_policy
from jobs import simulator
from jobs.thread_server import jobs_server, served_demo
from policyserve import EnvError, InputError, JobError
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.envs import EnvSpec
from policyserve.envs.simulators.connections import Socket
from policyserve.envs.simulators.simulator import Simulator
from policyserve.exporting.bundle import draft_bundle
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import read_settings
from policyserve.jobs.store.folder import JobFolder
from policyserve.policy.distributions import Categorical
from policyserve.policy.old_stack_transforms import FeedPreviousReward
from policyserve.policy.policy import Policy
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location

COMMAND = [sys.executable, "-S", simulator.__file__]
IN_PYTHON = "jobs.simulator:Drift"
TESTS = str(Path(__file__).parents[1])


def program(*arguments):
    return f"exec:{shlex.join([*COMMAND, *arguments])}"


def lean(observation):
    return int(observation[2] > 0)


def steps_of(summary):
    return pq.read_table(summary["uri"] + "/steps").to_pydict()


def scores(summary):
    keys = ("returns", "lengths", "agent_returns", "info", "interventions")
    return [[result.get(key) for key in keys] for result in summary["results"]]


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The simulators, and their children, that are still running."""
    (folder := tmp_path / "pids").mkdir()
    monkeypatch.setenv("PIDS", str(folder))

    def running(within_s=3):
        assert list(folder.iterdir())
        deadline = time.monotonic() + within_s
        while True:
            found = [psutil.Process(n) for it in folder.iterdir() if is_alive(n := int(it.name))]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.05)

    return running


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def editor():
    with subprocess.Popen([*COMMAND, "drift", "0"], stdout=subprocess.PIPE, text=True) as process:
        yield f"tcp://127.0.0.1:{process.stdout.readline().strip()}"
        process.kill()


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """It has neither NumPy nor Ray."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder


@pytest.fixture(params=["exec", "windows", "tcp", "python"])
def elsewhere(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setenv("PYTHONPATH", TESTS)
        return {"env": IN_PYTHON, "python": request.getfixturevalue("bare_python")}
    return {
        "env": request.getfixturevalue("editor")
        if request.param == "tcp"
        else program(request.param)
    }


class WithSpaces(simulator.Drift):
    observation_space, action_space = policyserve.load("demo").observation_space, Discrete(2)


def test_a_job_gives_what_the_same_env_gives_in_python(elsewhere):
    options = {
        "sources": {"demo": "demo", "lean": lean, "random": "random"},
        "episodes": 6,
        "scenarios": {"usual": {}, "double": {"gain": 2}},
        "info": "away:max",
        "guards": {"max_change": 1, "start": 0, "high": 0},
        "baseline": "lean",
    }
    ours, theirs = (
        policyserve.evaluate(**options, **it) for it in (elsewhere, {"env": WithSpaces})
    )
    assert scores(ours) == scores(theirs)
    assert ours["verdicts"] == theirs["verdicts"]


def test_the_data_does_not_depend_on_timing(tmp_path, monkeypatch):
    function = linear_policy(
        Box(-1, 1, (4,)), Discrete(2), Categorical(), 2, [FeedPreviousReward()], state=True
    )
    policy = Policy(function.guarded({"max_change": 1, "low": 0}))

    def record(name, env):
        options = {"episodes": 50, "explore": True, "envs_per_worker": 3, "max_steps": 10}
        summary = policyserve.rollout(policy, out=tmp_path / name, env=env, **options)
        return steps_of(summary), scores(summary)

    steady, in_python = record("steady", program()), record("python", IN_PYTHON)
    monkeypatch.setenv("JITTER", "0.003")
    assert record("jittery", program()) == steady
    assert steady[1] == in_python[1]
    for name in (
        "eps_id",
        "t",
        "obs",
        "actions",
        "rewards",
        "new_obs",
        "terminateds",
        "truncateds",
    ):
        assert steady[0][name] == in_python[0][name]


def test_several_agents_and_an_opponent():
    options = {"sources": "demo", "episodes": 8, "info": "away", "opponents": {"right": "demo"}}
    ours, theirs = (
        policyserve.evaluate(env=env, **options) for env in (program("pair"), "jobs.simulator:Pair")
    )
    assert scores(ours) == scores(theirs)
    assert ours["results"][0]["agent_returns"].keys() == {"left", "right"}
    assert policyserve.evaluate(env=program("pair"), **options | {"opponents": {"right": lean}})


def test_a_mapping_that_was_written_for_numbers_gets_numbers(tmp_path):
    demo = policyserve.load("demo")._function
    actors = {"free": demo, "still": demo.guarded({"high": 0})}
    lineup = Lineup(actors, lambda agent, _: "still" if agent == 1 else "free")
    policy = LoadedPolicy("p", "toy", lineup, EnvSpec(program("pair"), {"agents": ["0", "1"]}))
    job = LoadedJob(
        [policy], read_settings({"episodes": 2, "record": "columns"}), {}, program("pair")
    )
    run_job(job, JobFolder(Location.parse(tmp_path)), progress=False, kept=True)
    assert set(pq.read_table(tmp_path / "steps/still")["agent_id"].to_pylist()) == {"1"}


def test_declared_spaces_are_checked_and_are_enough_for_a_baseline():
    box = {"type": "Box", "shape": [4], "dtype": "float32", "low": -1, "high": 1}
    spaces = {"observation_space": box, "action_space": {"type": "Discrete", "n": 3, "start": 0}}
    options = {"env": program(), "episodes": 2}
    assert policyserve.evaluate("random", env_config={"declares": spaces}, **options)
    with pytest.raises(EnvError, match=r"action space is Discrete\(3\)"):
        policyserve.evaluate("demo", env_config={"declares": spaces}, **options)
    with pytest.raises(EnvError, match="needs spaces"):
        policyserve.evaluate("random", **options)


def test_a_simulator_that_starts_over_gives_no_episode_twice(tmp_path):
    summary = policyserve.rollout("demo", env=program("unseedable"), episodes=12, out=tmp_path)
    steps = steps_of(summary)
    assert len({tuple(o) for o, t in zip(steps["obs"], steps["t"], strict=True) if not t}) == 12
    assert any("not repeatable" in note for note in summary["notes"])


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("exit", "exited with code 7"),
        ("hang", "hung: it timed out after 0.5 s"),
        ("chatter", "sent 'Loading level 2"),
        pytest.param("endless", "over 64 MiB with no end of line", marks=pytest.mark.slow),
        ("shape", r"expected numbers of shape \(4,\), received shape \(2,\)"),
        ("nan", r"observation\[0\]: expected a finite number"),
        ("flag", "'false' as `terminated`"),
        ("reward", "the reward None"),
        ("error", "the licence ran out"),
    ],
)
def test_a_fault_is_placed_and_the_job_resumes(tmp_path, monkeypatch, started, how, cause):
    options = {"env": program(), "episodes": 6, "envs_per_worker": 2, "out": tmp_path / "job"}
    options |= {
        "env_config": {"bad_seed": 5, "how": how},
        "step_timeout": 0.5 if how == "hang" else 9,
    }
    with pytest.raises(
        JobError, match=f"(?s)seed 5, at step 2, .*{cause}.*\n  about to {how}"
    ) as it:
        policyserve.evaluate("demo", **options)
    assert len(str(it.value)) < 2000
    assert not started()
    assert len(list((tmp_path / "job/episodes").iterdir())) == 2
    monkeypatch.setenv("MENDED", "1")
    resumed = policyserve.evaluate("demo", **options)
    assert scores(resumed) == scores(policyserve.evaluate("demo", env=IN_PYTHON, episodes=6))


@pytest.mark.parametrize(
    ("env", "error", "cause"),
    [
        ("exec:", EnvError, "expected a command"),
        ("exec:node 'plant.js", EnvError, "cannot be split"),
        ("exec:./absent --fast", EnvError, r"Cannot start the simulator \./absent"),
        ("exec:echo $HOME; touch x", JobError, r"seed 0, at reset.*'\$HOME; touch x'"),
        ("exec:false", JobError, "seed 0, at reset.*exited with code 1"),
        ("exec:cat", JobError, "lacks `observation`"),
        ("tcp://127.0.0.1", EnvError, "expected tcp://HOST:PORT"),
        ("tcp://me:hunter2@127.0.0.1:9", EnvError, "no user or password.$"),
    ],
)
def test_a_simulator_that_cannot_be_is_named(env, error, cause):
    with pytest.raises(error, match=cause):
        policyserve.evaluate("demo", env=env)


def test_an_answer_too_many_fails_its_shard(tmp_path):
    options = {"env": program(), "episodes": 3, "env_config": {"repeats_in": 2}, "out": tmp_path}
    with pytest.raises(JobError, match=r"seed 2, .* must answer each line once"):
        policyserve.evaluate("demo", **options)
    assert len(list((tmp_path / "episodes").iterdir())) == 2


def test_an_answer_too_many_is_found_on_a_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = Simulator(Socket(*server.getsockname()), {}, Socket.close)
        with closing(env), server.accept()[0] as theirs:
            env.check_all_was_read()
            theirs.sendall(b'{"observation": 0}\n')
            with pytest.raises(JobError, match="more answers than it got lines"):
                env.check_all_was_read()


def test_blank_lines_are_no_answers():
    ours, theirs = (
        policyserve.evaluate("demo", env=env, episodes=2)
        for env in (program("spacious"), IN_PYTHON)
    )
    assert scores(ours) == scores(theirs)


def with_password(password, then=""):
    """It plays only if it gets a password, and not what stands for one."""
    script = f'case "$0" in *=hunter*) {then} exec "$@";; esac'
    return f"exec:{shlex.join(['sh', '-c', script, f'--password={password}', *COMMAND])}"


def stored_in(folder):
    return b"".join(it.read_bytes() for it in folder.rglob("*") if it.is_file())


def test_a_secret_in_the_command_is_hidden_and_tells_jobs_apart(tmp_path):
    options = {"sources": "demo", "episodes": 2, "out": tmp_path}
    summary = policyserve.evaluate(env=with_password("hunter2222"), **options)
    assert "--password=[secret]" in summary["env"]
    assert policyserve.evaluate(env=with_password("hunter2222"), **options) == summary
    with pytest.raises(InputError, match="env_config hash"):
        policyserve.evaluate(env=with_password("hunter3333"), **options)
    assert b"hunter2" not in stored_in(tmp_path)


@pytest.mark.parametrize(
    "env",
    [
        with_password("hunter2222", 'echo "refused ${0#*=}" >&2; exit 1;'),
        with_password("hunter2222", 'printf "%390s %s\\n" x "${0#*=}" >&2; exit 1;'),
        "exec:sim --password 'hunter2222",
        "tcp://me:hunter2222@127.0.0.1",
    ],
    ids=["printed", "cut", "unsplit", "address"],
)
def test_no_error_shows_a_secret_of_the_command(tmp_path, caplog, env):
    with pytest.raises((JobError, EnvError)) as it:
        policyserve.evaluate("demo", env=env, out=tmp_path)
    assert "hunter2" not in f"{it.value} {caplog.text} {stored_in(tmp_path)}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None])
def test_no_process_outlives_a_job_that_is_stopped(tmp_path, started, number):
    config = json.dumps({"bad_seed": 0, "how": "hang"})
    command = ["evaluate", "demo", "--env", program(), "--env-config", config]
    with subprocess.Popen([sys.executable, "-m", "policyserve", *command]) as job:
        while len(list((tmp_path / "pids").iterdir())) < 4 and job.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        assert started(0)
        if number is None:  # as a Ray worker exits, which kills its children and not theirs
            job.send_signal(signal.SIGSTOP)
            for child in psutil.Process(job.pid).children():
                child.kill()
        job.send_signal(number or signal.SIGKILL)
        job.wait(10)
    assert not started()


def test_a_finished_job_is_refused_once_its_simulator_has_changed(tmp_path, monkeypatch):
    options = {"env": program(), "episodes": 2, "out": tmp_path}
    assert policyserve.evaluate("demo", **options) == policyserve.evaluate("demo", **options)
    monkeypatch.setenv("EDITED", "1")
    with pytest.raises(InputError, match="has changed since"):
        policyserve.evaluate("demo", **options)


def bundle_naming(env, folder):
    checkpoint = replace(open_checkpoint("demo"), chosen_env=EnvSpec(env))
    for name, data in draft_bundle(checkpoint, ["default_policy"]).files.items():
        Location.parse(folder / name).write_bytes(data)
    return folder


def test_a_source_never_names_a_program(tmp_path, bare_python, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("open('ran', 'w')\ndef make(config): pass")
    for python in (None, bare_python):
        for number, env in enumerate(("exec:touch ran", "mine:make")):
            with pytest.raises(EnvError, match=r"If you trust it|Cannot find"):
                policyserve.evaluate(bundle_naming(env, tmp_path / str(number)), python=python)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="only by `evaluate` and `rollout`"):
        policyserve.export("demo", out="bundle", env="exec:touch ran")


@pytest.mark.parametrize(
    "env",
    ["NumpyGlobal", "OldGym", "Chatty", pytest.param("tiring_pole", marks=pytest.mark.slow)],
)
def test_another_python_plays_an_env_as_this_one_does(tmp_path, monkeypatch, env):
    monkeypatch.setenv("PYTHONPATH", TESTS)
    options = {"env": f"jobs.toy_envs:{env}", "episodes": 4}
    here, there = (
        steps_of(policyserve.rollout("demo", out=tmp_path / str(i), python=python, **options))
        for i, python in enumerate((None, sys.executable))
    )
    assert here == there


def test_an_env_that_learns_statistics_is_refused_in_another_python_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import gymnasium as g\n"
        "def make(): return g.wrappers.NormalizeObservation(g.make('CartPole-v1'))"
    )
    with pytest.raises(EnvError, match="normalises with statistics"):
        policyserve.evaluate("demo", env="mine:make", python=sys.executable)


@pytest.mark.slow
@pytest.mark.cluster
def test_workers_start_their_own_and_a_checkpoints_actions_are_checked(
    example_checkpoint, run_python, started
):
    options = ["--env", program(), "--episodes", 16, "--workers", 2, "--json"]
    done = run_python("-m", "policyserve", "evaluate", example_checkpoint, *options)
    assert done.returncode == 0, done.stderr[-3000:]
    summary = json.loads(done.stdout)
    assert scores(summary) == scores(policyserve.evaluate("demo", env=program(), episodes=16))
    assert summary["results"][0]["checked"] == "actions"
    assert not started()


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
@pytest.mark.slow
def test_the_tutorial(tmp_path):
    folder = shutil.copytree(DOCS.parent / "examples/inventory", tmp_path / "inventory")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shown = blocks("simulators.md", "text")
    for script, expected in zip(blocks("simulators.md", "sh"), shown[:2], strict=True):
        printed = subprocess.check_output(
            ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, text=True
        )
        assert expected.strip() in printed
    assert pq.read_table(folder / "data/steps").num_rows == 20 * 28


def test_a_servers_operator_names_them(
    tmp_path, bare_python, monkeypatch, started, quick_scheduler
):
    monkeypatch.setenv("PYTHONPATH", TESTS)
    expected = policyserve.evaluate("demo", env=IN_PYTHON, episodes=2)["results"][0]["returns"]
    envs, served = (
        {"program": with_password("hunter2222"), "class": IN_PYTHON},
        {"demo": served_demo()},
    )
    with jobs_server(tmp_path / "jobs", envs, served, python=str(bare_python)) as url:
        jobs = policyserve.Client(url).jobs
        for name in envs:
            job = jobs.wait(jobs.submit(["demo"], episodes=2, env=name))
            assert job["results"][0]["returns"] == expected
        assert not started()
        with pytest.raises(InputError, match="the operator configured"):
            jobs.submit(["demo"], episodes=2, env=program())
    assert b"hunter2" not in stored_in(tmp_path / "jobs")


@pytest.mark.parametrize("seed", [0, 5])
def test_a_fault_that_ends_an_editor_is_the_one_that_is_told(editor, seed):
    config = {"bad_seed": seed, "how": "exit"}
    with pytest.raises(JobError, match=f"seed {seed}, at step 2.*closed the.*Cannot reach"):
        policyserve.evaluate("demo", env=editor, env_config=config, episodes=6)
