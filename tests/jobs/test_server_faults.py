"""On a server each job fails alone, and two drivers may share a storage."""

import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager

import pytest

import policyserve
from jobs.thread_server import jobs_server, served_demo
from jobs.toy_jobs import data_of, run
from policyserve.jobs.queue.lease import Lease
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import JobFolder
from policyserve.storage.disk import Disk
from serving.servers import wait_until

ENVS = {name.lower(): f"jobs.toy_envs:{name}" for name in ("Walk", "Slow", "Unseedable", "Garbled")}

pytestmark = pytest.mark.usefixtures("quick_scheduler")


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def server(device="cpu", **served):
        with jobs_server(tmp_path, ENVS, {"a": served_demo(), **served}, device=device) as url:
            yield policyserve.Client(url, retries=0).jobs

    return server


def submit(jobs, policy="a", **request):
    return jobs.submit(policy, **{"episodes": 2, "env": "walk", **request})


def failure_of(jobs, job):
    with pytest.raises(policyserve.JobError) as raised:
        jobs.wait(job, timeout=60)
    return str(raised.value)


@pytest.mark.parametrize("content", [b"{", b"\xff", b'{"format_version": 1, "results": 3}'])
def test_a_damaged_summary_fails_its_own_job(start, tmp_path, content):
    with start() as jobs:
        damaged, _ = (jobs.wait(submit(jobs)) for _ in range(2))
        (tmp_path / damaged["id"] / "summary.json").write_bytes(content)
        for brief in (False, True):
            assert [job["status"] for job in jobs.list(brief=brief)] == ["succeeded", "failed"]
        assert "damaged summary.json" in failure_of(jobs, damaged)


def test_an_error_that_is_not_utf8_is_still_told(start):
    with start() as jobs:
        assert "no file caf" in failure_of(jobs, submit(jobs, env="garbled"))
        assert [job["status"] for job in jobs.list()] == ["failed"]


def test_a_full_disk_fails_the_job(start, monkeypatch):
    write, full = Disk.write, []

    def filling(self, path, *rest):
        full.extend([path] * path.endswith(".parquet"))
        if full:
            raise OSError(28, "No space left on device")
        write(self, path, *rest)

    monkeypatch.setattr(Disk, "write", filling)
    with start() as jobs:
        assert "No space left" in failure_of(jobs, submit(jobs))


def test_an_unusable_temporary_folder_fails_only_the_job_that_needs_it(start, monkeypatch):
    with start() as jobs:
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
        recording, other = submit(jobs, record="columns"), submit(jobs)
        assert "TMPDIR" in failure_of(jobs, recording)
        jobs.wait(other, timeout=60)


def test_it_is_the_worker_that_looks_for_the_checkpoint_and_the_device(start, tmp_path_factory):
    demo = served_demo()
    copy = shutil.copytree(demo.location, tmp_path_factory.mktemp("node") / "policy")
    with start(device="cuda:99", far=demo.model_copy(update={"location": str(copy)})) as jobs:
        shutil.rmtree(copy)
        assert "The nodes that run jobs must reach it" in failure_of(jobs, submit(jobs, "far"))
        assert "device" in failure_of(jobs, submit(jobs))


def test_jobs_are_listed_briefly_and_by_page(start):
    with start() as jobs:
        oldest, middle, newest = (jobs.wait(submit(jobs)) for _ in range(3))
        (brief,) = jobs.list(limit=1, brief=True)
        submit(jobs)
        assert jobs.list(before=brief) == [middle, oldest]
    full, (short,) = newest["results"][0], brief["results"]
    assert full.keys() - short.keys() == {"returns", "lengths", "agent_returns"}
    assert short.items() <= full.items()


def test_a_long_queue_costs_the_running_job_no_reads(start, monkeypatch):
    reads, listing = Counter(), Disk.listing

    def counting(self, path, recursive):
        reads[path] += 1
        return listing(self, path, recursive)

    with start() as jobs:
        running = submit(jobs, episodes=2000, env="slow")
        waiting = [submit(jobs)["uri"] for _ in range(5)]
        monkeypatch.setattr(Disk, "listing", counting)
        wait_until(lambda: reads[running["uri"]] > 3)
        assert [reads[uri] for uri in waiting] == [0] * 5


def test_the_second_driver_waits_for_the_firsts_lease(start, tmp_path):
    with start() as jobs:
        job = submit(jobs, episodes=2000, env="slow")
        wait_until((tmp_path / job["id"] / "lease.json").exists)
        folder = JobFolder(policyserve.storage.Location.parse(job["uri"]))
        with Lease(folder, "another driver") as lease:
            assert lease.lost
    wait_until(lambda: "lease.json" not in folder.names())


def test_two_drivers_count_each_shard_once(start, monkeypatch):
    """Both believe that they hold the job, and the env gives each of them other episodes."""
    monkeypatch.setattr(Lease, "_is_anothers", lambda _: False)
    with start() as old, start() as new:
        job = submit(old, episodes=160, env="unseedable", record="columns")
        new.get(job)
        new.wait(job, timeout=60)
    with start() as jobs:
        (result,) = jobs.get(job)["results"]
    steps, episodes = data_of(job["uri"])
    assert [row["eps_id"] for row in episodes] == list(range(160))
    assert result["returns"] == [row["return"] for row in episodes]
    assert sum(row["rewards"] for row in steps) == pytest.approx(sum(result["returns"]))


def test_a_shard_that_another_driver_stored_meanwhile_stands(tmp_path, monkeypatch):
    run(tmp_path, "Unseedable", episodes=1, record="columns")
    first, sound = data_of(tmp_path), episode_table.sound_shards
    stale = [[]]
    monkeypatch.setattr(
        episode_table, "sound_shards", lambda *a: stale.pop() if stale else sound(*a)
    )
    run(tmp_path, "Unseedable", episodes=1, record="columns")
    assert not stale
    assert data_of(tmp_path) == first
