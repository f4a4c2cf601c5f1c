"""Hand a job's missing shards to workers, try failed ones again, and finish the job."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from policyserve.errors import EnvError, JobError, PolicyServeError, summarize
from policyserve.jobs.planning import ATTEMPTS
from policyserve.jobs.report.page import Clips, render_report
from policyserve.jobs.report.results import Summary
from policyserve.jobs.report.summary import summarize_job
from policyserve.jobs.run.shards import MINARI_DATA, ShardReport
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import FAILURE, REPORT, SUMMARY, JobFolder
from policyserve.rollouts.envs.pool import EnvFault, Stopped

logger = logging.getLogger("policyserve")

MOST_LOSSES = 5
_POLL_S = 0.2


class WorkerLost(JobError):
    """A worker's process ended while it had a shard."""


class Workers(Protocol):
    capacity: int
    """How many shards may be out at once."""

    def submit(self, shard: int) -> "Future[ShardReport]": ...


def play_shards(
    folder: JobFolder,
    spec: JobSpec,
    shards: list[int],
    workers: Workers,
    on_shard: Callable[[int, ShardReport], None],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    waiting = deque(shards)
    running: dict[Future[ShardReport], int] = {}
    failures: Counter[tuple[int, bool]] = Counter()
    try:
        while waiting or running:
            if should_stop():
                raise Stopped
            while waiting and len(running) < workers.capacity:
                shard = waiting.popleft()
                running[workers.submit(shard)] = shard
            done = wait(running, _POLL_S, FIRST_COMPLETED).done
            # Successes first, so that they are stored even if the job then fails.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                shard = running.pop(future)
                try:
                    report = future.result()
                except (EnvFault, EnvError, WorkerLost) as error:
                    _count_failure(failures, spec, shard, error)
                    waiting.appendleft(shard)
                    continue
                if report.uncommitted is not None:
                    episode_table.commit_shard(folder, shard, report.uncommitted)
                on_shard(shard, report)
    finally:
        for future in running:
            future.cancel()


def missing_shards(folder: JobFolder, spec: JobSpec) -> list[int]:
    """Also takes back whatever an earlier run said of how the job ended."""
    sound = set(episode_table.sound_shards(folder, spec))
    missing = [shard for shard in range(len(spec.shards)) if shard not in sound]
    stale = {FAILURE, SUMMARY, REPORT} if missing else {FAILURE}
    for name in folder.names() & stale:
        folder.remove(name)
    return missing


def finish(
    folder: JobFolder, spec: JobSpec, film: Callable[[Summary], Clips] | None = None
) -> Summary:
    """The summary is written last, since it marks the job as succeeded."""
    summary = summarize_job(spec, episode_table.read_episodes(folder, spec), folder)
    if spec.minari is not None:
        totals = {"total_episodes": spec.episodes, "total_steps": summary["results"][0]["steps"]}
        folder.write_json(f"{MINARI_DATA}/metadata.json", spec.minari | totals)
    clips = film(summary) if film else {}
    folder.write(REPORT, render_report(spec, summary, clips).encode())
    folder.write_json(SUMMARY, summary)
    folder.sweep()
    return summary


def record_failure(folder: JobFolder, error: BaseException) -> None:
    code = error.code if isinstance(error, PolicyServeError) else PolicyServeError.code
    folder.write_json(FAILURE, {"code": code, "detail": summarize(error)})


def _count_failure(
    failures: Counter[tuple[int, bool]], spec: JobSpec, shard: int, error: PolicyServeError
) -> None:
    lost = isinstance(error, WorkerLost)
    failures[shard, lost] += 1
    message, count = str(error), failures[shard, lost]
    if lost:
        first, stop = (spec.seed + index for index in spec.shards[shard])
        message = f"A worker died while it played the seeds {first} to {stop - 1} ({error})."
    if count >= (MOST_LOSSES if lost else ATTEMPTS):
        raise JobError(f"{message} Gave up after {count} tries.") from error
    logger.warning("%s Trying again.", message)
