"""Every policy and the gateway as one ASGI application: Ray Serve's part, for a single process."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from policyserve.api import metrics, problems
from policyserve.api.front.lane import Lane
from policyserve.api.gateway import build_gateway
from policyserve.api.metrics import Series
from policyserve.api.v1.descriptions import Description
from policyserve.api.v1.policy_routes import PolicyApp
from policyserve.errors import UnavailableError
from policyserve.serving.arguments import POLICIES_PREFIX
from policyserve.serving.hosting import HostedPolicy

Aliases = Mapping[str, Mapping[str, float]]

_DRAIN_POLL_S = 0.05


@dataclass(eq=False, slots=True)
class Seat:
    """A policy, and how many requests it has and may have at once."""

    policy: HostedPolicy
    most_requests: float = 0
    requests: int = 0

    @property
    def name(self) -> str:
        return str(self.policy.app.policy_description["id"])


class Site:
    """It is also the gateway's `Fleet`. Use it on one event loop."""

    def __init__(self) -> None:
        self._seats: dict[str, Seat] = {}
        self._aliases: Aliases = {}
        self._draining: dict[Seat, asyncio.Task[None]] = {}
        self._retired: dict[str, metrics.Samples] = {}
        """What the earlier versions of each served policy counted."""
        self.has_garbage = False
        """Set when a policy has drained."""
        self._gateway = build_gateway(self)

    async def switch(self, seats: Mapping[str, Seat], aliases: Aliases) -> None:
        """From the next request on. A policy that is left out finishes the requests that it has."""
        await self.retire(set(self._seats.values()) - set(seats.values()))
        self._seats, self._aliases = dict(sorted(seats.items())), aliases
        self._retired = {name: it for name, it in self._retired.items() if name in seats}

    async def retire(self, seats: Iterable[Seat]) -> None:
        """Close these policies once their requests are answered."""
        for seat in seats:
            self._draining[seat] = asyncio.create_task(self._drain(seat))

    async def close(self) -> None:
        await self.switch({}, {})
        await asyncio.gather(*self._draining.values())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        name = path.removeprefix(POLICIES_PREFIX).partition("/")[0]
        if (seat := self._seats.get(name)) is None:
            await self._gateway(scope, receive, send)
        elif seat.requests < seat.most_requests:
            seat.requests += 1
            try:
                await seat.policy.app(scope, receive, send)
            finally:
                seat.requests -= 1
        elif scope["type"] == "http":  # the door tells a stream that got no slot
            problem = problems.report(_full(name), scope)
            await problems.problem_response(problem, path)(scope, receive, send)

    def lane(self, policy_id: str) -> Lane | None:
        seat = self._seats.get(policy_id)
        return seat.policy.lane if seat else None

    def app(self, policy_id: str) -> PolicyApp | None:
        seat = self._seats.get(policy_id)
        return seat.policy.app if seat else None

    async def policies(self) -> dict[str, Description | None]:
        return {name: seat.policy.app.policy_description for name, seat in self._seats.items()}

    async def unready(self) -> list[str]:
        return [name for name, seat in self._seats.items() if seat.policy.is_hung()]

    def aliases(self) -> Aliases:
        return self._aliases

    async def metrics(self) -> str:
        return await metrics.render(self._samples())

    async def relay(self, policy_id: str, body: bytes) -> bytes:
        seat = self._seats.get(policy_id)
        if seat is None or seat.requests >= seat.most_requests:
            raise _full(policy_id)
        seat.requests += 1
        try:
            return await seat.policy.app.relay(body)
        finally:
            seat.requests -= 1

    def _samples(self) -> Iterator[tuple[Series, float]]:
        """Each policy is read at one moment, so an update during a scrape counts nothing twice."""
        health = metrics.Meter()
        for name in list(self._seats):
            if (seat := self._seats.get(name)) is None:
                continue
            health.set(metrics.READY, int(not seat.policy.is_hung()), policy=name)
            health.set(metrics.UPDATE_FAILED, 0, policy=name)  # one that fails is never applied
            totals = defaultdict(float, self._retired.get(name, {}))
            for version in (seat, *(it for it in self._draining if it.name == name)):
                for series, value in version.policy.meter.samples().items():
                    totals[series] += value
            yield from totals.items()
        health.set(metrics.UPDATE_FAILED, 0, policy="_gateway")
        yield from health.samples().items()

    async def _drain(self, seat: Seat) -> None:
        while seat.requests or seat.policy.lane.waiting:
            await asyncio.sleep(_DRAIN_POLL_S)
        await seat.policy.close()
        if seat.name in self._seats:
            retired = self._retired.setdefault(seat.name, defaultdict(float))
            for series, value in seat.policy.meter.samples().items():
                if metrics.FAMILIES[series[0]].kind != "gauge":
                    retired[series] += value
        del self._draining[seat]
        # Later, since until this task ends it holds the policy.
        asyncio.get_running_loop().call_soon(setattr, self, "has_garbage", True)


def _full(policy_id: str) -> UnavailableError:
    return UnavailableError(f"Policy {policy_id} is full. Try again shortly.")
