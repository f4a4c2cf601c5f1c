"""Every private Ray API that this layer uses."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.serve._private import constants
from ray.serve._private.api import serve_start
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client, _get_internal_replica_context
from ray.serve.schema import ServeDeploySchema

_KV_NAMESPACE = b"policyserve"


@dataclass(frozen=True)
class AppState:
    route_prefix: str | None
    status: str
    message: str
    replicas: frozenset[str]
    """The IDs of those that are running. They outlive a failed update."""
    target_version: str | None

    @property
    def failed(self) -> bool:
        return self.status == "DEPLOY_FAILED"

    @property
    def deleting(self) -> bool:
        return self.status == "DELETING"

    @property
    def serving(self) -> bool:
        """A running application with no replicas has scaled to zero, and wakes when called."""
        return bool(self.replicas) or self.status == "RUNNING"


def start_serve(config: dict[str, Any]) -> Any:
    """With a config's options, as `serve run FILE` does, unless it is running. Gives its client."""
    schema = ServeDeploySchema.model_validate(config)
    start = partial(
        serve_start,
        http_options=schema.http_options.model_dump(),
        proxy_location=schema.proxy_location,
        grpc_options=gRPCOptions(**schema.grpc_options.model_dump()),
        global_tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
    try:
        return start()
    except TimeoutError:  # Serve gives its proxies a fixed minute, but they go on starting
        return start()


def deploy(config: dict[str, Any]) -> None:
    """Does not wait."""
    start_serve(config).deploy_apps(ServeDeploySchema.model_validate(config))


def wait_for_routes() -> None:
    """Return once the proxies know of every replica that is running now."""
    client = _get_global_client()
    version = ray.get(client._controller.get_routing_config_version.remote())
    client.wait_for_proxies_serving(True, version)


def http_host() -> str:
    return str(_get_global_client().http_config.host)


def drain_s() -> float:
    """For how long a replica that has been told to stop still takes requests."""
    return float(constants.RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S)


def applications(timeout_s: float = 60) -> dict[str, AppState]:
    controller = _get_global_client()._controller
    # The details leave out an application's replicas while it is being rebuilt, and after a
    # build has failed, although they go on serving.
    details, running = ray.get(
        [controller.get_serve_instance_details.remote(), controller._all_running_replicas.remote()],
        timeout=timeout_s,
    )
    states = {}
    for name, app in details["applications"].items():
        deployments = list(app["deployments"].values())
        states[name] = AppState(
            route_prefix=app.get("route_prefix")
            or (app.get("deployed_app_config") or {}).get("route_prefix"),
            status=app["status"],
            message=next((d["message"] for d in deployments if d["message"]), app["message"]),
            replicas=frozenset(
                replica.replica_id.unique_id
                for deployment, replicas in running.items()
                if deployment.app_name == name
                for replica in replicas
            ),
            target_version=deployments[0].get("target_version") if deployments else None,
        )
    return states


async def close_handle(handle: Any) -> None:
    """Serve keeps each handle, with a task that reports its metrics, after its application goes."""
    cache = _get_global_client().handle_cache
    for key in [key for key, it in cache.items() if it.app_name == handle.app_name]:
        del cache[key]
    await handle.shutdown_async()


def silence_cluster_messages() -> None:
    """`log_to_driver=False` still lets the raylet's warnings through, onto standard output."""
    ray._private.worker._worker_logs_enabled = False


def stop_log_monitor() -> None:
    """It polls every log file, so as to send lines to a driver that we have told not to listen."""
    ray._private.worker._global_node.kill_log_monitor(check_alive=False)


def log_folder() -> str:
    return str(ray._private.worker._global_node.get_logs_dir_path())


def node_is_alive() -> bool:
    """For the process that started the cluster."""
    processes = ray._private.worker._global_node.all_processes
    return all(
        it.process.poll() is None for kind in ("gcs_server", "raylet") for it in processes[kind]
    )


def on_http_server(adjust: Callable[[Any], None]) -> bool:
    """Have this replica's uvicorn config adjusted before its server runs. False if Serve moved."""
    module: Any = import_module("ray.serve._private.replica")
    start = getattr(module, "start_asgi_http_server", None)
    if start is None:
        return False

    async def start_adjusted(*args: Any, **kwargs: Any) -> Any:
        started = await start(*args, **kwargs)
        try:
            config = started[1].config
        except (TypeError, IndexError, AttributeError):
            logging.getLogger("policyserve").warning("Serve's HTTP server is new: no fast lane.")
        else:
            adjust(config)
        return started

    module.start_asgi_http_server = start_adjusted
    return True


@dataclass(frozen=True)
class ReplicaState:
    """What Serve would apply to this replica's requests, and what it counts of them."""

    most_requests: float
    refusal: tuple[int, float | None]
    """The status and the Retry-After when it is full."""
    timeout_s: float | None
    access_log: bool
    tracing: bool
    proxy_callback: str | None
    own_thread: bool
    """Whether our code runs apart from the HTTP server's event loop."""
    listens: bool
    ongoing: int
    ongoing_metric: str
    """The name under which the autoscaler reads `ongoing`."""


def replica_state() -> ReplicaState:
    """Raises AttributeError or ImportError if Serve has moved any of it."""
    from ray.serve._private import common, constants, tracing_utils

    [actor] = ray._private.worker.global_worker.actors.values()
    replica = actor._replica_impl
    config, queued = replica._deployment_config, replica.max_queued_requests
    return ReplicaState(
        most_requests=math.inf if queued < 0 else replica.max_ongoing_requests + queued,
        refusal=(config.backpressure_config.status_code, config.backpressure_config.retry_after_s),
        timeout_s=_get_global_client().http_config.request_timeout_s,
        access_log=dict(config.logging_config or {}).get("enable_access_log", True),
        tracing=tracing_utils.is_tracing_enabled(),
        proxy_callback=constants.RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH,
        own_thread=replica._user_callable_wrapper._run_user_code_in_separate_thread,
        listens=constants.RAY_SERVE_ENABLE_DIRECT_INGRESS,
        ongoing=replica.get_num_ongoing_requests(),
        ongoing_metric=common.RUNNING_REQUESTS_KEY,
    )


def in_replica() -> bool:
    return _get_internal_replica_context() is not None


class ClusterStore:
    """Small values in the head's key-value store, which every Ray process can reach."""

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=_KV_NAMESPACE)

    def get(self, key: str) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE)
        return value

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(key, namespace=_KV_NAMESPACE)

    def list(self, prefix: str) -> list[str]:
        return [k.decode() for k in internal_kv._internal_kv_list(prefix, namespace=_KV_NAMESPACE)]
