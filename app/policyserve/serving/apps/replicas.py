"""What replicas have in common: their defaults, logs, device and check of the bind."""

import json
import logging
import re
from typing import Any

import ray
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from policyserve.api.app import route_path
from policyserve.api.calls import INFER, FindTaker
from policyserve.api.front.install import put_in_front
from policyserve.api.v1.policy_routes import FindApp
from policyserve.errors import InputError
from policyserve.serving import ray_private
from policyserve.serving.arguments import POLICIES_PREFIX
from policyserve.serving.exposure import check_exposure
from policyserve.serving.hosting import MOST_ONGOING, MOST_QUEUED

REPLICA_OPTIONS: dict[str, Any] = {
    # Any number fit on one machine, and none on a head that offers no CPU.
    "ray_actor_options": {"num_cpus": 0.01},
    "max_ongoing_requests": MOST_ONGOING,
    # Requests that arrive in one turn of the event loop all count as queued.
    "max_queued_requests": MOST_QUEUED,
    "backpressure_config": {"status_code": 503, "retry_after_s": 1},
    # New replicas start before old ones stop. Serve's default is the reverse.
    "max_surge_percent": 100,
    "health_check_period_s": 3,  # also how soon a dead replica is missed
    "max_constructor_retry_count": 3,
    # At INFO, Serve builds an access log record for each request even if it then drops it.
    "logging_config": {"encoding": "JSON", "enable_access_log": False, "log_level": "WARNING"},
}
"""Defaults, which a config's `deployments` can override."""

_INFER = re.compile(r"/v2/models/([^/]+)/infer")


def start_replica(find_taker: FindTaker | None = None, find_app: FindApp | None = None) -> None:
    """`find_app` is for a policy's replica."""

    def adjust(config: uvicorn.Config) -> None:
        if find_app:
            if not config.loaded:
                config.load()
            config.loaded_app = _with_infer(config.loaded_app)
        put_in_front(config, find_taker, find_app or (lambda _: None))

    logger = logging.getLogger("policyserve")
    logger.handlers, logger.propagate = [_ToServeLog()], False
    logger.setLevel(logging.INFO)
    # `serve run` and KubeRay do not go through the launcher's own check.
    check_exposure(ray_private.http_host())
    if not ray_private.on_http_server(adjust):
        logger.warning("This Ray starts its HTTP server in a new way, so there is no fast lane.")


def choose_device(asked: str) -> str:
    """A replica that holds a GPU never falls back to the CPU: that would only look slow."""
    has_gpu = bool(ray.get_runtime_context().get_accelerator_ids().get("GPU"))
    if asked == "cuda" and not has_gpu:
        raise InputError(
            "device: cuda needs a share of a GPU. Set num_gpus in the deployment's "
            "ray_actor_options."
        )
    return "cuda" if has_gpu and asked != "cpu" else "cpu"


def without_routes(app: ASGIApp) -> ASGIApp:
    """Serve matches each request against a FastAPI's routes, only to label its own metrics."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await app(scope, receive, send)

    return call


def _with_infer(app: ASGIApp) -> ASGIApp:
    """HAProxy sends a policy its `/v2` requests, but Serve takes only paths under its prefix."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (infer := _INFER.fullmatch(route_path(scope))):
            path = f"{scope.get('root_path', '')}{POLICIES_PREFIX}{infer[1]}/{INFER}"
            scope = {**scope, "path": path, "raw_path": path.encode()}
        await app(scope, receive, send)

    return call


class _ToServeLog(logging.Handler):
    """Into the replica's rotated JSON log. A message that is a JSON object becomes its fields."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # Ray drops a record that has a field twice.
        fields: dict[str, Any] = {"event": vars(record).pop("event", "note")}
        if record.name == "policyserve.requests":
            fields = json.loads(message)
            record.msg, record.args = fields["event"], None
        record.ray_serve_extra_fields = fields
        logging.getLogger("ray.serve").handle(record)
