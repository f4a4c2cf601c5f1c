"""Hand a job's missing shards to workers, try failed ones again, and finish the job."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from policyserve.errors import EnvError, JobError, PolicyServeError, summarize
from policyserve.jobs.planning import ATTEMPTS
from policyserve.jobs.report.page import Clips, render_report
from policyserve.jobs.report.results import Summary
from policyserve.jobs.report.summary import summarize_job
from policyserve.jobs.run.shards import MINARI_DATA, STORED_BY_ANOTHER, ShardReport
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import FAILURE, REPORT, SUMMARY, DamagedError, JobFolder
from policyserve.rollouts.envs.pool import EnvFault, Stopped

logger = logging.getLogger("policyserve")

T = TypeVar("T")

MOST_LOSSES = 5
_MINARI_TOTALS = f"{MINARI_DATA}/metadata.json"
_POLL_S = 0.2


class WorkerLost(JobError):
    """A worker's process ended while it had a shard."""


class Workers(Protocol):
    capacity: int
    """How many shards may be out at once."""

    def submit(self, shard: int) -> "Future[ShardReport]": ...


def as_value(work: Callable[[], T]) -> T | PolicyServeError:
    """A worker returns its errors, so that whatever Ray raises means a lost worker."""
    try:
        return work()
    except PolicyServeError as error:
        return error
    except Exception as error:
        return JobError(f"A worker failed: {summarize(error)}")


def run_tasks(
    tasks: Iterable[int],
    submit: "Callable[[int], Future[T]]",
    capacity: int,
    on_result: Callable[[int, T], None],
    on_error: Callable[[int, PolicyServeError], None],
    should_stop: Callable[[], bool],
) -> None:
    """A task that fails is submitted again, unless `on_error` raises."""
    waiting = deque(tasks)
    running: dict[Future[T], int] = {}
    try:
        while waiting or running:
            if should_stop():
                raise Stopped
            while waiting and len(running) < capacity:
                task = waiting.popleft()
                running[submit(task)] = task
            done = wait(running, _POLL_S, FIRST_COMPLETED).done
            # Successes first, so that they are stored even if the job then fails.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                task = running.pop(future)
                try:
                    result = future.result()
                except (EnvFault, EnvError, WorkerLost) as error:
                    on_error(task, error)
                    waiting.appendleft(task)
                else:
                    on_result(task, result)
    finally:
        for future in running:
            future.cancel()


def play_shards(
    folder: JobFolder,
    spec: JobSpec,
    shards: list[int],
    workers: Workers,
    on_shard: Callable[[int, ShardReport], None],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Returns only once storage shows every shard of the job, whatever the workers reported."""
    failures: Counter[tuple[int, bool]] = Counter()

    def store(shard: int, report: ShardReport) -> None:
        if report.uncommitted is not None:
            if episode_table.is_stored(folder, spec, shard):
                report = STORED_BY_ANOTHER
            else:
                episode_table.commit_shard(folder, shard, report.uncommitted)
        on_shard(shard, report)

    def count(shard: int, error: PolicyServeError) -> None:
        _count_failure(failures, spec, shard, error)

    while shards:
        run_tasks(shards, workers.submit, workers.capacity, store, count, should_stop)
        shards = missing_shards(folder, spec)
        for shard in shards:
            count(shard, JobError(f"{folder} does not hold shard {shard} as it was written."))


def missing_shards(folder: JobFolder, spec: JobSpec) -> list[int]:
    """Also takes back whatever an earlier run said of how the job ended."""
    sound = set(episode_table.sound_shards(folder, spec))
    missing = [shard for shard in range(len(spec.shards)) if shard not in sound]
    names = folder.names()
    finished = SUMMARY in names and not missing and _has_its_totals(folder, spec)
    for name in names & ({FAILURE} if finished else {FAILURE, SUMMARY}):
        folder.remove(name)
    if missing and REPORT in names:
        folder.remove(REPORT)
    return missing


def finish(
    folder: JobFolder, spec: JobSpec, film: Callable[[Summary], Clips] | None = None
) -> Summary:
    """The summary is written last, since it marks the job as succeeded."""
    summary = summarize_job(spec, episode_table.read_episodes(folder, spec), folder)
    if spec.minari is not None:
        totals = {"total_episodes": spec.episodes, "total_steps": summary["results"][0]["steps"]}
        folder.write_json(_MINARI_TOTALS, spec.minari | totals)
    clips = film(summary) if film else {}
    folder.write(REPORT, render_report(spec, summary, clips).encode(errors="replace"))
    folder.write_json(SUMMARY, summary)
    folder.sweep()
    return summary


def describe_failure(error: BaseException) -> dict[str, Any]:
    code = error.code if isinstance(error, PolicyServeError) else PolicyServeError.code
    return {"code": code, "detail": summarize(error)}


def record_failure(folder: JobFolder, error: BaseException) -> None:
    folder.write_json(FAILURE, describe_failure(error))


def _has_its_totals(folder: JobFolder, spec: JobSpec) -> bool:
    """Whether what `finish` wrote can still be read."""
    with suppress(DamagedError):
        names = [SUMMARY] if spec.minari is None else [SUMMARY, _MINARI_TOTALS]
        return all(len(folder.read_json(name) or {}) > 1 for name in names)
    return False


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
