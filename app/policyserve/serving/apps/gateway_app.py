"""The gateway's Serve application: `api.fleet.Fleet`, answered from the cluster."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from policyserve.api import metrics
from policyserve.api.aliases import Aliases, mixes_spaces
from policyserve.api.calls import INFER, Outcome, Request
from policyserve.api.limits import Limits
from policyserve.api.v2.relay import Relay
from policyserve.errors import InputError, UnavailableError, summarize
from policyserve.process.tasks import start_task
from policyserve.serving.apps.replica_lane import ReplicaLane
from policyserve.serving.apps.replicas import REPLICA_OPTIONS, start_replica, without_routes
from policyserve.serving.arguments import POLICIES_PREFIX, GatewaySettings, PolicyArgs, parse
from policyserve.serving.directory import Directory
from policyserve.serving.gateway_routes import build_gateway
from policyserve.serving.metrics.reporting import ReportingMeter
from policyserve.serving.metrics.totals import Ledger
from policyserve.serving.ray_private import ClusterStore

logger = logging.getLogger("policyserve")

_WATCH_PERIOD_S = 10
_RELAY_TIMEOUT_S = 60


def build() -> serve.Application:
    ingress = serve.ingress()(Gateway)
    # With a default of its own, `reconfigure` also runs when a config drops its user_config.
    options: dict[str, Any] = REPLICA_OPTIONS | {"user_config": {"aliases": {}}}
    return serve.deployment(ingress, name="Gateway", **options).bind()


class Gateway:
    async def __init__(self) -> None:  # type: ignore[misc]
        self._relay = Relay(self, Limits())
        usual_deadline_s = PolicyArgs.model_fields["deadline_s"].default
        self._lane = ReplicaLane(lambda head: head.route == INFER, usual_deadline_s)
        start_replica(self._lane.find)
        self._directory = Directory()
        self._ledger = Ledger(ClusterStore())
        self._meter = ReportingMeter(ledger=False)
        self._wanted_aliases: Aliases | None = None
        self._aliases: Aliases = {}
        self._settings_refused = False
        self._watching = start_task(self._watch())
        self._lane.follow_settings(self._relay)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return without_routes(build_gateway(self, self._relay))

    async def check_health(self) -> None:
        self._lane.follow_settings(self._relay)  # Serve changes some with no word

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._lane.load()

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self._wanted_aliases = parse(GatewaySettings, user_config or {}, "user_config").aliases
            self._settings_refused = False
        except InputError as error:
            if self._wanted_aliases is None:
                raise
            # Raising would make Serve stop this replica, and no other could start.
            self._settings_refused = True
            logger.error("The aliases stay as they were. %s", error)

    async def policies(self) -> dict[str, dict[str, Any] | None]:
        entries = await self._directory.policies()
        return {name: it.description if it.ready else None for name, it in entries.items()}

    async def unready(self) -> list[str]:
        entries = await self._directory.policies()
        if not self._directory.applications:
            return ["Serve's controller"]
        unready = []
        for name, entry in entries.items():
            if entry.state.route_prefix != POLICIES_PREFIX + name:
                unready.append(f"{name} (its route_prefix must be {POLICIES_PREFIX}{name})")
            elif not entry.ready:
                unready.append(name)
        return unready

    def aliases(self) -> Aliases:
        """An alias keeps its old split until the policies of its new one are ready and alike."""
        ready = {name for name, entry in self._directory.entries.items() if entry.ready}

        def can_answer(weights: Mapping[str, float]) -> bool:
            all_ready = all(name in ready for name, weight in weights.items() if weight)
            return all_ready and not self._is_mixed(weights)

        def split(alias: str, new: Mapping[str, float]) -> Mapping[str, float]:
            old = self._aliases.get(alias)
            return old if old and old != new and can_answer(old) and not can_answer(new) else new

        wanted = self._wanted_aliases or {}
        self._aliases = {alias: split(alias, new) for alias, new in wanted.items()}
        return self._aliases

    async def metrics(self) -> str:
        await self._measure_health()
        totals = await asyncio.to_thread(self._ledger.totals, self._running_replicas())
        served = self._directory.entries
        current = (
            ((name, labels), value)
            for (name, labels), value in totals.items()
            if (policy := dict(labels).get("policy")) is None or policy in served
        )
        return await metrics.render(chain(current, self._meter.samples().items()))

    async def relay(self, policy_id: str, requests: Sequence[Request]) -> list[Outcome]:
        try:
            call = self._directory.entries[policy_id].call("relay", requests)
            outcomes: list[Outcome] = await asyncio.wait_for(call, _RELAY_TIMEOUT_S)
        except Exception as error:
            # The request's own log line has the stack, but no message, as that may quote input.
            raise UnavailableError(
                f"Policy {policy_id} is full or restarting ({type(error).__name__}). "
                "Try again shortly."
            ) from error
        return outcomes

    async def _watch(self) -> None:
        """Keeps the health gauges on the node's metrics port current, and the ledger small."""
        while True:
            try:
                await self._measure_health()
                self.aliases()
                if self._directory.applications and serve.get_replica_context().rank.rank == 0:
                    await asyncio.to_thread(self._ledger.retire, self._running_replicas())
            except Exception as error:
                logger.warning("Cannot reach the head: %s", summarize(error))
            await asyncio.sleep(_WATCH_PERIOD_S)

    async def _measure_health(self) -> None:
        entries = await self._directory.policies()
        self._meter.clear(metrics.READY)
        self._meter.clear(metrics.UPDATE_FAILED)
        for name, entry in entries.items():
            self._meter.set(metrics.READY, int(entry.ready), policy=name)
            self._meter.set(metrics.UPDATE_FAILED, int(entry.state.failed), policy=name)
        mixed = any(map(self._is_mixed, (self._wanted_aliases or {}).values()))
        refused = int(self._settings_refused or mixed)
        self._meter.set(metrics.UPDATE_FAILED, refused, policy="_gateway")

    def _is_mixed(self, weights: Mapping[str, float]) -> bool:
        entries = self._directory.entries
        return mixes_spaces(it.description for name, it in entries.items() if weights.get(name))

    def _running_replicas(self) -> set[str]:
        return {r for state in self._directory.applications.values() for r in state.replicas}
