"""The fast lane: the requests of one turn of the event loop, read and answered together.

It uses the routes of the ordinary path, so answers and errors are the same. Where requests cannot
be read or computed together, each is tried alone, and only the faulty one fails.
"""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from starlette.types import Scope

from policyserve.api import bodies, metrics, problems
from policyserve.api.batcher import Answer, Batcher
from policyserve.api.v1.policy_routes import PolicyApp, Route
from policyserve.errors import UnavailableError
from policyserve.policy.batch import Batch
from policyserve.wire.fields import Document


@dataclass(frozen=True, slots=True)
class Head:
    """What a request says ahead of its body. Its key and its origin have been checked."""

    policy_id: str
    lane: "Lane"
    route: Route
    path: str
    length: int
    sends_msgpack: bool
    wants_msgpack: bool
    closes: bool
    request_id: bytes | None
    cors: bytes
    """The header lines that a web page needs in any answer."""
    answer: bytes
    """The status line, the content type and those lines, for a success."""


class Call(Protocol):
    head: Head
    body: bytes
    request_id: bytes

    def as_scope(self) -> Scope: ...
    def answer(self, body: bytes) -> None: ...
    def refuse(self, problem: dict[str, Any]) -> None: ...


@dataclass(slots=True)
class _Group:
    """One request, or several `act` requests that are alike."""

    calls: list[Call]
    requests: list[Document]
    arrived: float


class Lane:
    def __init__(self, app: PolicyApp, batcher: Batcher, meter: metrics.Meter) -> None:
        self.app = app
        self.waiting = 0
        """The requests that it has taken and not yet answered."""
        self.on_close: set[Callable[[], None]] = set()
        """Whoever keeps this lane adds a way to let go of it, so that its network is freed."""
        self._batcher = batcher
        self._meter = meter
        self._latency = meter.histogram(metrics.LATENCY)
        self._calls: list[Call] = []
        self._started: list[tuple[_Group, Batch, asyncio.Future[Answer]]] = []
        self._arrived = self._asked_at = perf_counter()
        self._request_seconds = 0.0

    def take(self, call: Call) -> None:
        if not self._calls:
            self._arrived = perf_counter()
            asyncio.get_running_loop().call_soon(self._turn)
        self._calls.append(call)
        self.waiting += 1

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()

    def mean_waiting(self) -> float:
        """Since this was last asked. A glance would miss requests that last one turn."""
        now = perf_counter()
        mean = self._request_seconds / (now - self._asked_at)
        self._request_seconds, self._asked_at = 0.0, now
        return mean

    def _turn(self) -> None:
        calls, self._calls, arrived = self._calls, [], self._arrived
        groups: dict[Hashable, _Group] = {}
        for call in calls:
            head = call.head
            try:
                request = bodies.decode(call.body, head.sends_msgpack, head.route.budget)
                kind = head.route, head.route.key(request)
            except Exception as error:
                self._refuse(call, {}, error, arrived)
                continue
            if (group := groups.get(kind)) is None:
                groups[kind] = _Group([call], [request], arrived)
                continue
            group.calls.append(call)
            group.requests.append(request)
            if len(group.calls) >= self._batcher.max_batch_size:
                self._start(groups.pop(kind))
        for group in groups.values():
            self._start(group)
        self._compute()

    def _start(self, group: _Group) -> None:
        calls, requests, app = group.calls, group.requests, self.app
        route = calls[0].head.route
        try:
            if route.write is None:
                answer = route.read(requests[0], calls[0].request_id.decode())
                body = bodies.encode(answer, calls[0].head.wants_msgpack)
                self._count(calls, None, group.arrived)
                return calls[0].answer(body)
            read = route.read(requests[0]) if len(calls) == 1 else route.read_many(requests)
            if read is None:
                return self._start_singly(group)
            if app.names_requests:
                rows = range(read.size // len(calls))
                ids = [call.request_id.decode() for call in calls]
                read.request_ids = [its_id for its_id in ids for _ in rows]
            self._started.append((group, read, self._batcher.compute(read, len(calls))))
        except Exception as error:
            if len(calls) > 1:  # there may be room for some of them
                return self._start_singly(group)
            self._refuse(calls[0], requests[0], error, group.arrived)
        return None

    def _start_singly(self, group: _Group) -> None:
        for call, request in zip(group.calls, group.requests, strict=True):
            self._start(_Group([call], [request], group.arrived))

    def _compute(self) -> None:
        started, self._started = self._started, []
        self._batcher.run_now()
        for group, batch, future in started:
            if future.done():
                self._finish(group, batch, future)
            else:
                future.add_done_callback(partial(self._finish, group, batch))

    def _finish(self, group: _Group, batch: Batch, future: "asyncio.Future[Answer]") -> None:
        calls, write = group.calls, group.calls[0].head.route.write
        assert write is not None
        try:
            answers = zip(calls, write(batch, *future.result()), strict=True)
            encoded = [bodies.encode(answer, call.head.wants_msgpack) for call, answer in answers]
            if watch := self.app.watch_agents:
                for call, request in zip(calls, group.requests, strict=True):
                    watch(request, call.as_scope())
        except Exception as error:
            if len(calls) == 1 or isinstance(error, UnavailableError):
                for call, request in zip(calls, group.requests, strict=True):
                    self._refuse(call, request, error, group.arrived)
            else:
                self._start_singly(group)
                self._compute()
            return
        self._count(calls, "ok", group.arrived)
        for call, body in zip(calls, encoded, strict=True):
            call.answer(body)

    def _refuse(self, call: Call, request: Document, error: Exception, arrived: float) -> None:
        problem = problems.report(error, scope := call.as_scope())
        if call.head.route.write:
            self.app.note_refusal(request, error, scope)
        self._count([call], problem["code"] if call.head.route.write else None, arrived)
        call.refuse(problem)

    def _count(self, calls: list[Call], outcome: str | None, arrived: float) -> None:
        seconds, count = perf_counter() - arrived, len(calls)
        self.waiting -= count
        self._request_seconds += seconds * count
        if outcome:
            self._meter.count(metrics.REQUESTS, count, outcome=outcome)
            self._latency.observe(seconds, count)


FindLane = Callable[[str], Lane | None]
"""By policy ID. It is asked at every request."""
