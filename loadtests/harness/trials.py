"""What one line of the benchmark measures, and the rounds in which the lines take turns."""

import json
import sys
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from email.message import Message
from typing import Any, NamedTuple

import msgpack_numpy
import numpy as np

from harness.wrk import Figures, Request, run_wrk
from policyserve import nests

JSON = {"Content-Type": "application/json"}
MSGPACK = {"Content-Type": "application/msgpack"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WrongAnswer(Exception):
    pass


class Refused(WrongAnswer):
    """An error's status, which is right only while a server starts."""


class LeftOut(Exception):
    """Says why a row cannot be measured with this policy or on this machine."""


class Reply(NamedTuple):
    headers: Message
    body: bytes

    def parsed(self) -> Any:
        readers = {"msgpack": msgpack_numpy.unpackb, "json": json.loads}
        return readers.get(self.headers.get_content_subtype(), bytes.decode)(self.body)


def _action(reply: Reply) -> Any:
    answer = reply.parsed()
    return answer.get("action", answer.get("actions"))


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[int], Figures]
    """Takes the seconds. Its rate counts actions."""


@dataclass(frozen=True)
class Query:
    body: bytes
    action: Any
    """What the policy answers in this process; a list of them for a batch."""


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    headers: dict[str, str]
    queries: Sequence[Query]
    """The load repeats the first. All of them are checked."""
    rows: int = 1
    action_of: Callable[[Reply], Any] = _action

    def check(self) -> None:
        for query in self.queries:
            try:
                reply = _send(self.url, self.headers, query.body)
            except urllib.error.HTTPError as error:
                raise Refused(f"{self.name} answers {error.code}: {error.read()!r}") from None
            require_same(self.name, self.action_of(reply), query.action)

    def check_under_load(self) -> None:
        """Among other callers' requests, so that a mix-up within a batch would show."""
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(self._load, 16, 1)
            while not load.done():
                self.check()
            load.result()

    def trial(self, connections: int) -> Trial:
        def run(seconds: int) -> Figures:
            figures = self._load(connections, seconds)
            self.check()  # it also waits for whatever wrk left in the queue
            return replace(figures, per_second=figures.per_second * self.rows)

        return Trial(f"{self.name} [{connections}]", run)

    def _load(self, connections: int, seconds: int) -> Figures:
        request = Request(self.url, self.queries[0].body, self.headers)
        figures = run_wrk(request, connections, seconds)
        if figures.refused or figures.broken:
            raise WrongAnswer(f"{self.name} failed requests: {figures}")
        return figures


def calls(name: str, call: Callable[[], object], rows: int = 1) -> Trial:
    """One caller, who calls again as soon as it has its answer."""
    return Trial(name, lambda seconds: time_calls(call, seconds, rows))


def time_calls(call: Callable[[], object], seconds: float, rows: int = 1) -> Figures:
    ticks = [time.perf_counter()]
    while ticks[-1] - ticks[0] < seconds:
        call()
        ticks.append(time.perf_counter())
    times = np.diff(ticks)
    p50, p99 = np.percentile(times, [50, 99]) * 1000
    return Figures(len(times), 0, 0, rows / times.mean(), p50, p99)


def take_turns(trials: Sequence[Trial], rounds: int, seconds: int) -> dict[str, list[Figures]]:
    """Interleaved, so that the machine's noise falls on all alike."""
    results = defaultdict(list)
    for number in range(rounds):
        progress(f"Round {number + 1} of {rounds}")
        for trial in trials:
            results[trial.name].append(trial.run(seconds))
    return results


def require_same(name: str, received: Any, expected: Any) -> None:
    got, wanted = (nests.leaves(nests.to_plain(action)) for action in (received, expected))
    if len(got) != len(wanted) or not np.allclose(got, wanted, rtol=1e-4, atol=1e-4):
        raise WrongAnswer(f"{name} answers {received}, where the policy's action is {expected}")


def fetch(url: str, headers: dict[str, str], body: bytes | None = None) -> Any:
    return _send(url, headers, body).parsed()


def _send(url: str, headers: dict[str, str], body: bytes | None) -> Reply:
    with _DIRECT.open(urllib.request.Request(url, body, headers), timeout=60) as answer:
        return Reply(answer.headers, answer.read())


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)
