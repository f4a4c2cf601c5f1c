"""Take a job from its plan to its summary, on whichever workers it is given."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from policyserve.errors import CheckError, EnvError, JobError, PolicyServeError, summarize
from policyserve.jobs.report.page import Clips, render_report
from policyserve.jobs.report.results import Summary
from policyserve.jobs.report.summary import summarize_job
from policyserve.jobs.run import migrations
from policyserve.jobs.run.shards import MINARI_DATA, STORED_BY_ANOTHER, ShardReport
from policyserve.jobs.run.tasks import Tries, WorkerLost, run_tasks
from policyserve.jobs.settings import Gate
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.checks import Checks, write_checks
from policyserve.jobs.store.folder import FAILURE, REPORT, SUMMARY, DamagedError, JobFolder
from policyserve.rollouts.envs.pool import EnvFault
from policyserve.rollouts.traces import Trace

_MINARI_TOTALS = f"{MINARI_DATA}/metadata.json"


class Workers(Protocol):
    """This process, Ray tasks or a server's replicas. Cancelling a future withdraws its work."""

    capacity: int
    """How many shards may be out at once."""

    def play(self, shard: int) -> Future[ShardReport]: ...


def prepare(
    submit: Callable[[], Future[JobSpec]], should_stop: Callable[[], bool] = lambda: False
) -> JobSpec:
    """`submit` has the env probed and the spec written."""
    specs: dict[int, JobSpec] = {}
    tries = Tries(lambda _: "loaded the policy or tried the env")
    run_tasks([0], lambda _: submit(), 1, specs.__setitem__, tries, should_stop)
    return specs[0]


@contextmanager
def checking(
    folder: JobFolder,
    spec: JobSpec,
    submit: Callable[[], Future[Checks]],
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[Callable[[], None]]:
    """Checks the job while the block plays it. The function raises once the check has failed."""
    pending = [submit()]

    def wait() -> None:
        def store(_: int, checks: Checks) -> None:
            write_checks(folder, checks)

        if pending:
            tries = Tries(lambda _: "checked the job against RLlib")
            run_tasks(
                [0], lambda _: pending.pop() if pending else submit(), 1, store, tries, should_stop
            )

    try:
        if spec.side_by_side == 1:  # a second env might disturb the job's, or fail beside it
            wait()
        yield lambda: wait() if pending and pending[0].done() else None
        wait()
    except CheckError:
        for name in folder.names() & {SUMMARY, REPORT}:  # of a run with --no-check
            folder.remove(name)
        raise
    finally:
        for future in pending:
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

    def store(shard: int, report: ShardReport) -> None:
        if (rows := report.uncommitted) is not None:
            if episode_table.is_stored(folder, spec, shard):
                report = STORED_BY_ANOTHER
            else:
                episode_table.commit_shard(folder, shard, rows)
        on_shard(shard, report)

    def doing(shard: int) -> str:
        first, stop = (spec.seed + index for index in spec.shards[shard])
        return f"played the seeds {first} to {stop - 1}"

    # The probe has shown that the env can be made, so here that too may go better next time.
    tries = Tries(doing, (EnvFault, EnvError, WorkerLost))
    while shards:
        run_tasks(
            shards, workers.play, spec.most_workers or workers.capacity, store, tries, should_stop
        )
        shards = missing_shards(folder, spec)
        for shard in shards:
            tries.count(shard, JobError(f"{folder} does not hold shard {shard} as it was written."))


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


def conclude(
    folder: JobFolder, spec: JobSpec, gate: Gate | None
) -> tuple[Summary, list[Trace | None]]:
    episodes = episode_table.read_episodes(folder, spec)
    episodes = episodes._replace(env_codes=migrations.distinct_env_codes(episodes.env_codes))
    checks = migrations.checks_of(folder, spec)
    return summarize_job(spec, episodes, checks, folder, gate), episodes.traces


def finish(
    folder: JobFolder,
    spec: JobSpec,
    gate: Gate | None,
    film: Callable[[Summary], Clips] | None = None,
) -> Summary:
    """The summary is written last, since it marks the job as succeeded."""
    summary, traces = conclude(folder, spec, gate)
    if spec.minari is not None:
        totals = {"total_episodes": spec.episodes, "total_steps": summary["results"][0]["steps"]}
        folder.write_json(_MINARI_TOTALS, spec.minari | totals)
    clips = film(summary) if film else {}
    folder.write(REPORT, render_report(spec, summary, traces, clips).encode(errors="replace"))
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
