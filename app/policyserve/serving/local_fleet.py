"""Every policy and the gateway as one ASGI application: Ray Serve's part, for a single process."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from starlette.types import Receive, Scope, Send

from policyserve.api import metrics, problems
from policyserve.api.aliases import Aliases
from policyserve.api.calls import INFER, Head, Outcome, Request, Taker, ask
from policyserve.api.descriptions import Description
from policyserve.api.fleet import not_ready
from policyserve.api.limits import Limits
from policyserve.api.metrics import Series
from policyserve.api.v1.policy_routes import PolicyApp
from policyserve.api.v2.relay import Relay
from policyserve.errors import UnavailableError
from policyserve.serving.arguments import POLICIES_PREFIX
from policyserve.serving.gateway_routes import build_gateway
from policyserve.serving.hosting import HostedPolicy

_DRAIN_POLL_S = 0.05


class LocalFleet:
    """It is also the gateway's `Fleet`. Use it on one event loop."""

    def __init__(self) -> None:
        self._hosted: dict[str, HostedPolicy] = {}
        self._aliases: Aliases = {}
        self._draining: dict[HostedPolicy, asyncio.Task[None]] = {}
        self._retired: dict[str, metrics.Samples] = {}
        """What the earlier versions of each served policy counted."""
        self.has_garbage = False
        """Set when a policy has drained."""
        self._relay = Relay(self, Limits())
        self._gateway = build_gateway(self, self._relay)

    async def switch(self, hosted: Mapping[str, HostedPolicy], aliases: Aliases) -> None:
        """From the next request on. A policy that is left out finishes the requests that it has."""
        await self.retire(set(self._hosted.values()) - set(hosted.values()))
        self._hosted, self._aliases = dict(sorted(hosted.items())), aliases
        self._retired = {name: it for name, it in self._retired.items() if name in hosted}

    async def retire(self, hosted: Iterable[HostedPolicy]) -> None:
        """Close these policies once their requests are answered."""
        for policy in hosted:
            self._draining[policy] = asyncio.create_task(self._drain(policy))

    async def close(self) -> None:
        await self.switch({}, {})
        await asyncio.gather(*self._draining.values())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        name = path.removeprefix(POLICIES_PREFIX).partition("/")[0]
        if (policy := self._hosted.get(name)) is None:
            await self._gateway(scope, receive, send)
        elif policy.requests < policy.batcher.most_waiting:
            policy.requests += 1
            try:
                await policy.app(scope, receive, send)
            finally:
                policy.requests -= 1
        elif scope["type"] == "http":  # BufferingMiddleware tells a stream that got no slot
            full = UnavailableError(f"Policy {name} is full. Try again shortly.")
            problem = problems.report(full, scope)
            await problems.problem_response(problem, path)(scope, receive, send)

    def taker(self, head: Head) -> Taker | None:
        if policy := self._hosted.get(head.name):
            return policy.lane
        return self._relay if head.route == INFER else None

    def app(self, policy_id: str) -> PolicyApp | None:
        policy = self._hosted.get(policy_id)
        return policy.app if policy else None

    async def policies(self) -> dict[str, Description | None]:
        return {name: policy.app.policy_description for name, policy in self._hosted.items()}

    async def unready(self) -> list[str]:
        return [name for name, policy in self._hosted.items() if policy.is_hung()]

    def aliases(self) -> Aliases:
        return self._aliases

    async def metrics(self) -> str:
        return await metrics.render(self._samples())

    async def relay(self, policy_id: str, requests: Sequence[Request]) -> list[Outcome]:
        if (policy := self._hosted.get(policy_id)) is None:
            raise not_ready(policy_id)
        return await ask(policy.lane, requests)

    def _samples(self) -> Iterator[tuple[Series, float]]:
        """Each policy is read at one moment, so an update during a scrape counts nothing twice."""
        health = metrics.Meter()
        for name in list(self._hosted):
            if (policy := self._hosted.get(name)) is None:
                continue
            health.set(metrics.READY, int(not policy.is_hung()), policy=name)
            health.set(metrics.UPDATE_FAILED, 0, policy=name)  # one that fails is never applied
            totals = defaultdict(float, self._retired.get(name, {}))
            for version in (policy, *(it for it in self._draining if it.id == name)):
                for series, value in version.meter.samples().items():
                    totals[series] += value
            yield from totals.items()
        health.set(metrics.UPDATE_FAILED, 0, policy="_gateway")
        yield from health.samples().items()

    async def _drain(self, policy: HostedPolicy) -> None:
        while policy.requests or policy.lane.waiting:
            await asyncio.sleep(_DRAIN_POLL_S)
        await policy.close()
        if policy.id in self._hosted:
            retired = self._retired.setdefault(policy.id, defaultdict(float))
            for series, value in policy.meter.samples().items():
                if metrics.FAMILIES[series[0]].kind != "gauge":
                    retired[series] += value
        del self._draining[policy]
        # Later, since until this task ends it holds the policy.
        asyncio.get_running_loop().call_soon(setattr, self, "has_garbage", True)
