"""One policy's Serve application: a deployment that is its own ingress, so no request hops."""

import logging
from contextlib import suppress
from functools import partial

import ray
from ray import serve
from starlette.types import ASGIApp

from policyserve.api import metrics
from policyserve.api.batcher import Batcher
from policyserve.api.v1.policy_routes import PolicyApp
from policyserve.errors import InputError, ServerError
from policyserve.serving.apps.replicas import REPLICA_OPTIONS, start_replica, without_routes
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.directory import Introduction
from policyserve.serving.metrics.reporting import start_reporting
from policyserve.serving.pinning import PinnedPolicy, pin
from policyserve.serving.threads import spread_over_cores

logger = logging.getLogger("policyserve")

_HUNG_AFTER_S = 120


def build(args: PolicyArgs) -> serve.Application:
    """Loads the policy first: if that fails no replica is touched, and the old ones go on."""
    deployment = serve.deployment(serve.ingress()(Policy), name="Policy", **REPLICA_OPTIONS)
    return deployment.bind(args, pin(args))


class Policy:
    async def __init__(self, args: PolicyArgs, pinned: PinnedPolicy) -> None:  # type: ignore[misc]
        start_replica()
        context = serve.get_replica_context()
        function = pinned.load(_choose_device(args.device), args.runtime)
        spread_over_cores(
            function, ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        )
        for note in function.notes:
            logger.warning(note)
        self._hung_after_s = max(_HUNG_AFTER_S, 2 * args.deadline_s)
        self._meter = start_reporting(policy=context.app_name)
        self._latency = self._meter.histogram(metrics.LATENCY)
        self._batcher = Batcher(
            function, self._meter, max_batch_size=args.max_batch_size, deadline_s=args.deadline_s
        )
        self._app = PolicyApp(
            context.app_name,
            function,
            self._batcher.compute,
            observe=self._observe,
            other_agents=getattr(pinned, "other_agents", ()),
            count_wrong_agents=partial(self._meter.count, metrics.WRONG_AGENT),
        )
        self._introduction = Introduction(
            context.replica_tag, self._app.policy_description, pinned.source
        )
        # A counter that first appears at 1 shows Prometheus no increase.
        for outcome in metrics.WATCHED_OUTCOMES:
            self._meter.count(metrics.REQUESTS, 0, outcome=outcome)
        self._meter.count(metrics.WRONG_AGENT, 0)
        self._meter.set(
            metrics.REPLICAS,
            1,
            version=function.version,
            runtime=function.network.runtime,
            device=function.network.device,
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return without_routes(self._app)

    async def introduce(self) -> Introduction:
        return self._introduction

    async def relay(self, body: bytes) -> bytes:
        return await self._app.relay(body)

    async def check_health(self) -> None:
        if self._batcher.stalled_s() > self._hung_after_s:
            raise ServerError(f"A forward pass has not ended in {self._hung_after_s:g} s.")

    async def __del__(self) -> None:
        with suppress(Exception):
            await self._meter.flush()

    def _observe(self, route: str, outcome: str, seconds: float) -> None:
        self._meter.count(metrics.REQUESTS, outcome=outcome)
        self._latency.observe(seconds)


def _choose_device(asked: str) -> str:
    """A replica that holds a GPU never falls back to the CPU: that would only look slow."""
    has_gpu = bool(ray.get_runtime_context().get_accelerator_ids().get("GPU"))
    if asked == "cuda" and not has_gpu:
        raise InputError(
            "device: cuda needs a share of a GPU. Set num_gpus in the deployment's "
            "ray_actor_options."
        )
    return "cuda" if has_gpu and asked != "cpu" else "cpu"
