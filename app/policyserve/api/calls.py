"""A request as the lane sees it, whichever protocol and connection it came by."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl

from starlette.responses import Response
from starlette.types import Scope

from policyserve.api import bodies, problems
from policyserve.api.bodies import Headers

INFER = "infer"
"""The route of `/v2`. It is under a policy's own path too, but only for Ray Serve's sake."""
JSON_LENGTH = "Inference-Header-Content-Length"

Problem = dict[str, Any]

_JSON_LENGTH = JSON_LENGTH.lower().encode()


class Head(NamedTuple):
    """What a request says ahead of its body. Its key and its origin have been checked."""

    name: str
    """A policy's ID, or on `/v2` an alias."""
    route: str
    path: str
    sends_msgpack: bool = False
    wants_msgpack: bool = False
    split: str | None = None
    json_length: str | None = None
    version: str | None = None
    """These two are for `/v2`: where its raw tensors begin, and the version in its path."""

    @classmethod
    def read(
        cls,
        name: str,
        route: str,
        path: str,
        headers: Headers,
        query: bytes = b"",
        version: str | None = None,
    ) -> "Head":
        if route == INFER:
            length = headers.get(_JSON_LENGTH)
            json_length = None if length is None else length.decode("latin-1")
            return cls(name, route, path, json_length=json_length, version=version)
        sends = bodies.sends_msgpack(headers)
        # All that a redirect can add.
        split = dict(parse_qsl(query.decode("latin-1"))).get("split") if query else None
        return cls(name, route, path, sends, bodies.wants_msgpack(headers, sends), split)

    def as_message(self, packed: bool) -> "Head":
        """A stream answers each message in its own format."""
        return self._replace(sends_msgpack=packed, wants_msgpack=packed)

    def refusal(self, problem: Problem) -> Response:
        return problems.problem_response(problem, "/v2" if self.route == INFER else "")


class AnswerHead(NamedTuple):
    status: int
    fields: dict[str, str]
    text: bytes
    """Both, as HTTP writes them."""


@lru_cache(1024)
def answer_head(status: int, *fields: tuple[str, str]) -> AnswerHead:
    lines = "".join(f"{name.lower()}: {value}\r\n" for name, value in fields)
    text = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}"
    return AnswerHead(status, dict(fields), text.encode())


Answer = tuple[AnswerHead, bytes]
Outcome = Answer | Problem
Request = tuple[Head, bytes, bytes]
"""A call's head, ID and body, which can go to another process."""


class Call(Protocol):
    """Whoever takes one calls `answer` or `refuse`, once, at a later turn of the event loop."""

    head: Head
    request_id: bytes
    body: bytes

    def answer(self, head: AnswerHead, body: bytes) -> None: ...
    def refuse(self, problem: Problem) -> None: ...


class Taker(Protocol):
    """A policy's lane, or the gateway's relay to the lanes."""

    def take(self, call: Call) -> None: ...


FindTaker = Callable[[Head], Taker | None]
"""It is asked at every request. With None, the request takes the server's ordinary path."""


def as_scope(call: Call) -> Scope:
    """As much as a log line needs."""
    return {"path": call.head.path, "headers": [(b"x-request-id", call.request_id)]}


def refuse_all(calls: Iterable[Call], error: Exception) -> None:
    for call in calls:
        call.refuse(problems.report(error, as_scope(call)))


async def ask(taker: Taker, requests: Sequence[Request]) -> list[Outcome]:
    """For requests that did not come straight from a socket."""
    waiter = _Waiter(len(requests))
    calls = [_AwaitedCall(waiter, *request) for request in requests]
    for call in calls:
        taker.take(call)
    await waiter.done
    return [call.outcome for call in calls]


async def respond(taker: Taker, head: Head, scope: Scope, body: bytes) -> Response:
    [outcome] = await ask(taker, [(head, problems.request_id(scope).encode(), body)])
    if isinstance(outcome, dict):
        return head.refusal(outcome)
    return Response(outcome[1], outcome[0].status, outcome[0].fields)


class _Waiter:
    """One future for many calls, since one each would cost as much as their actions."""

    def __init__(self, count: int) -> None:
        self.left = count
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class _AwaitedCall:
    __slots__ = ("_waiter", "body", "head", "outcome", "request_id")

    outcome: Outcome

    def __init__(self, waiter: _Waiter, head: Head, request_id: bytes, body: bytes) -> None:
        self._waiter, self.head, self.request_id, self.body = waiter, head, request_id, body

    def answer(self, head: AnswerHead, body: bytes) -> None:
        self._settle((head, body))

    def refuse(self, problem: Problem) -> None:
        self._settle(problem)

    def _settle(self, outcome: Outcome) -> None:
        self.outcome, waiter = outcome, self._waiter
        waiter.left -= 1
        if not waiter.left and not waiter.done.cancelled():
            waiter.done.set_result(None)
