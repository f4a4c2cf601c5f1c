"""Whatever goes wrong, the cause is named, finished shards stay, and a rerun ends the job."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jobs.toy_jobs import data_of, returns, rows_in, run, walker
from policyserve import EnvError, InputError, JobError, StorageError

STORED_JOB = Path(__file__).parent / "stored_job_v1"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    run(out, record="columns", explore=True)
    return data_of(out)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("raise", r"ValueError: the reactor melted \(toy_envs.py, line \d+\)"),
        ("exit", "SystemExit: 3"),
        ("nan", r"observation\[0\]: expected a finite number.*nan"),
        ("shape", r"expected numbers of shape \(4,\)"),
        ("nan_reward", "reward nan"),
        ("no_reward", "reward None"),
        ("sleep", "hung"),
    ],
)
def test_a_fault_fails_the_job_and_a_rerun_resumes_it(tmp_path, fault, undisturbed, kind, cause):
    (config, switch), out = fault(kind), tmp_path / "out"
    options = {
        "record": "columns",
        "explore": True,
        "step_timeout": 0.5 if kind == "sleep" else 30,
    }
    with pytest.raises(JobError, match=f"seed 13, at step 2, .*{cause}.*after 3 tries"):
        run(out, "Faulty", config, **options)
    assert switch.read_text() == "xxx"
    assert "seed 13" in json.loads((out / "failure.json").read_text())["detail"]
    assert [row["seed"] for row in rows_in(out / "episodes")] == list(range(12))
    kept = {path: path.stat().st_mtime_ns for path in out.glob("*/*.parquet")}

    switch.unlink()
    run(out, "Faulty", config, **options | {"step_timeout": 30})
    assert data_of(out) == undisturbed
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert not (out / "failure.json").exists()


@pytest.mark.parametrize("seed", [0, 13], ids=["in the probe", "in a shard"])
def test_a_passing_fault_leaves_no_trace(tmp_path, fault, undisturbed, seed):
    config, switch = fault("raise", at=seed, once=True)
    run(tmp_path / "out", "Faulty", config, record="columns", explore=True)
    assert not switch.exists()
    assert data_of(tmp_path / "out") == undisturbed


def test_a_fault_in_the_first_episode_is_a_failed_run_that_can_be_rerun(tmp_path, fault):
    config, switch = fault("raise", at=0)
    with pytest.raises(JobError, match=r"seed 0, at step 2.*reactor"):
        run(tmp_path / "out", "Faulty", config)
    assert (tmp_path / "out" / "failure.json").exists()
    switch.unlink()
    assert len(returns(run(tmp_path / "out", "Faulty", config))) == 24


def test_an_env_that_spins_is_stopped(tmp_path, fault):
    before = set(threading.enumerate())
    with pytest.raises(JobError, match="hung"):
        run(tmp_path / "out", "Faulty", fault("spin")[0], step_timeout=0.3)
    time.sleep(0.2)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("damage", ["steps", "episodes", "garbled", "cut"])
def test_a_shard_that_lost_a_file_is_played_again(tmp_path, undisturbed, damage):
    run(tmp_path, record="columns", explore=True)
    if damage == "garbled":
        (tmp_path / "episodes" / "00003.parquet").write_bytes(b"PAR1")
    elif damage == "cut":
        os.truncate(tmp_path / "steps" / "00003.parquet", 100)
    else:
        (tmp_path / damage / "00003.parquet").unlink()
    run(tmp_path, record="columns", explore=True)
    assert data_of(tmp_path) == undisturbed


def test_an_edit_of_the_env_is_never_silent(tmp_path, monkeypatch):
    source, out = tmp_path / "edited_env.py", tmp_path / "out"
    source.write_text("from jobs.toy_envs import Walk\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not run(out, "edited_env:Walk")["notes"]

    source.write_text("from jobs.toy_envs import Walk\nWIND = 2\n")
    with pytest.raises(InputError, match=r"finished job.*has changed"):
        run(out, "edited_env:Walk")
    (out / "episodes" / "00003.parquet").unlink()
    for _ in range(2):
        assert "2 versions" in run(out, "edited_env:Walk")["notes"][0]


def test_a_mistyped_env_or_uri_is_named(tmp_path):
    with pytest.raises(EnvError, match=r"Did you mean jobs\.toy_envs:Walk\?"):
        run(tmp_path, "walk")
    with pytest.raises(StorageError, match=r"Did you mean s3://bucket/job\?"):
        run(Path("s3://bucket/job"))


def test_two_drivers_at_once_only_repeat_work(tmp_path, undisturbed):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, tmp_path, record="columns", explore=True) for _ in range(2)]
    assert runs[0].result()["results"] == runs[1].result()["results"]
    assert data_of(tmp_path) == undisturbed


@pytest.mark.parametrize(
    "change",
    [
        {"episodes": 25},
        {"seed": 1},
        {"explore": True},
        {"max_steps": 5},
        {"record": "columns"},
        {"env": "Slow"},
        {"config": {"length": 4}},
        {"policies": [walker(1)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_folder_that_holds_another_job_is_left_alone(tmp_path, change):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds a different job"):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "spec.json", "steps/mine.parquet"])
def test_files_of_the_users_own_are_never_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(InputError, match="belongs to no job"):
        run(tmp_path, record="columns")
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": true}'}


def test_an_unwritable_folder_is_found_before_the_env_is_stepped(tmp_path, fault):
    config, switch = fault("raise", at=0)
    with pytest.raises(StorageError, match=str(switch)):
        run(switch / "out", "Faulty", config)
    assert switch.read_text() == ""


def test_a_job_stored_in_format_1_is_resumed(tmp_path):
    """The fixture lacks its last shard. It must never be made anew: users hold folders like it."""
    out = shutil.copytree(STORED_JOB, tmp_path / "stored")
    options = {"episodes": 3, "record": "columns", "explore": True, "config": {"length": 4}}
    before = contents(out)
    resumed = run(out, **options)
    assert before.items() <= contents(out).items()
    (fresh,) = run(tmp_path / "fresh", **options)["results"]
    unchecked = {"checked_reason": "An earlier release, which had no check, began this job."}
    assert resumed["results"] == [fresh | unchecked]
    assert data_of(out) == data_of(tmp_path / "fresh")


def test_a_job_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "spec.json").write_text('{"format_version": 4}')
    with pytest.raises(InputError, match="Upgrade policyserve"):
        run(tmp_path)
