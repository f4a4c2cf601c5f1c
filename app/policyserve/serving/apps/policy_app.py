"""One policy's Serve application: a deployment that is its own ingress, so no request hops."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import ray
from ray import serve
from starlette.types import ASGIApp

from policyserve.api.calls import Outcome, Request, ask
from policyserve.errors import ServerError
from policyserve.serving import ray_private
from policyserve.serving.apps.replica_lane import ReplicaLane
from policyserve.serving.apps.replicas import (
    REPLICA_OPTIONS,
    choose_device,
    start_replica,
    without_routes,
)
from policyserve.serving.arguments import POLICIES_PREFIX, PolicyArgs
from policyserve.serving.directory import ReplicaInfo
from policyserve.serving.hosting import HostedPolicy
from policyserve.serving.logs import check_log
from policyserve.serving.metrics.reporting import ReportingMeter
from policyserve.serving.pinning import PinnedPolicy, is_cached, pin

logger = logging.getLogger("policyserve")

_RESCUE_S = 10


def build(args: PolicyArgs) -> serve.Application:
    """Loads the policy first: if that fails no replica is touched, and the old ones go on."""
    options = dict(REPLICA_OPTIONS)
    if args.log:
        _check_log_once(args.log)
        options["graceful_shutdown_timeout_s"] = _stop_with_a_log_s(args)
    deployment = serve.deployment(serve.ingress()(Policy), name="Policy", **options)
    # What the launcher has left on this machine need not be copied through Serve's controller.
    return deployment.bind(args, None if is_cached(args) else pin(args))


def _stop_with_a_log_s(args: PolicyArgs) -> float:
    """By default Serve kills a replica 5 s after its drain, whether or not its log is stored."""
    from policyserve.decisions.outbox import longest_stop_s

    return ray_private.drain_s() + args.deadline_s + longest_stop_s() + _RESCUE_S


def _check_log_once(uri: str) -> None:
    """An outage of a log that the cluster has accepted before must hold up no rollback."""
    if not ray.is_initialized():
        return
    store, key = ray_private.ClusterStore(), f"accepted-log/{sha256(uri.encode()).hexdigest()}"
    if store.get(key) is None:
        apps = ray_private.applications().values() if serve.status().applications else ()
        running = (app.route_prefix or "" for app in apps if app.replicas)
        check_log(uri, is_update=any(route.startswith(POLICIES_PREFIX) for route in running))
        store.put(key, b"yes")


class Policy:
    async def __init__(self, args: PolicyArgs, pinned: PinnedPolicy | None) -> None:  # type: ignore[misc]
        pinned = pinned or pin(args)
        context = serve.get_replica_context()
        self._lane = ReplicaLane(lambda head: head.name == context.app_name, args.deadline_s)
        start_replica(self._lane.find, lambda _: self._policy.app)
        for note in pinned.notes:
            logger.warning(note)
        self._meter = ReportingMeter(policy=context.app_name)
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        self._policy = HostedPolicy(
            context.app_name, args, pinned, self._meter, choose_device(args.device), cpus
        )
        self._lane.follow_settings(self._policy.lane)
        self._info = ReplicaInfo(
            context.replica_tag, self._policy.app.policy_description, pinned.source
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return without_routes(self._policy.app)

    async def describe(self) -> ReplicaInfo:
        return self._info

    async def relay(self, requests: Sequence[Request]) -> list[Outcome]:
        """For the gateway, which has checked their keys."""
        return await ask(self._policy.lane, requests)

    async def check_health(self) -> None:
        if self._policy.is_hung():
            raise ServerError(f"A forward pass has not ended in {self._policy.hung_after_s:g} s.")
        self._lane.follow_settings(self._policy.lane)  # Serve changes some with no word

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._lane.load()

    async def __del__(self) -> None:
        with suppress(Exception):
            await self._policy.close()
        with suppress(Exception):
            await self._meter.flush()
