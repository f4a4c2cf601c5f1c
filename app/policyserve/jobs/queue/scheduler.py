"""Drive a server's jobs, oldest first. All it knows is in storage, so it can be killed at will."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from typing import Protocol

from policyserve.errors import PolicyServeError, StorageError, summarize
from policyserve.jobs.queue.job_queue import JobQueue
from policyserve.jobs.queue.lease import Lease
from policyserve.jobs.queue.schemas import PinnedRequest
from policyserve.jobs.run import driver, migrations
from policyserve.jobs.run.shards import ShardReport
from policyserve.jobs.spec import MOST_SIDE_BY_SIDE, JobSpec, plan_shards
from policyserve.jobs.store.checks import Checks, read_checks
from policyserve.rollouts.envs.pool import Stopped

logger = logging.getLogger("policyserve")

_SCAN_PERIOD_S = 10.0
_CHECK_PERIOD_S = 2.0
_MOST_REFUSALS = 2
"""Attempts in a row that end in a storage error although the job's folder can be listed."""


class ServerWorkers(driver.Workers, Protocol):
    """They also plan their job, so that no policy or env is ever loaded beside the API."""

    def prepare(self) -> Future[JobSpec]: ...

    def check(self) -> Future[Checks]: ...


class Scheduler:
    def __init__(
        self,
        queue: JobQueue,
        workers_for: Callable[[str], ServerWorkers],
        on_backlog: Callable[[int], None] = lambda _: None,
        on_shard: Callable[[ShardReport], None] = lambda _: None,
    ) -> None:
        self._queue, self._workers_for = queue, workers_for
        self._on_backlog, self._on_shard = on_backlog, on_shard
        self._backlog: dict[str, int] = {}
        self._refusals: Counter[str] = Counter()
        self._name = uuid.uuid4().hex
        self._checked_at = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._keep_going, name="scheduler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The running job is left for the next scheduler."""
        self._closing = True
        self._queue.changed.set()
        self._thread.join(5)

    def _keep_going(self) -> None:
        while not self._closing:
            self._queue.changed.clear()
            try:
                self._queue.scan()
                job_id = next(iter(self._count_backlog()), None)
                if job_id is not None and self._attempt(job_id):
                    continue
            except Exception as error:
                bug = not isinstance(error, StorageError)
                logger.warning("Jobs are waiting: %s", summarize(error), exc_info=bug)
            self._queue.changed.wait(_CHECK_PERIOD_S if self._backlog else _SCAN_PERIOD_S)

    def _count_backlog(self) -> dict[str, int]:
        """From memory, so that a long queue costs the running job no call to storage."""
        self._backlog = {
            job_id: self._backlog.get(job_id, _likely_shards(pinned))
            for job_id, pinned in self._queue.unfinished().items()
        }
        self._on_backlog(sum(self._backlog.values()))
        return self._backlog

    def _attempt(self, job_id: str) -> bool:
        """Whether the job has ended. While the whole storage is away, it raises."""
        try:
            if self._queue.is_unfinished(job_id):
                with Lease(self._queue.folder(job_id), self._name) as lease:
                    if not lease.lost:
                        self._run(job_id, lease)
        except Stopped:
            pass
        except StorageError as error:
            if self._queue.is_away():
                raise
            self._refusals[job_id] += 1
            if self._refusals[job_id] < _MOST_REFUSALS:
                logger.warning("Job %s: %s Trying again.", job_id, error)
                return False
            self._fail(job_id, error)
        except Exception as error:
            self._fail(job_id, error)
        return not self._queue.is_unfinished(job_id)

    def _fail(self, job_id: str, error: Exception) -> None:
        bug = not isinstance(error, PolicyServeError)
        logger.error("Job %s failed: %s", job_id, summarize(error), exc_info=bug and error)
        del self._refusals[job_id]
        self._queue.fail(job_id, driver.describe_failure(error))

    def _run(self, job_id: str, lease: Lease) -> None:
        def should_stop() -> bool:
            return self._closing or lease.lost or self._was_withdrawn(job_id)

        def on_shard(_: int, report: ShardReport) -> None:
            del self._refusals[job_id]
            self._backlog[job_id] = max(self._backlog.get(job_id, 0) - 1, 0)
            self._on_backlog(sum(self._backlog.values()))
            self._on_shard(report)
            poll_check()

        folder, workers = self._queue.folder(job_id).patient(), self._workers_for(job_id)
        spec = folder.spec() or driver.prepare(workers.prepare, should_stop)
        missing = driver.missing_shards(folder, spec)
        self._backlog[job_id] = len(missing)
        self._on_backlog(sum(self._backlog.values()))
        checking: AbstractContextManager[Callable[[], None]] = nullcontext(lambda: None)
        if migrations.can_be_checked(spec) and read_checks(folder) is None:
            checking = driver.checking(folder, spec, workers.check, should_stop)
        with checking as poll_check:
            driver.play_shards(folder, spec, missing, workers, on_shard, should_stop)
        if self._queue.is_unfinished(job_id):
            driver.finish(folder, spec, self._queue.gate(job_id))

    def _was_withdrawn(self, job_id: str) -> bool:
        """Another driver may have cancelled or finished it, so storage is asked now and then."""
        if time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            with suppress(StorageError):
                self._queue.is_unfinished(job_id)
            self._checked_at = time.monotonic()
            self._queue.changed.set()
        if self._queue.changed.is_set():
            self._queue.changed.clear()
            self._count_backlog()
        return job_id not in self._backlog


def _likely_shards(pinned: PinnedRequest) -> int:
    return _shards_for(pinned.request.episodes) * max(len(pinned.scenarios), 1)


@lru_cache(maxsize=1024)
def _shards_for(episodes: int) -> int:
    return len(plan_shards(episodes, MOST_SIDE_BY_SIDE))
