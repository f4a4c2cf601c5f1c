"""`/v1/jobs` with the real queue, scheduler and worker, and threads in the place of Serve."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import policyserve
from api.toy_policies import serving
from policyserve.api.app import App
from policyserve.api.v1.job_routes import job_routes
from policyserve.checkpoints.sources import locate
from policyserve.jobs.queue.catalog import Catalog
from policyserve.jobs.queue.job_queue import JobQueue
from policyserve.jobs.queue.scheduler import Scheduler
from policyserve.jobs.queue.schemas import ServedSource
from policyserve.jobs.queue.worker import JobWorker
from policyserve.storage import Location


class ThreadWorkers:
    def __init__(self, root, device, *more):
        self.worker, self.threads = JobWorker(root, device, *more), ThreadPoolExecutor(1)
        self.closing = threading.Event()

    def __call__(self, job_id):
        def submit(method, *arguments):
            return self.threads.submit(method, job_id, *arguments, self.closing.is_set)

        prepare, play = partial(submit, self.worker.prepare), partial(submit, self.worker.play)
        return SimpleNamespace(
            capacity=1, prepare=prepare, check=partial(submit, self.worker.check), play=play
        )


def served_demo():
    version = policyserve.load("demo").version
    return ServedSource(
        location=str(locate("demo")), module_id="default_policy", options={}, version=version
    )


@contextmanager
def jobs_server(storage, envs, served, device="cpu", **named):
    """Yields its URL."""
    root = Location.parse(storage)
    catalog = Catalog(envs, **named)
    queue = JobQueue(root, catalog, lambda: served)
    workers = ThreadWorkers(root, device, partial(catalog.with_secrets, lambda: served))
    app = App("/v1/jobs", keys=[])
    app.include_router(job_routes(queue))
    scheduler = Scheduler(queue, workers)
    try:
        with serving(app) as url:
            yield url
    finally:
        scheduler.close()
        workers.closing.set()
        workers.threads.shutdown()
