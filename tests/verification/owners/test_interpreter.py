"""What `--python` says when the interpreter, or the owner's code in it, lets us down."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import policyserve
from policyserve import CheckpointError, InputError
from policyserve.cli.main import main


@pytest.fixture
def python_with(tmp_path):
    """An empty environment, whose `ray.rllib` is the given code, so that it starts at once."""

    def make(rllib=None):
        folder = tmp_path / "my env"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        if rllib is not None:
            (packages,) = folder.glob("lib/*/site-packages")
            (packages / "ray").mkdir()
            (packages / "ray" / "rllib.py").write_text(rllib)
        return folder

    return make


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_path_that_is_no_program_is_named(example_checkpoint, tmp_path, name):
    with pytest.raises(InputError, match="neither a program nor"):
        policyserve.verify(example_checkpoint, python=tmp_path / name)


def test_a_program_that_is_no_python_is_named(example_checkpoint):
    with pytest.raises(InputError, match="true cannot be used"):
        policyserve.verify(example_checkpoint, python="true")


def test_an_environment_without_ray_is_named(example_checkpoint, python_with, tmp_path, capsys):
    out, python = tmp_path / "bundle", python_with()
    assert main(["export", str(example_checkpoint), f"--python={python}", f"--out={out}"]) == 2
    assert "RLlib cannot be imported (No module named 'ray')" in capsys.readouterr().err
    assert not out.exists()


def test_a_crash_is_reported_with_its_place(example_checkpoint, python_with):
    with pytest.raises(CheckpointError, match=r"signal 11 at rllib\.py line 2"):
        policyserve.verify(
            example_checkpoint, python=python_with("import os\nos.kill(os.getpid(), 11)")
        )


def test_a_hang_is_stopped_with_what_it_started(
    example_checkpoint, python_with, tmp_path, monkeypatch
):
    code = (
        "import pathlib, subprocess, time\n"
        f"pathlib.Path(r'{tmp_path}/pid').write_text(str(subprocess.Popen(['sleep', '99']).pid))\n"
        "time.sleep(99)"
    )
    monkeypatch.setenv("POLICYSERVE_PYTHON_TIMEOUT", "3")
    with pytest.raises(CheckpointError, match=r"no progress for 3 s at rllib\.py line 3"):
        policyserve.verify(example_checkpoint, python=python_with(code))
    with suppress(psutil.NoSuchProcess):  # a kill takes a moment to arrive
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        assert all(it.status() == "zombie" for it in psutil.wait_procs([child], timeout=2)[1])


@pytest.mark.parametrize(
    ("send", "how", "code"),
    [
        (os.kill, signal.SIGTERM, 143),
        pytest.param(os.killpg, signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param(os.killpg, signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_the_helper_and_all_that_it_started(
    example_checkpoint, python_with, tmp_path, send, how, code
):
    pids, scratch = tmp_path / "pids", tmp_path / "scratch"
    scratch.mkdir()
    python = python_with(
        "import os, time\n"
        f"os.system('trap \"\" TERM; sleep 99 & echo $! $PPID > {pids}.new')\n"
        f"os.rename('{pids}.new', '{pids}')\n"
        "time.sleep(99)"
    )
    command = [
        sys.executable,
        "-m",
        "policyserve",
        "verify",
        example_checkpoint,
        "--python",
        python,
    ]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        while not pids.exists():
            assert process.poll() is None
            time.sleep(0.02)
        started = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        send(process.pid, how)
        assert process.wait(20) == code
    assert all(it.status() == "zombie" for it in psutil.wait_procs(started, timeout=5)[1])
    assert how == signal.SIGKILL or not any(scratch.iterdir())


def test_a_bundle_needs_no_other_python():
    with pytest.raises(InputError, match="is a bundle"):
        policyserve.verify("demo", python=sys.executable)


@pytest.mark.slow
def test_a_training_script_is_imported_without_training(example_checkpoint, tmp_path, monkeypatch):
    (script := tmp_path / "training.py").write_text(
        "import gymnasium, ray\n"
        "from ray.rllib.algorithms.ppo import PPOConfig\n"
        "ray.init()\n"
        "ray.tune.register_env('mine', lambda _: gymnasium.make('CartPole-v1'))\n"
        "PPOConfig().environment('mine').build_algo().train()\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    words = f"--python {shlex.quote(sys.executable)} --env mine --episodes 1 --max-steps 9"
    assert main(["verify", str(example_checkpoint), f"--import={script}", *shlex.split(words)]) == 0
    assert not (tmp_path / "ray_results").exists()
