"""Tune folders. Their checkpoints are real, and their logs are written here as Tune writes them."""

import json
import logging
import math
import os
import pickle
import shutil

import pytest
from pyarrow import fs

import policyserve
from policyserve import CheckpointError, InputError
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import best_checkpoints
from policyserve.cli.main import main
from s3_server import BUCKET, running_s3

NEW, OLD = "env_runners/episode_return_mean", "episode_reward_mean"


@pytest.fixture
def experiment(tmp_path):
    return tmp_path / "experiment"


@pytest.fixture
def add_trial(recorded, experiment):
    def add(name, scores, metric=NEW, every=1, failed=False):
        trial, lines = experiment / name, []
        trial.mkdir(parents=True)
        for iteration, score in enumerate(scores, 1):
            report = score
            for key in reversed(metric.split("/")):
                report = {key: report}
            report |= {"training_iteration": iteration, "loss": 1 / iteration, "done": False}
            lines.append(json.dumps(report) + "\n")
            if iteration % every == 0:
                folder = trial / f"checkpoint_{iteration // every - 1:06}"
                shutil.copytree(recorded("2.9.3/old-torch-ppo") / "checkpoint", folder)
                state = pickle.dumps({"training_iteration": iteration})
                (folder / "algorithm_state.pkl").write_bytes(state)
        (trial / "result.json").write_text("".join(lines))
        if failed:
            (trial / "error.txt").write_text("Failure # 1")
        return trial

    return add


def ranking(source, **options):
    rows = policyserve.inspect(source, **options)["ranking"]["checkpoints"]
    return [(row["trial"], row["iteration"], row["score"]) for row in rows]


def test_the_best_of_all_trials_and_iterations_is_loaded_and_named(add_trial, experiment, caplog):
    add_trial("a", [1, 5, 2])
    best = add_trial("b_lr=0.1", [3, 9, 4]) / "checkpoint_000001"
    with caplog.at_level(logging.INFO, "policyserve"):
        policyserve.load(experiment)
    assert f"highest {NEW}: {best} (9)" in caplog.text
    assert [score for *_, score in ranking(experiment)] == [9, 5, 4, 3, 2, 1]
    top = best_checkpoints(experiment, SourceOptions(), 2)
    assert [str(c.location) for c in top] == [str(best), str(experiment / "a/checkpoint_000001")]


def test_metric_and_mode(add_trial, experiment):
    add_trial("a", [1, 5, 2])
    assert ranking(experiment, mode="min")[0] == ("a", 1, 1)
    assert ranking(experiment, metric="loss", mode="min")[0] == ("a", 3, 1 / 3)
    with pytest.raises(InputError, match="expected max or min"):
        ranking(experiment, mode="best")


@pytest.mark.parametrize("asked", [None, OLD, NEW, "episode_return_mean"])
def test_old_and_new_metric_names_are_one(add_trial, experiment, asked):
    add_trial("old", [1, 7], OLD)
    add_trial("middle", [5], "sampler_results/episode_reward_mean")
    add_trial("new", [6, 2])
    assert [score for *_, score in ranking(experiment, metric=asked)] == [7, 6, 5, 2, 1]


def test_an_offline_run_is_ranked_by_its_evaluation(add_trial, experiment):
    add_trial("a", [1, 3, 2], f"evaluation/{NEW}")
    assert ranking(experiment)[0] == ("a", 2, 3)


def test_a_folders_number_is_not_its_iteration(add_trial, experiment):
    add_trial("a", [99, 1, 99, 3, 99, 2], every=2)
    assert ranking(experiment) == [("a", 4, 3), ("a", 6, 2), ("a", 2, 1)]


def test_a_failed_trial_is_passed_over_unless_it_is_named(add_trial, experiment):
    failed = add_trial("failed", [100], failed=True)
    with pytest.raises(CheckpointError, match=r"Every trial.*failed.*give its own folder"):
        ranking(experiment)
    add_trial("sound", [1])
    assert ranking(experiment) == [("sound", 1, 1)]
    assert policyserve.inspect(experiment)["ranking"]["failed_trials"] == ["failed"]
    assert ranking(failed) == [("failed", 1, 100)]


@pytest.mark.parametrize("mode", ["max", "min"])
def test_scores_that_are_no_numbers_are_passed_over(add_trial, experiment, mode):
    add_trial("a", [math.nan, 2, math.inf, -math.inf, None])
    assert ranking(experiment, mode=mode) == [("a", 2, 2)]


