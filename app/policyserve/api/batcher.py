"""Dynamic batching with no wait: whatever arrived during one forward pass is the next batch.

`serve.batch` does the same, but starts three tasks and records six metrics a batch, which costs
more than a small network's forward pass.
"""

import asyncio
import contextvars
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, takewhile
from time import perf_counter

import numpy as np

from policyserve.api import metrics
from policyserve.errors import UnavailableError
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.guards import KINDS

Computed = tuple[PolicyOutput, int]
"""A joined batch's output, and the row at which one request's part of it starts."""

_INLINE_LIMIT_S = 0.002  # a shorter pass costs less than moving it to a thread
_STALL_S = 0.1
_STALL_PENALTY_S = 10.0
_WARM_UP_ROWS = 16


@dataclass(slots=True, eq=False)
class _Request:
    batch: Batch
    answer: "asyncio.Future[Computed]"
    arrived: float
    callers: int


class _Queue:
    """Requests in order of arrival, and by kind, so that a batch is found without a search."""

    def __init__(self) -> None:
        self.rows = 0
        self._kinds: OrderedDict[_Request, Hashable] = OrderedDict()
        self._by_kind: dict[Hashable, deque[_Request]] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def append(self, request: _Request) -> None:
        kind = self._kinds[request] = request.batch.kind
        self._by_kind.setdefault(kind, deque()).append(request)
        self.rows += request.batch.size

    def oldest(self) -> _Request:
        return next(iter(self._kinds))

    def oldest_like(self, request: _Request) -> _Request | None:
        alike = self._by_kind.get(request.batch.kind)
        return alike[0] if alike else None

    def remove(self, request: _Request) -> None:
        """It must be the oldest of its kind."""
        kind = self._kinds.pop(request)
        self._by_kind[kind].popleft()
        if not self._by_kind[kind]:
            del self._by_kind[kind]
        self.rows -= request.batch.size


@dataclass(slots=True)
class _Pass:
    result: PolicyOutput | Exception
    seconds: float
    out_of_range: int = 0


def best_time(function: PolicyFunction, rows: int, clock: Callable[[], float]) -> float:
    """The quickest of three passes over made-up rows."""
    batch, times = function.example_batch(rows), []
    for _ in range(3):
        start = clock()
        function(batch)
        times.append(clock() - start)
    return min(times)


