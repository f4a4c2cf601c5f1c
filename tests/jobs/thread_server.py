"""`/v1/jobs` with the real board, scheduler and worker, and threads in the place of Serve."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import policyserve
from api.toy_policies import serving
from policyserve.api.app import App
from policyserve.api.v1.job_routes import job_routes
from policyserve.checkpoints.sources import locate
from policyserve.jobs.queue.board import JobBoard
from policyserve.jobs.queue.scheduler import Scheduler
from policyserve.jobs.queue.tickets import ServedSource
from policyserve.jobs.queue.worker import JobWorker
from policyserve.storage import Location


class ThreadCrew:
    capacity = 1

    def __init__(self, root):
        self.worker, self.threads = JobWorker(root), ThreadPoolExecutor(1)
        self.closing = threading.Event()

    def prepare(self, job_id):
        return self.threads.submit(self.worker.prepare, job_id, self.closing.is_set)

    def play(self, job_id, shard):
        return self.threads.submit(self.worker.play, job_id, shard, self.closing.is_set)


def served_demo():
    version = policyserve.load("demo").version
    return ServedSource(
        location=str(locate("demo")), module_id="default_policy", options={}, version=version
    )


@contextmanager
def jobs_server(storage, envs, served):
    """Yields its URL."""
    root = Location.parse(storage)
    board, crew = JobBoard(root, envs, lambda: served), ThreadCrew(root)
    app = App("/v1/jobs", keys=[])
    app.include_router(job_routes(board))
    scheduler = Scheduler(board, crew)
    try:
        with serving(app) as url:
            yield url
    finally:
        scheduler.close()
        crew.closing.set()
        crew.threads.shutdown()