def test_deleted_checkpoints_are_passed_over(add_trial, experiment):
    trial = add_trial("a", [9, 8, 1])
    for number in "01":
        shutil.rmtree(trial / f"checkpoint_00000{number}")
    (trial / "checkpoint_000001").mkdir()
    (trial / "checkpoint_000001/.is_checkpoint").touch()
    assert ranking(experiment) == [("a", 3, 1)]
    shutil.rmtree(trial / "checkpoint_000002")
    with pytest.raises(CheckpointError, match="without a checkpoint"):
        ranking(experiment)


def test_without_a_score_a_trial_gives_its_last_checkpoint(add_trial, experiment):
    trial = add_trial("a", [math.nan] * 3)
    assert ranking(trial)[0] == ("a", 3, None)
    (trial / "result.json").unlink()
    assert ranking(trial)[0] == ("a", 3, None)
    add_trial("b", [math.nan])
    with pytest.raises(InputError, match=r"no checkpoint .* has a score"):
        ranking(experiment)


def test_an_unknown_metric_lists_those_that_exist(add_trial, experiment):
    add_trial("a", [1])
    with pytest.raises(InputError, match=f"Did you mean loss.*These exist: {NEW}, loss, training_"):
        ranking(experiment, metric="los")


def test_half_a_line_and_a_csv_log(add_trial, experiment):
    with (add_trial("killed", [3]) / "result.json").open("a") as log:
        log.write('{"training_iteration": 2, "env_run')
    trial = add_trial("csv", [0, 0])
    (trial / "result.json").unlink()
    (trial / "progress.csv").write_text(f"training_iteration,{NEW}\n1,4.0\n2,nan\n")
    assert ranking(experiment) == [("csv", 1, 4), ("killed", 1, 3)]


def test_a_cut_log_never_changes_the_choice_unseen(add_trial, experiment, caplog):
    add_trial("a", [1, 5])
    trial = add_trial("b", [3, 9])
    os.truncate(trial / "result.json", 130)
    policyserve.load(experiment)
    assert "Passed over 1 whose" in caplog.text and "b/checkpoint_000001" in caplog.text

    (trial / "progress.csv").write_text(f"{NEW},training_iteration\n3,1\n9,2\n1")
    assert ranking(experiment) == [("b", 2, 9), ("a", 2, 5), ("b", 1, 3), ("a", 1, 1)]


@pytest.mark.parametrize("name", ["other.zip", "model.onnx", "a/checkpoint_000000/old_state.pkl"])
def test_a_stray_file_does_not_stand_for_its_neighbours(add_trial, experiment, name):
    add_trial("a", [1])
    (experiment / name).write_bytes(b"another policy")
    with pytest.raises(CheckpointError, match="is a file"):
        policyserve.load(experiment / name)


def test_inspect_prints_the_ranking(add_trial, experiment, capsys):
    add_trial("a", [1, 5])
    add_trial("b", [7], failed=True)
    assert main(["inspect", str(experiment)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[-3:] == [
        ["1", "5", "2", "a/checkpoint_000001"],
        ["2", "1", "1", "a/checkpoint_000000"],
        ["failed,", "and", "passed", "over:", "b"],
    ]


@pytest.mark.slow
def test_an_experiment_in_s3(add_trial, experiment, tmp_path):
    add_trial("a", [1, 5])
    add_trial("b_lr=0.1,x=a b", [9, 2])
    add_trial("c", [100], failed=True)
    expected, version = ranking(experiment), policyserve.load(experiment).version
    (tmp_path / "s3").mkdir()
    with running_s3(tmp_path / "s3") as server:
        fs.copy_files(str(experiment), f"{BUCKET}/run", destination_filesystem=server.filesystem)
        shutil.rmtree(experiment)
        assert ranking(f"s3://{BUCKET}/run") == expected
        chosen = policyserve.inspect(f"s3://{BUCKET}/run")["checkpoint"]
        assert policyserve.load(chosen).version == version


def test_rays_checkpoint_and_result_are_sources(add_trial):
    from ray import tune

    folder = add_trial("a", [1]) / "checkpoint_000000"
    checkpoint = tune.Checkpoint.from_directory(folder)
    for source in (checkpoint, tune.Result(metrics={}, checkpoint=checkpoint, error=None, path="")):
        assert policyserve.inspect(source)["checkpoint"] == str(folder)
        assert policyserve.load(source).version == policyserve.load(folder).version
    with pytest.raises(CheckpointError, match="This Result has no checkpoint"):
        policyserve.load(tune.Result(metrics={}, checkpoint=None, error=None, path=""))
