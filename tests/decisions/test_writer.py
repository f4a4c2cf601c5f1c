"""The replica's queue: its bound, its outages and its stop."""

import os
import re
import shutil
import threading
import time
import tracemalloc
from contextlib import closing
from unittest.mock import Mock

import pandas as pd
import pytest

from api.toy_policies import linear
from decisions.toy_logs import Replica, replicas, seen
from policyserve import log_compare, log_dataset, log_show
from policyserve.decisions import outbox
from policyserve.decisions.rescue import RESCUE_VARIABLE
from policyserve.policy.transforms import Transform
from policyserve.storage.disk import Disk
from s3_server import BUCKET, running_s3
from serving.servers import wait_until


def test_a_full_queue_drops_and_counts_and_then_recovers(tmp_path):
    (blocked := tmp_path / "log").write_text("a file, where the log needs a folder")
    with closing(Replica(blocked, "a", linear(), flush_s=0.01, queue_bytes=100_000)) as replica:
        log, sent = replica.log, 0
        tracemalloc.start()
        while log.dropped["decisions"] < 500:
            replica.act(f"{sent}".rjust(256, "x"), 0, [sent, 0, 0, 0])
            sent += 1
            assert log.queued_bytes <= 100_000
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 200_000
        blocked.unlink()
        wait_until(lambda: log.queued_bytes == 0)
        replica.act("later", 0)
    assert len(pd.read_parquet(blocked / "decisions")) == log.written["decisions"]
    assert log.written["decisions"] + log.dropped["decisions"] == sent + 1
    assert log_show(blocked, "later")["steps"]


def test_a_stop_during_an_outage_leaves_the_rows_on_disk(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "STOP_PATIENCE_S", 0.05)
    (tmp_path / "log").write_text("")
    with replicas(tmp_path / "log", a=linear()) as (a,):
        a.play("e", [1, 2])
    shutil.move(re.search(r"They are in (.*): copy", caplog.text)[1], tmp_path / "saved")
    assert log_show(tmp_path / "saved", "e")["return"] == 3


def like_a_bucket(monkeypatch, *, loses_answer=False, reads=True, refuses=lambda path: False):
    """The disk then refuses to overwrite."""
    write, lost = Disk.write, []

    def put(disk, path, content, drafts):
        if "policyserve-log-" not in path and (refuses(path) or os.path.exists(path)):
            raise PermissionError("refused")
        write(disk, path, content, drafts)
        if loses_answer and not lost:
            lost.append(path)
            raise TimeoutError("no answer")

    monkeypatch.setattr(Disk, "write", put)
    if not reads:
        monkeypatch.setattr(Disk, "open", Mock(side_effect=PermissionError("refused")))


def play_until(replica, done):
    """An episode for each file, and gives their count."""
    for number in range(1, 200):
        replica.play(f"e{number}", [1])
        wait_until(lambda number=number: replica.log.written["decisions"] >= number - 1)
        time.sleep(0.02)
        if done():
            return number
    raise AssertionError("it never happened")


@pytest.mark.parametrize("reads", [True, False])
def test_a_lost_answer_from_a_store_that_never_overwrites(tmp_path, monkeypatch, reads):
    with monkeypatch.context() as patch, closing(Replica(tmp_path, "a", linear(), 0.01)) as a:
        like_a_bucket(patch, loses_answer=True, reads=reads)
        count = play_until(a, lambda: a.log.written["rewards"] > 1 and not a.log.queued_bytes)
    assert a.log.written == {"decisions": count, "refusals": 0, "rewards": count}
    assert len(list(tmp_path.rglob("*-again.parquet"))) == (not reads)
    assert log_show(tmp_path, "e1")["steps"][0]["tries"] == 1


def test_files_that_are_refused_hold_up_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv(RESCUE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(outbox, "STOP_PATIENCE_S", 0.2)
    like_a_bucket(monkeypatch, refuses=lambda path: "/rewards/" in path)
    with closing(Replica(tmp_path / "log", "a", linear(), 0.01)) as a:
        count = play_until(a, lambda: a.log.dropped["rewards"] > 2)
    monkeypatch.undo()
    [rescued] = tmp_path.glob("policyserve-log-*")
    shutil.copytree(rescued, tmp_path / "log", dirs_exist_ok=True)
    assert log_compare(tmp_path / "log", "a")["results"][0]["episodes"] == count


def test_slow_storage_gets_fewer_files(tmp_path, monkeypatch):
    write, is_free = Disk.write, threading.Event()
    monkeypatch.setattr(Disk, "write", lambda *arguments: is_free.wait() and write(*arguments))
    with closing(Replica(tmp_path, "a", linear(), 0.001)) as a:
        for step in range(20):
            a.act("e", step)
            time.sleep(0.005)
        is_free.set()
    assert len(list(tmp_path.rglob("*.parquet"))) <= 2
    assert len(log_show(tmp_path, "e")["steps"]) == 20


def test_the_log_has_the_raw_observation_and_the_chance_of_the_action(tmp_path):
    class Scribbles(Transform):
        def apply(self, turn):
            turn.observations *= 2

        def describe(self):
            return "writes into its input"

    function = linear()
    function.input_transforms = [Scribbles()]
    with replicas(tmp_path, a=function) as (a,):
        told = a.act("e", 0, explore=True, include=["log_prob"])
        assert a.act("e", 1, explore=True).log_prob is None
        a.act("e", 2)
    first, second, greedy = log_show(tmp_path, "e")["steps"]
    assert first["observation"] == seen("e", 0).tolist()
    assert (first["action"], first["log_prob"]) == (told.action, told.log_prob)
    assert second["log_prob"] < 0
    assert (greedy["log_prob"], greedy["seed"]) == (0, None)


@pytest.mark.slow
def test_s3_through_an_outage(tmp_path):
    uri = f"s3://{BUCKET}/log"
    with running_s3(tmp_path) as s3:
        with closing(Replica(uri, "a", linear(), flush_s=0.02)) as replica:
            replica.play("before", [1, 1])
            wait_until(lambda: replica.log.written["rewards"] == 2)
            s3.stop()
            replica.play("during", [2, 2])
            assert replica.log.queued_bytes
            s3.start()
            wait_until(lambda: replica.log.written["rewards"] == 4, 120)
            replica.play("after", [3, 3])
        assert replica.log.written == {"decisions": 6, "refusals": 0, "rewards": 6}
        assert log_compare(uri, "a")["results"][0]["mean_return"] == 4
        assert log_dataset(uri, "a", f"s3://{BUCKET}/data")["steps"] == 6
        assert len(pd.read_parquet(f"{BUCKET}/data/steps", filesystem=s3.filesystem)) == 6
