"""Run a job from this process, to its end."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial

from policyserve.errors import (
    CheckError,
    JobError,
    PolicyServeError,
    StorageError,
)
from policyserve.jobs.checking import job_check
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.planning import plan
from policyserve.jobs.report.results import Summary
from policyserve.jobs.run import driver, migrations
from policyserve.jobs.run.filming import film_extremes
from policyserve.jobs.run.progress import JobProgress
from policyserve.jobs.run.resuming import take_up
from policyserve.jobs.run.shards import ShardPlayer, ShardReport
from policyserve.jobs.run.tasks import run_here
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.checks import read_checks
from policyserve.jobs.store.folder import (
    CANCELLED,
    REPORT,
    SUMMARY,
    JobFolder,
)
from policyserve.process.progress import reporting

logger = logging.getLogger("policyserve")


def run_job(job: LoadedJob, folder: JobFolder, *, progress: bool, kept: bool) -> Summary:
    """`kept` says whether the folder outlives the call, so that the job could be resumed."""
    spec = folder.spec_for(job.requested)
    folder.location.check_writable()
    spec = spec and take_up(job, spec, folder)
    try:
        spec = spec or driver.prepare(lambda: run_here(lambda: folder.claim(plan(job))))
    except JobError as error:
        driver.record_failure(folder, error)
        raise
    if CANCELLED in folder.names():
        folder.remove(CANCELLED)
    try:
        with _checking(job, spec, folder.patient()) as poll_check:
            _play(job, spec, folder.patient(), progress, poll_check)
        spec, gate, video = spec.renamed(job.requested), job.settings["gate"], job.settings["video"]
        if not video and {SUMMARY, REPORT} <= folder.names():  # its report may have clips
            summary, _ = driver.conclude(folder, spec, gate)
            if _conclusions(summary) == _conclusions(folder.read_json(SUMMARY)):
                return summary
        film = partial(film_extremes, job, spec) if video else None
        return driver.finish(folder.patient(), spec, gate, film)
    except PolicyServeError as error:
        with suppress(StorageError):
            driver.record_failure(folder, error)
        if isinstance(error, CheckError):
            raise
        resume = f" Finished shards are kept in {folder}; the same command resumes the job."
        raise JobError(f"{error}{resume if kept else ''}") from error


def _conclusions(summary: Summary) -> object:
    """What a rerun may change though it plays nothing."""
    results = [(result["policy"], result.get("checked")) for result in summary.get("results", ())]
    return results, summary.get("verdicts")


@contextmanager
def _checking(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> Iterator[Callable[[], None]]:
    held = read_checks(folder)
    holds = held and held.env_code == job.env_code and (held.final or not job.settings["check"])
    if holds or not migrations.can_be_checked(spec):
        yield lambda: None
        return
    ended = threading.Event()
    with job_check(job, spec) as check, ThreadPoolExecutor(1) as thread:
        submit = partial(thread.submit, check.run, ended.is_set)
        try:
            with driver.checking(folder, spec, submit) as poll:
                yield poll
        finally:
            ended.set()


def _play(
    job: LoadedJob, spec: JobSpec, folder: JobFolder, shown: bool, poll_check: Callable[[], None]
) -> None:
    missing = driver.missing_shards(folder, spec)
    if len(missing) < len(spec.shards):
        done = len(spec.shards) - len(missing)
        logger.info("Resuming: %s has %d of %d shards.", folder, done, len(spec.shards))
    if not missing:
        return
    progress = JobProgress(spec, missing)
    starting: AbstractContextManager[driver.Workers]
    if (workers := job.settings["workers"]) > (spec.most_workers or workers):
        logger.warning("%s is one env, so one worker plays it.", spec.env.name)
    if (workers := spec.most_workers or workers) == 1:
        starting = closing(_InProcess(ShardPlayer(job, spec, folder), progress))
    else:
        from policyserve.jobs.run.ray_workers import ray_workers

        starting = ray_workers(job, spec, folder, min(workers, len(missing)))

    def on_shard(shard: int, report: ShardReport) -> None:
        progress.on_shard(shard, report)
        poll_check()

    with starting as started, reporting(shown, keep_last=True) as show:
        progress.start(show)
        driver.play_shards(folder, spec, missing, started, on_shard)


class _InProcess:
    capacity = 1

    def __init__(self, player: ShardPlayer, progress: JobProgress) -> None:
        self._player, self._progress = player, progress

    def play(self, shard: int) -> Future[ShardReport]:
        self._progress.begin_shard()
        return run_here(lambda: self._player.play(shard, self._progress.on_episode))

    def close(self) -> None:
        self._player.close()