class Batcher:
    """Runs one forward pass at a time. Making one warms the policy up."""

    def __init__(
        self,
        function: PolicyFunction,
        meter: metrics.Meter,
        *,
        max_batch_size: int,
        deadline_s: float,
        decide: Callable[[Batch], PolicyOutput] | None = None,
    ) -> None:
        """`decide` stands in for the function on real traffic, so as to log it."""
        self.max_batch_size = max_batch_size
        self.most_waiting = math.inf
        """How many callers may wait for an action at once."""
        self._function = function
        self._decide = decide or function
        self._meter = meter
        self._waiting = 0
        self._deadline_s = deadline_s
        self._queue = _Queue()
        self._row_s = 0.0  # what a row costs in a full batch; known only while there is a backlog
        self._pass_s = math.inf  # what the last one took
        self._scheduled: asyncio.Handle | None = None
        self._thread = ThreadPoolExecutor(1, "forward")
        self._context = contextvars.Context()  # a batch belongs to no one request
        self._waits = meter.histogram(metrics.QUEUE_WAIT)
        self._times = meter.histogram(metrics.FORWARD)
        self._sizes = meter.histogram(metrics.BATCH_SIZE)
        meter.count(metrics.OBSERVATIONS, 0)
        meter.count(metrics.OUT_OF_RANGE, 0)
        for kind in KINDS if function.guards else ():
            meter.count(metrics.INTERVENTIONS, 0, guard=kind)
        self._inline_rows = self._thread.submit(self._warm_up).result()
        self._inline_from = 0.0
        self._pass_started = self._backlog_since = math.inf
        self._task: asyncio.Task[None] | None = None  # the loop keeps only a weak reference

    def compute(self, batch: Batch, callers: int = 1) -> "asyncio.Future[Computed]":
        """Raises UnavailableError at once if it is full, or the wait would be half the deadline."""
        now = perf_counter()
        is_slow = self._queue and self._expected_wait(now) > self._deadline_s / 2
        if is_slow or self._waiting + callers > self.most_waiting:
            raise UnavailableError("This policy is past its capacity. Try again shortly.")
        answer: asyncio.Future[Computed] = asyncio.get_running_loop().create_future()
        self._queue.append(_Request(batch, answer, now, callers))
        self._waiting += callers
        self._schedule()
        return answer

    def run_now(self) -> None:
        """Start the next pass now, and not at the event loop's next turn."""
        if self._scheduled is not None:
            self._scheduled.cancel()
            self._next_pass()

    def stalled_s(self) -> float:
        """For how long the forward pass now in the thread has been running."""
        return max(0.0, perf_counter() - self._pass_started)

    def _schedule(self) -> None:
        if self._scheduled is None and self._task is None:
            loop = asyncio.get_running_loop()
            self._scheduled = loop.call_soon(self._next_pass, context=self._context)

    def _expected_wait(self, now: float) -> float:
        return max(now - self._queue.oldest().arrived, self._queue.rows * self._row_s)

    def _warm_up(self) -> float:
        """The most rows that are quick enough to run on the event loop."""
        one, many = (best_time(self._function, rows, perf_counter) for rows in (1, _WARM_UP_ROWS))
        if self._function.network.device != "cpu" or one > _INLINE_LIMIT_S:
            return 0
        per_row = max((many - one) / (_WARM_UP_ROWS - 1), 1e-6)
        return 1 + (_INLINE_LIMIT_S - one) / per_row

    def _next_pass(self) -> None:
        """A backlog gets as much of the event loop as all else took since its last turn.

        With one pass a turn, refusing new callers would leave no time for those who wait.
        """
        self._scheduled, now = None, perf_counter()
        share_s = min(max(now - self._backlog_since, _INLINE_LIMIT_S), _STALL_S)
        ends, self._backlog_since = now + share_s, math.inf
        while requests := self._take():
            rows = sum(request.batch.size for request in requests)
            if rows > self._inline_rows or perf_counter() <= self._inline_from:
                more = (self._take() for _ in range(int(share_s / self._pass_s) - 1))
                work = self._passes_in_thread([requests, *takewhile(bool, more)])
                self._task = asyncio.create_task(work, context=self._context)
                return
            passes = self._forward(requests)
            if sum(one.seconds for one in passes) > _STALL_S:  # a user's module can be erratic
                self._inline_from = perf_counter() + _STALL_PENALTY_S
            self._answer(requests, passes)
            if not self._queue:
                return
            if (now := perf_counter()) > ends:
                self._backlog_since = now
                self._schedule()
                return

    async def _passes_in_thread(self, batches: list[list[_Request]]) -> None:
        def forward() -> tuple[list[list[_Pass]], float]:
            return [self._forward(requests) for requests in batches], perf_counter()

        self._pass_started = perf_counter()
        work = asyncio.get_running_loop().run_in_executor(self._thread, forward)
        # The deadline holds even while a pass takes long, or never ends.
        while not (await asyncio.wait([work], timeout=self._deadline_s / 10))[0]:
            now = perf_counter()
            for request in chain(*batches):
                self._is_over(request, now)
            self._drop_ended(now)
        self._pass_started, self._task = math.inf, None
        results, ended = work.result()
        for requests, passes in zip(batches, results, strict=True):
            self._answer(requests, passes)
        if self._queue:
            self._backlog_since = ended
            self._schedule()

    def _take(self) -> list[_Request]:
        """The oldest request, and the others of its kind that fit. One is never split."""
        now, rows = perf_counter(), 0
        taken: list[_Request] = []
        self._drop_ended(now)
        request = self._queue.oldest() if self._queue else None
        while request and not (taken and rows + request.batch.size > self.max_batch_size):
            self._queue.remove(request)
            if self._is_over(request, now):
                self._waiting -= request.callers
            else:
                taken.append(request)
                rows += request.batch.size
                self._waits.observe(now - request.arrived, request.callers)
            request = self._queue.oldest_like(request)
        return taken

    def _drop_ended(self, now: float) -> None:
        while self._queue and self._is_over(request := self._queue.oldest(), now):
            self._queue.remove(request)
            self._waiting -= request.callers

    def _is_over(self, request: _Request, now: float) -> bool:
        """Whether its caller has gone, or has been told that the deadline passed."""
        if not request.answer.done() and now - request.arrived > self._deadline_s:
            late = f"No action within this policy's deadline of {self._deadline_s:g} s."
            request.answer.set_exception(UnavailableError(f"{late} Try again shortly."))
        return request.answer.done()

    def _forward(self, requests: list[_Request]) -> list[_Pass]:
        """One pass for them all or, if that fails, one each, so that only the faulty fail."""
        joined = self._try(requests)
        if len(requests) == 1 or not isinstance(joined.result, Exception):
            return [joined]
        return [self._try([request]) for request in requests]

    def _try(self, requests: list[_Request]) -> _Pass:
        start = perf_counter()
        try:
            batch = Batch.join([request.batch for request in requests])
            output = self._decide(batch)
            return _Pass(output, perf_counter() - start, self._function.drift(batch, output))
        except Exception as error:
            return _Pass(error, perf_counter() - start)

    def _answer(self, requests: list[_Request], passes: list[_Pass]) -> None:
        groups = [requests] if len(passes) == 1 else [[request] for request in requests]
        for group, done in zip(groups, passes, strict=True):
            row = 0
            for request in group:
                if request.answer.done():
                    pass
                elif isinstance(done.result, Exception):
                    request.answer.set_exception(done.result)
                else:
                    request.answer.set_result((done.result, row))
                row += request.batch.size
                self._waiting -= request.callers
            if not isinstance(done.result, Exception):
                self._pass_s = max(done.seconds, 1e-6)
                self._times.observe(done.seconds)
                self._sizes.observe(row)
                self._meter.count(metrics.OBSERVATIONS, row)
                self._meter.count(metrics.OUT_OF_RANGE, done.out_of_range)
                if (changed := done.result.interventions) is not None:
                    for kind, bit in KINDS.items():
                        count = int(np.count_nonzero(changed & bit))
                        self._meter.count(metrics.INTERVENTIONS, count, guard=kind)
                if 2 * row >= self.max_batch_size:
                    self._row_s = done.seconds / row
        if not self._queue:
            self._row_s = 0.0
