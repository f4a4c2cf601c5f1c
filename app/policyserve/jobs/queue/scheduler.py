"""Drive a server's jobs, oldest first. All it knows is in storage, so it can be killed at will."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from policyserve.errors import PolicyServeError, StorageError, summarize
from policyserve.jobs.queue.board import JobBoard
from policyserve.jobs.queue.tickets import Ticket
from policyserve.jobs.run import driver
from policyserve.jobs.run.shards import ShardReport
from policyserve.jobs.spec import MOST_SIDE_BY_SIDE, JobSpec, plan_shards
from policyserve.jobs.store.folder import CANCELLED, JobFolder
from policyserve.rollouts.envs.pool import Stopped

logger = logging.getLogger("policyserve")

_SCAN_PERIOD_S = 10.0
_CHECK_PERIOD_S = 2.0


class Crew(Protocol):
    """The workers. A future that is cancelled withdraws its work."""

    capacity: int

    def prepare(self, job_id: str) -> "Future[None]":
        """Probe the env and write the spec."""

    def play(self, job_id: str, shard: int) -> "Future[ShardReport]": ...


@dataclass
class _CrewOnJob:
    crew: Crew
    job_id: str
    capacity: int

    def submit(self, shard: int) -> "Future[ShardReport]":
        return self.crew.play(self.job_id, shard)


class Scheduler:
    def __init__(
        self,
        board: JobBoard,
        crew: Crew,
        on_backlog: Callable[[int], None] = lambda _: None,
        on_shard: Callable[[ShardReport], None] = lambda _: None,
    ) -> None:
        self._board, self._crew = board, crew
        self._on_backlog, self._on_shard = on_backlog, on_shard
        self._backlog: dict[str, int] = {}
        self._checked_at = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._keep_going, name="scheduler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The job in hand is left for the next scheduler."""
        self._closing = True
        self._board.changed.set()
        self._thread.join(5)

    def _keep_going(self) -> None:
        while not self._closing:
            self._board.changed.clear()
            try:
                waiting = self._survey()
            except StorageError as error:
                logger.warning("Jobs are waiting for their storage: %s", error)
                self._board.changed.wait(_CHECK_PERIOD_S)
                continue
            # A job whose storage is away stays unfinished, and lets the next one by.
            if not any(self._attempt(job_id) for job_id in waiting):
                self._board.changed.wait(_CHECK_PERIOD_S if waiting else _SCAN_PERIOD_S)

    def _survey(self) -> dict[str, Ticket]:
        waiting = self._board.unfinished()
        self._backlog = {
            job_id: self._backlog.get(job_id, _likely_shards(ticket))
            for job_id, ticket in waiting.items()
        }
        self._on_backlog(sum(self._backlog.values()))
        return waiting

    def _attempt(self, job_id: str) -> bool:
        """Whether the job has ended."""
        folder = self._board.folder(job_id).patient()
        try:
            try:
                self._run(job_id, folder)
            except (Stopped, StorageError):
                raise
            except Exception as error:
                bug = not isinstance(error, PolicyServeError)
                logger.error("Job %s failed: %s", job_id, summarize(error), exc_info=bug)
                driver.record_failure(folder, error)
        except Stopped:
            pass
        except StorageError as error:
            logger.warning("Job %s is waiting for its storage: %s", job_id, error)
            return False
        return True

    def _run(self, job_id: str, folder: JobFolder) -> None:
        def should_stop() -> bool:
            return self._closing or self._was_withdrawn(job_id)

        def on_shard(_: int, report: ShardReport) -> None:
            self._backlog[job_id] = max(self._backlog.get(job_id, 0) - 1, 0)
            self._on_backlog(sum(self._backlog.values()))
            self._on_shard(report)

        spec = folder.spec() or self._prepare(job_id, folder, should_stop)
        missing = driver.missing_shards(folder, spec)
        self._backlog[job_id] = len(missing)
        self._on_backlog(sum(self._backlog.values()))
        workers = _CrewOnJob(self._crew, job_id, self._crew.capacity)
        driver.play_shards(folder, spec, missing, workers, on_shard, should_stop)
        if CANCELLED not in folder.names():
            driver.finish(folder, spec)

    def _prepare(self, job_id: str, folder: JobFolder, should_stop: Callable[[], bool]) -> JobSpec:
        for tries_left in reversed(range(driver.MOST_LOSSES)):
            future = self._crew.prepare(job_id)
            while not wait([future], 0.2).done:
                if should_stop():
                    future.cancel()
                    raise Stopped
            try:
                future.result()
                break
            except driver.WorkerLost as error:
                if not tries_left:
                    message = (
                        f"Workers keep dying as they load the policy or try the env ({error})."
                    )
                    raise driver.WorkerLost(message) from error
        spec = folder.spec()
        assert spec is not None
        return spec

    def _was_withdrawn(self, job_id: str) -> bool:
        """Another driver may have cancelled or finished it, so storage is asked now and then."""
        changed = self._board.changed
        if changed.is_set() or time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            changed.clear()
            self._checked_at = time.monotonic()
            with suppress(StorageError):
                self._survey()
        return job_id not in self._backlog


def _likely_shards(ticket: Ticket) -> int:
    return len(plan_shards(ticket.request.episodes, MOST_SIDE_BY_SIDE))
