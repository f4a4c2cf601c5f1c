"""Play shards as Ray tasks: on the cluster in use or at RAY_ADDRESS, or else on a new local one."""

import importlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import cloudpickle

from policyserve.envs.tune_private import Registry
from policyserve.errors import InputError, JobError, PolicyServeError, summarize
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.run.shards import ShardPlayer, ShardReport
from policyserve.jobs.run.shipping import user_code
from policyserve.jobs.run.tasks import WorkerLost, as_value
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.folder import JobFolder
from policyserve.process.signals import keeping_handlers

_LOCAL_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 256 * 2**20
"""Beyond the policies themselves: only they and small reports pass through it."""

_players: dict[str, ShardPlayer] = {}
"""In a worker's process, the player of the job that it last worked for."""


@contextmanager
def ray_workers(
    job: LoadedJob, spec: JobSpec, folder: JobFolder, count: int
) -> Iterator["_RayWorkers"]:
    try:
        parcel = cloudpickle.dumps((job, spec, folder))
    except Exception as error:
        raise InputError(
            f"The policy or the env factory cannot be sent to a worker ({summarize(error)}). "
            "Use --workers 1."
        ) from error
    with (
        _cluster(count, len(parcel)) as (ray, is_local),
        nullcontext() if is_local else user_code() as upload,
    ):
        yield _RayWorkers(ray, parcel, count, upload)


@contextmanager
def _cluster(cpus: int, parcel_bytes: int) -> Iterator[tuple[Any, bool]]:
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        for name, value in _LOCAL_DEFAULTS.items():
            os.environ.setdefault(name, value)
    import ray

    from policyserve.jobs.run.core_private import on_loopback

    if ray.is_initialized():
        yield ray, False
        return
    local = {
        "num_cpus": cpus,
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES + parcel_bytes,
        "_node_ip_address": "127.0.0.1",
    }
    # Ray moves what the caller has registered into the cluster, where it would be lost with it.
    registered = Registry.of_this_process()
    try:
        with keeping_handlers("SIGTERM"), nullcontext() if address else on_loopback():
            ray.init(
                address or "local", logging_level=logging.WARNING, **({} if address else local)
            )
    except Exception as error:
        raise JobError(
            f"Cannot {f'reach Ray at {address}' if address else 'start Ray'} "
            f"({summarize(error)}). Check RAY_ADDRESS, or use --workers 1."
        ) from error
    try:
        yield ray, not address
    finally:
        ray.shutdown()
        registered.restore()


class _RayWorkers:
    def __init__(
        self, ray: Any, parcel: bytes, capacity: int, upload: Callable[[], str] | None
    ) -> None:
        self.capacity = capacity
        self._ray, self._upload = ray, upload
        # The driver counts the tries, so that it can name the seeds when it gives up.
        self._task = ray.remote(num_cpus=1, max_retries=0)(_play_shard)
        place = _node(ray), os.getcwd(), [os.path.abspath(entry) for entry in sys.path]
        # Inside a list a reference stays one, so a worker fetches the job only once.
        self._job = uuid.uuid4().hex, [ray.put((place, parcel))]

    def play(self, shard: int) -> "Future[ShardReport]":
        task = self._task
        if self._upload is not None:
            theirs = self._ray.get_runtime_context().runtime_env.get("py_modules", [])
            task = task.options(runtime_env={"py_modules": [self._upload(), *theirs]})
        reference = task.remote(*self._job, shard)
        future: Future[ShardReport] = Future()

        def settle(task: "Future[Any]") -> None:
            with suppress(InvalidStateError):  # cancelled meanwhile
                if (lost := task.exception()) is not None:
                    future.set_exception(WorkerLost(summarize(lost)))
                elif isinstance(task.result(), PolicyServeError):
                    future.set_exception(task.result())
                else:
                    future.set_result(task.result())

        def withdraw(_: "Future[ShardReport]") -> None:
            if future.cancelled():
                self._ray.cancel(reference)

        reference.future().add_done_callback(settle)
        future.add_done_callback(withdraw)
        return future


def _play_shard(key: str, parcel: list[Any], shard: int) -> ShardReport | PolicyServeError:
    def play() -> ShardReport:
        if key not in _players:
            while _players:
                _players.popitem()[1].close()
            _players[key] = _unpack(parcel[0])
        return _players[key].play(shard)

    return as_value(play)


def _unpack(reference: Any) -> ShardPlayer:
    import ray

    (node, folder, search_path), parcel = ray.get(reference)
    if node == _node(ray):  # beside the driver the originals are used, with the files around them
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        os.chdir(folder)
        importlib.invalidate_caches()
    try:
        job, spec, job_folder = pickle.loads(parcel)
    except Exception as error:
        raise JobError(
            f"A worker cannot load the policy or the env ({summarize(error)}). Every node needs "
            "the packages that they import, and the same Python."
        ) from error
    return ShardPlayer(job, spec, job_folder)


def _node(ray: Any) -> str:
    """Under Ray Client the driver is on no node of the cluster."""
    return (
        "" if ray.util.client.ray.is_connected() else str(ray.get_runtime_context().get_node_id())
    )
