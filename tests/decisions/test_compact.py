"""`log compact` changes no row, whoever writes, reads or merges beside it, and if it is killed."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from api.toy_policies import linear
from decisions.toy_logs import Replica, command, replicas
from policyserve import StorageError, log_compact, log_compare, log_show
from policyserve.decisions import compact, files
from policyserve.decisions.reading.reader import LogReader
from policyserve.storage import Location
from policyserve.storage.disk import Disk
from s3_server import BUCKET, running_s3
from serving.servers import wait_until

STORED = Path(__file__).parent / "stored_log_v1"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Files of format 1 and 2, with two versions under one ID, retries and unnamed decisions."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("written") / "log")
    for number in range(6):
        with replicas(folder, a=linear(number // 4)) as (a,):
            a.play(f"e{number}", [number, 1], explore=number % 2 == 0, split="live:a=1")
            a.act(f"e{number}", 1)
            a.act(None, None)
    for old in list(folder.glob("*/a/2026-12-26/*")):  # as on the day of an upgrade
        old.rename(max(old.parents[1].iterdir(), key=lambda it: len([*it.iterdir()])) / old.name)
    return folder


@pytest.fixture
def log(written, tmp_path):
    return shutil.copytree(written, tmp_path / "log")


def rows_of(uri, report=lambda *_: None):
    log = LogReader(uri, report)
    tables = log.each(lambda file: file.read(files.COLUMNS[file.kind]))
    return sorted(str(row) for table in tables for row in table.to_pylist()), log.skipped


def names_in(folder):
    return sorted(str(it.relative_to(folder)) for it in folder.rglob("*.parquet"))


def test_a_compacted_log_reads_the_same(log, capsys):
    before = rows_of(log), log_show(log, "first"), log_show(log, "e3")
    assert command(capsys, "compact", log)[0].startswith("16 files read, ")
    assert before == (rows_of(log), log_show(log, "first"), log_show(log, "e3"))
    assert len(names := names_in(log)) <= 8
    assert len(pd.read_parquet(log / "decisions/a")) == len(
        [row for row in before[0][0] if "'action'" in row and "'policy': 'a'" in row]
    )
    assert log_compact(log)["written"] == 0
    assert names_in(log) == names


def test_a_kill_at_any_moment_loses_and_repeats_nothing(written, tmp_path, monkeypatch):
    expected, finished = rows_of(written), shutil.copytree(written, tmp_path / "finished")
    counts = log_compact(finished)
    for moment in range(0, counts["written"] + counts["removed"], 3):
        log, calls = shutil.copytree(written, tmp_path / str(moment)), itertools.count()

        def until_the_moment(act, calls=calls, moment=moment):
            def call(*arguments):
                if next(calls) >= moment:
                    raise Killed
                act(*arguments)

            return call

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Disk, "write", until_the_moment(Disk.write))
            patch.setattr(Disk, "remove", until_the_moment(Disk.remove))
            log_compact(log)
        assert rows_of(log) == expected
        log_compact(log)
        assert rows_of(log) == expected
        assert len(names_in(log)) == len(names_in(finished))


@pytest.mark.parametrize("moment", [1, 3, 8])
def test_a_reader_finds_the_rows_that_are_merged_under_it(log, moment):
    expected = rows_of(log)
    assert rows_of(log, lambda _, done, __: done == moment and log_compact(log)) == expected


def test_a_reader_whose_listing_missed_files_finds_their_rows(log, monkeypatch):
    expected, listdir = rows_of(log), os.listdir

    def overtaken(path):
        names = listdir(path)
        if len(names) > 3:
            monkeypatch.undo()
            log_compact(log)
        return names

    monkeypatch.setattr(os, "listdir", overtaken)
    assert rows_of(log) == expected


@pytest.mark.parametrize("seed", range(4))
def test_runs_that_overlap_leave_each_row_once(log, tmp_path, monkeypatch, seed):
    """Each run saw other files, and what they all wrote ends up side by side."""
    expected, chance = rows_of(log), random.Random(seed)
    for run in range(3):
        own = shutil.copytree(log, tmp_path / str(run))
        for name in chance.sample(names_in(own), chance.choice([0, 4])):
            (own / name).unlink()
        monkeypatch.setattr(compact, "MERGED_BYTES", chance.choice([2000, 2**20]))
        log_compact(own)
        shutil.copytree(own, log, dirs_exist_ok=True)
    assert rows_of(log) == expected
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(log_compact, [log] * 3))
    assert rows_of(log) == expected


def test_damaged_and_foreign_files_stay_as_they_are(log):
    first, second = sorted(log.glob("rewards/a/*/*"))[-2:]
    first.write_bytes(b"damaged")
    foreign = second.rename(second.with_name("copy.parquet"))
    expected = rows_of(log)
    assert log_compact(log)["skipped_files"] == [str(first), str(foreign)]
    assert rows_of(log) == expected


def test_nothing_is_removed_for_a_file_that_was_stored_wrongly(log, monkeypatch):
    before, write = names_in(log), Disk.write
    monkeypatch.setattr(Disk, "write", lambda s, path, it, drafts: write(s, path, it[:-1], drafts))
    with pytest.raises(StorageError, match="not as it was written"):
        log_compact(log)
    assert set(names_in(log)) > set(before)


def test_a_file_that_expires_during_a_read_is_named(log, caplog):
    last = max(log.glob("rewards/a/*/*"))
    count = len(rows_of(log)[0]) - len(pd.read_parquet(last))
    rows, skipped = rows_of(log, lambda *_: last.unlink(missing_ok=True))
    assert (len(rows), skipped) == (count, [str(last)])
    assert f"{last} was removed" in caplog.text


def test_since_lists_only_the_days_that_it_needs(log, monkeypatch):
    now, listed, listing = datetime.now(UTC), [], Disk.listing
    old = log / files.file_name("decisions", "a", now - timedelta(days=2))
    old.parent.mkdir(exist_ok=True)
    old.write_bytes(b"never read")
    monkeypatch.setattr(Disk, "listing", lambda s, *args: listed.append(args) or listing(s, *args))
    assert log_show(log, "e0", since="1h")["skipped_files"] == []
    assert listed
    assert str(old.parent) not in [path for path, _ in listed]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_beside_a_writer_a_reader_and_real_kills(tmp_path, place):
    with running_s3(tmp_path) if place == "s3" else nullcontext():
        uri = f"s3://{BUCKET}/log" if place == "s3" else str(tmp_path / "log")
        stop, played = threading.Event(), itertools.count()

        def write():
            while not stop.wait(0.02):
                replica.play(f"e{next(played)}", [1])

        def read():
            while not stop.is_set():
                stored = replica.log.written["decisions"]
                log = LogReader(uri, lambda *_: None)
                tables = log.each(
                    lambda it: it.read(["episode_id"]) if it.kind == "decisions" else None
                )
                ids = pa.concat_tables(tables)["episode_id"].to_pylist()
                assert len(set(ids)) == len(ids) >= stored
                assert not log.skipped

        def merged():
            listing = Location.parse(uri).listing(recursive=True)
            return {name for name in listing if files.is_merged(name)}

        with closing(Replica(uri, "a", linear(), 0.05)) as replica, ThreadPoolExecutor(2) as pool:
            try:
                jobs = [pool.submit(write)]
                wait_until(lambda: replica.log.written["rewards"] > 20, 120)
                jobs.append(pool.submit(read))
                for _ in range(3):
                    words = [sys.executable, "-m", "policyserve", "log", "compact", uri]
                    with subprocess.Popen(words) as process:
                        log_compact(uri)
                        before = merged()
                        while process.poll() is None and merged() <= before:
                            pass
                        process.kill()
            finally:
                stop.set()
            for job in jobs:
                job.result()
        log_compact(uri)
        [result] = log_compare(uri, "a")["results"]
        assert (result["episodes"], result["mean_return"]) == (next(played), 1)
        assert len(rows_of(uri)[0]) == 2 * result["episodes"]
        assert {len(names) for names in LogReader(uri, print).folders.values()} == {1}
