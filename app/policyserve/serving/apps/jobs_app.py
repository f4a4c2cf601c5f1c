"""The jobs application: a driver that answers `/v1/jobs`, and workers that scale from zero."""

import asyncio
import contextvars
import os
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from policyserve.api.app import App
from policyserve.api.metrics import JOB_BACKLOG, JOB_BYTES, JOB_STEPS
from policyserve.api.v1.job_routes import job_routes
from policyserve.errors import PolicyServeError, summarize
from policyserve.jobs.queue.catalog import Catalog, Served
from policyserve.jobs.queue.job_queue import JobQueue
from policyserve.jobs.queue.scheduler import Scheduler
from policyserve.jobs.queue.schemas import ServedSource
from policyserve.jobs.queue.worker import JobWorker
from policyserve.jobs.run.shards import ShardReport
from policyserve.jobs.run.tasks import WorkerLost, as_value
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.checks import Checks
from policyserve.serving.apps.replicas import (
    REPLICA_OPTIONS,
    choose_device,
    start_replica,
    without_routes,
)
from policyserve.serving.arguments import JobsArgs
from policyserve.serving.directory import Directory
from policyserve.serving.metrics.reporting import ReportingMeter
from policyserve.serving.pinning import PinnedSource
from policyserve.storage import Location

_LOWEST_PRIORITY = 19
_LOADING_PATIENCE_S = 120


def build(args: JobsArgs) -> Any:
    most_workers = args.max_workers or max((os.cpu_count() or 1) - 1, 1)
    worker = serve.deployment(
        RolloutWorker,
        # A worker reserves nothing, so a policy replica never waits for what one holds.
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=1,
        autoscaling_config={
            "min_replicas": 0,
            "initial_replicas": 0,
            "max_replicas": most_workers,
            "target_ongoing_requests": 1,
            "metrics_interval_s": 1,
            "look_back_period_s": 3,
            "upscale_delay_s": 1,
            "downscale_delay_s": 15,
        },
        # Scaling down picks any replica, and lets it finish its shard for this long.
        graceful_shutdown_timeout_s=600,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config=REPLICA_OPTIONS["logging_config"],
    )
    driver = serve.deployment(serve.ingress()(RolloutDriver), **REPLICA_OPTIONS)
    return driver.bind(args, worker.bind(args), most_workers)


class RolloutWorker:
    def __init__(self, args: JobsArgs) -> None:
        # Without a GPU, cuda fails each job with its cause, where it would fail the replica unseen.
        device = choose_device(args.device) if args.device == "auto" else args.device
        self._directory = Directory()
        with_secrets = partial(
            Catalog(args.envs, scenarios=args.scenarios).with_secrets, self._served
        )
        self._worker = JobWorker(Location.parse(args.storage), device, with_secrets)

    async def work(self, method: str, *arguments: Any) -> Any:
        """What that method of JobWorker gives, or the error that it raises."""
        withdrawn, self._loop = threading.Event(), asyncio.get_running_loop()

        def run() -> Any:
            _yield_the_cpu()
            return getattr(self._worker, method)(*arguments, withdrawn.is_set)

        try:
            return await asyncio.to_thread(as_value, run)
        finally:
            withdrawn.set()

    def _served(self) -> Served:
        """After a restart, a job may resume before its policies have loaded."""
        deadline = time.monotonic() + _LOADING_PATIENCE_S
        while True:
            served = _served(self._directory, self._loop)
            if (served and None not in served.values()) or time.monotonic() > deadline:
                return served
            time.sleep(1)


class RolloutDriver:
    async def __init__(self, args: JobsArgs, workers: Any, most_workers: int) -> None:  # type: ignore[misc]
        start_replica()
        self._loop = asyncio.get_running_loop()
        self._meter = ReportingMeter()
        self._count(ShardReport(0, 0, None))
        catalog = Catalog(args.envs, args.baselines, args.scenarios, args.python)
        served = partial(_served, Directory(), self._loop)
        self._queue = JobQueue(Location.parse(args.storage), catalog, served)
        on_loop: Any = self._loop.call_soon_threadsafe
        self._scheduler = Scheduler(
            self._queue,
            # Twice the workers, so that each has a shard waiting and the autoscaler sees a backlog.
            partial(_ServeWorkers, workers, self._loop, 2 * most_workers),
            on_backlog=partial(on_loop, self._meter.set, JOB_BACKLOG),
            on_shard=partial(on_loop, self._count),
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = App("/v1/jobs")
        app.include_router(job_routes(self._queue))
        return without_routes(app)

    async def __del__(self) -> None:
        if hasattr(self, "_scheduler"):
            await asyncio.to_thread(self._scheduler.close)
            await self._meter.flush()

    def _count(self, report: ShardReport) -> None:
        self._meter.count(JOB_STEPS, report.steps)
        self._meter.count(JOB_BYTES, report.stored_bytes)


@dataclass
class _ServeWorkers:
    handle: Any
    loop: asyncio.AbstractEventLoop
    capacity: int
    job_id: str

    def prepare(self) -> Future[JobSpec]:
        return _start(self._call("prepare"), self.loop)

    def check(self) -> Future[Checks]:
        return _start(self._call("check"), self.loop)

    def play(self, shard: int) -> Future[ShardReport]:
        return _start(self._call("play", shard), self.loop)

    async def _call(self, method: str, *arguments: Any) -> Any:
        response = self.handle.work.remote(method, self.job_id, *arguments)
        try:
            answer = await response
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                response.cancel()
                raise
            raise WorkerLost("its request was cancelled") from error
        except Exception as error:
            raise WorkerLost(summarize(error)) from error
        if isinstance(answer, PolicyServeError):
            raise answer
        return answer


def _served(directory: Directory, loop: asyncio.AbstractEventLoop) -> Served:
    def stored(source: PinnedSource) -> ServedSource:
        return ServedSource(**{name: getattr(source, name) for name in ServedSource.model_fields})

    return {
        name: stored(entry.source) if entry.source else None
        for name, entry in _start(directory.policies(), loop).result().items()
    }


def _start(work: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> "Future[Any]":
    """Outside any request's context, which would cancel it when that request ends."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop)


def _yield_the_cpu() -> None:
    """On Linux this holds for the calling thread and those it starts; health checks stay prompt."""
    with suppress(AttributeError, OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
