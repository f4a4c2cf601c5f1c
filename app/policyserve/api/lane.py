"""The one way to a policy: the requests of one turn of the event loop, answered together.

Each protocol is a route, which reads requests into a batch and writes answers from its output.
Where requests cannot be read or computed together, each is tried alone, and only the faulty fail.
"""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from starlette.types import Scope

from policyserve.api import metrics, problems
from policyserve.api.batcher import Batcher, Computed
from policyserve.api.calls import Answer, Call, as_scope, refuse_all
from policyserve.errors import UnavailableError
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.wire.fields import Document


class Route(Protocol):
    """A request is whatever `decode` gives."""

    def decode(self, call: Call) -> tuple[Hashable, Any]:
        """A key that is equal for requests which may be read together, and the request."""

    def read(self, requests: Sequence[Any]) -> Batch | None:
        """Their rows, in turn and as many for each. Several may give None: read them singly."""

    def write(
        self,
        calls: Sequence[Call],
        requests: Sequence[Any],
        batch: Batch,
        output: PolicyOutput,
        row: int,
    ) -> list[Answer]:
        """An answer for each. Their part of the output starts at `row`."""

    def fields(self, request: Any) -> Document:
        """Its episodes, steps, agents, tags and split, as `/v1` names them."""


@dataclass(slots=True)
class _Group:
    route: Route
    calls: list[Call]
    requests: list[Any]
    arrived: float

    def part(self, start: int, stop: int) -> "_Group":
        return _Group(self.route, self.calls[start:stop], self.requests[start:stop], self.arrived)


class Lane:
    """
    Args:
        routes: By name, those that act.
        other_routes: Those that answer at once.
        log_refusal: Given if the policy keeps a decision log.
        watch: Is shown the fields of each request that is answered.
    """

    def __init__(
        self,
        routes: Mapping[str, Route],
        other_routes: Mapping[str, Callable[[Call], Answer]],
        batcher: Batcher,
        meter: metrics.Meter,
        log_refusal: Callable[[Document, Exception, str], None] | None = None,
        watch: Callable[[Document, Scope], None] | None = None,
    ) -> None:
        self.waiting = 0
        """The requests that it has taken and not yet answered."""
        self._routes, self._other_routes = routes, other_routes
        self._batcher, self._meter = batcher, meter
        self._log_refusal, self._watch = log_refusal, watch
        self._latency = meter.histogram(metrics.LATENCY)
        self._calls: list[Call] = []
        self._started: list[tuple[_Group, Batch, asyncio.Future[Computed]]] = []
        self._arrived = self._asked_at = perf_counter()
        self._request_seconds = 0.0

    def take(self, call: Call) -> None:
        if not self._calls:
            self._arrived = perf_counter()
            asyncio.get_running_loop().call_soon(self._turn)
        self._calls.append(call)
        self.waiting += 1

    def limit(self, most_waiting: float) -> None:
        self._batcher.most_waiting = most_waiting

    def mean_waiting(self) -> float:
        """Since this was last asked. A glance would miss requests that last one turn."""
        now = perf_counter()
        mean = self._request_seconds / (now - self._asked_at)
        self._request_seconds, self._asked_at = 0.0, now
        return mean

    def count(self, outcome: str, seconds: float, times: int = 1) -> None:
        """Action requests that have ended, as `ok` or with an error's code."""
        self._meter.count(metrics.REQUESTS, times, outcome=outcome)
        self._latency.observe(seconds, times)

    def _turn(self) -> None:
        calls, self._calls, arrived = self._calls, [], self._arrived
        groups: dict[tuple[Route, Hashable], _Group] = {}
        for call in calls:
            if (route := self._routes.get(call.head.route)) is None:
                self._answer_at_once(call, arrived)
                continue
            try:
                key, request = route.decode(call)
            except Exception as error:
                self._refuse(call, {}, error, arrived)
                continue
            if (group := groups.get((route, key))) is None:
                groups[route, key] = _Group(route, [call], [request], arrived)
            else:
                group.calls.append(call)
                group.requests.append(request)
        most = self._batcher.max_batch_size
        for group in groups.values():
            self._start_by(most, group)
        self._compute()

    def _answer_at_once(self, call: Call, arrived: float) -> None:
        self._release(1, arrived)
        try:
            answer = self._other_routes[call.head.route](call)
        except Exception as error:
            refuse_all([call], error)
        else:
            call.answer(*answer)

    def _start_by(self, most: int, group: _Group) -> None:
        if len(group.calls) <= most:
            self._start(group)
        else:
            for start in range(0, len(group.calls), most):
                self._start(group.part(start, start + most))

    def _start(self, group: _Group) -> None:
        calls, most_rows = group.calls, self._batcher.max_batch_size
        try:
            if (batch := group.route.read(group.requests)) is None:
                return self._start_by(1, group)
            rows = batch.size // len(calls)
            if batch.size > most_rows and len(calls) > 1:
                return self._start_by(max(1, most_rows // rows), group)
            if self._log_refusal:
                ids = [call.request_id.decode() for call in calls]
                batch.request_ids = ids if rows == 1 else [it for it in ids for _ in range(rows)]
            self._started.append((group, batch, self._batcher.compute(batch, len(calls))))
        except Exception as error:
            if len(calls) > 1:  # one may be faulty, or there may be room for some
                return self._start_by(1, group)
            self._refuse_group(group, error)
        return None

    def _compute(self) -> None:
        started, self._started = self._started, []
        self._batcher.run_now()
        for group, batch, future in started:
            if future.done():
                self._finish(group, batch, future)
            else:
                future.add_done_callback(partial(self._finish, group, batch))

    def _finish(self, group: _Group, batch: Batch, future: "asyncio.Future[Computed]") -> None:
        calls, route = group.calls, group.route
        try:
            answers = route.write(calls, group.requests, batch, *future.result())
            if self._watch:
                for call, request in zip(calls, group.requests, strict=True):
                    self._watch(route.fields(request), as_scope(call))
        except Exception as error:
            if len(calls) == 1 or isinstance(error, UnavailableError):
                self._refuse_group(group, error)
            else:
                self._start_by(1, group)
                self._compute()
            return
        self.count("ok", self._release(len(calls), group.arrived), len(calls))
        for call, (head, body) in zip(calls, answers, strict=True):
            call.answer(head, body)

    def _refuse_group(self, group: _Group, error: Exception) -> None:
        for call, request in zip(group.calls, group.requests, strict=True):
            self._refuse(call, group.route.fields(request), error, group.arrived)

    def _refuse(self, call: Call, fields: Document, error: Exception, arrived: float) -> None:
        problem = problems.report(error, as_scope(call))
        if self._log_refusal:
            self._log_refusal(fields, error, problem["request_id"])
        self.count(problem["code"], self._release(1, arrived))
        call.refuse(problem)

    def _release(self, count: int, arrived: float) -> float:
        """Gives the seconds that they waited."""
        seconds = perf_counter() - arrived
        self.waiting -= count
        self._request_seconds += seconds * count
        return seconds
