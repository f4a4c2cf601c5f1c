"""One policy's application. Actions are answered ahead of FastAPI, whose routing and validation
cost several times a small network's forward pass.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote_to_bytes

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from policyserve.api import bodies, problems
from policyserve.api.app import App, close_with
from policyserve.api.bodies import Headers
from policyserve.api.descriptions import describe
from policyserve.api.limits import Limits
from policyserve.api.v1.actions import Actions, batching_key
from policyserve.api.v1.openapi import policy_document
from policyserve.api.v1.refusals import log_refusal
from policyserve.api.v1.rewards import Rewards
from policyserve.api.v1.team_actions import TeamActions, describe_team
from policyserve.api.v1.wrong_agents import WrongAgentWatch
from policyserve.errors import PolicyServeError, UnavailableError
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.wire.budgets import Budget
from policyserve.wire.fields import Document
from policyserve.wire.outcomes import MAX_MEASURES
from policyserve.wire.packing import MSGPACK
from policyserve.wire.tags import MAX_TAGS

if TYPE_CHECKING:
    from policyserve.decisions.writer import DecisionLog

Compute = Callable[[Batch], Awaitable[tuple[PolicyOutput, int]]]
"""Runs a checked batch, perhaps among others, and gives the row at which its part starts."""

Observer = Callable[[str, str, float], None]
"""Is told each request's route (act, act_batch, stream or infer), its outcome (ok, or an error's
code) and its seconds."""

CONTENT_TYPES = b"application/json", MSGPACK.encode()


@dataclass(frozen=True, eq=False)
class Route:
    """A POST under the policy's path. The fast lane answers these too."""

    name: str
    budget: Budget
    read: Callable[..., Any]
    """Checks a body and gives its Batch. With no `write`, it takes the request's ID as well and
    gives the answer."""
    write: Callable[[Batch, PolicyOutput, int], list[Document]] | None = None
    """Gives the answer, in a list. Only a route that has this counts as an action request."""
    status: int = 200
    key: Callable[[Document], Hashable] = id
    """Equal for requests that may be read together."""
    read_many: Callable[[Sequence[Document]], Batch | None] = lambda requests: None
    """Their rows, request by request. None if they must be read singly."""


class PolicyApp(App):
    """Serves everything under `/v1/policies/<policy_id>`."""

    def __init__(
        self,
        policy_id: str,
        function: PolicyFunction,
        compute: Compute,
        *,
        observe: Observer = lambda route, outcome, seconds: None,
        watch_agents: WrongAgentWatch | None = None,
        log: "DecisionLog | None" = None,
        limits: Limits | None = None,
        keys: Iterable[str] | None = None,
    ) -> None:
        self._prefix = f"/v1/policies/{policy_id}"
        super().__init__(self._prefix, limits=limits, keys=keys)
        self.policy_description = describe(policy_id, function, self.limits)
        self.policy_description |= describe_team(function)
        if log:
            self.policy_description["keeps_log"] = True
        self.actions = actions = Actions(function, self.limits)
        self.posts: dict[str, Route] = {}
        self.watch_agents = watch_agents
        self.names_requests = log is not None
        """Whether each batch must carry the IDs of its requests."""
        self._log = log
        self._compute = compute
        self._observe = observe

        description = bodies.encode(self.policy_description, as_msgpack=False)

        @self.get(self._prefix)
        async def describe_policy() -> Response:
            return Response(description, media_type="application/json")

        # FastAPI caches its endpoints for good, so one that held `self` would hold the network.
        described = [self.policy_description]

        @self.get(f"{self._prefix}/openapi.json")
        def policy_openapi(request: Request) -> Response:
            """In a thread, so that it holds up no action."""
            root = request.scope["root_path"]
            return JSONResponse(policy_document(policy_id, described, root))

        space, rows = self.policy_description["observation_space"], self.limits.max_observations
        budget, done = self.limits.budget, self.policy_description["action_space"]
        one, most = (budget(space, count, done, MAX_TAGS) for count in (1, rows))
        self.add_post(
            Route(
                "act",
                one,
                actions.read_act,
                actions.write_acts,
                key=batching_key,
                read_many=actions.read_acts,
            )
        )
        self.add_post(Route("act_batch", most, actions.read_act_batch, actions.write_act_batch))
        row = {"type": "Dict", "spaces": {"observation": space}}
        steps = TeamActions(function, self.limits, logged=log is not None)
        self.add_post(Route("act_agents", budget(row, rows), steps.read, steps.write))
        rewards = Rewards(function, log, self.limits)
        reported = budget(row, rows, done, MAX_MEASURES)
        self.add_post(Route("rewards", reported, rewards.post, status=202))
        self.shortcuts["WS", f"{self._prefix}/stream"] = self._stream

    def add_post(self, route: Route) -> None:
        path = f"{self._prefix}/{route.name}"
        self.posts[route.name] = route
        self.shortcuts["POST", path] = partial(self._post, route)
        # Never reached by a POST: it gives other methods their 405.
        self.add_route(path, lambda request: Response(), methods=["POST"])

    async def relay(self, body: bytes) -> bytes:
        """`act_batch` for the gateway, which has checked the key.

        It takes the request's ID, URL-quoted, a space and msgpack. It gives msgpack, where a
        refusal is a problem rather than an exception for Ray to wrap and log.
        """
        request_id, _, body = body.partition(b" ")
        scope = {"path": "/v2", "headers": [(b"x-request-id", unquote_to_bytes(request_id))]}
        return await self._answer_message("infer", self.posts["act_batch"], body, True, scope)

    def note_refusal(self, request: Document, error: BaseException, scope: Scope) -> None:
        if self._log:
            its_id = problems.request_id(scope)
            log_refusal(self._log, request, error, its_id, self.limits.max_observations)

    def note_shed(self, route_name: str, body: bytes, packed: bool, scope: Scope) -> None:
        """Of a request that never came here, since the server had no slot for it."""
        if self._log and (route := self.posts.get(route_name)) and route.write:
            with suppress(PolicyServeError):
                self.note_refusal(_decode(route, body, packed, scope), UnavailableError(""), scope)

    async def _answer(self, route: Route, body: bytes, packed: bool, scope: Scope) -> Document:
        request = _decode(route, body, packed, scope)
        if route.write is None:
            answer: Document = route.read(request, problems.request_id(scope))
            return answer
        try:
            batch = route.read(request)
            if self.names_requests:
                batch.request_ids = [problems.request_id(scope)] * batch.size
            [answer] = route.write(batch, *await self._compute(batch))
        except BaseException as error:
            self.note_refusal(request, error, scope)
            raise
        if self.watch_agents:
            self.watch_agents(request, scope)
        return answer

    async def _post(
        self, route: Route, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        started, outcome = perf_counter(), "ok"
        try:
            self.check_key(headers.get(b"authorization"), self._prefix)
            body = await bodies.receive_body(receive, headers, self.limits)
            packed = bodies.sends_msgpack(headers)
            answer = await self._answer(route, body, packed, scope)
            packed = bodies.wants_msgpack(headers, packed)
            kind = CONTENT_TYPES[packed].decode()
            response = Response(bodies.encode(answer, packed), route.status, media_type=kind)
        except ClientDisconnect:
            return
        except Exception as error:
            problem = problems.report(error, scope)
            response, outcome = problems.problem_response(problem, ""), problem["code"]
        if route.write:
            self._observe(route.name, outcome, perf_counter() - started)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self.check_key(headers.get(b"authorization"), self._prefix)
        except Exception as error:
            problem = problems.report(error, scope)
            self._observe("stream", problem["code"], 0.0)
            await close_with(problem, send)
            return
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            packed = message.get("bytes") is not None
            body = message["bytes"] if packed else message["text"].encode()
            body = await self._answer_message("stream", self.posts["act"], body, packed, scope)
            try:
                await send(bodies.stream_message(body, packed))
            except OSError:  # the caller left
                return

    async def _answer_message(
        self, name: str, route: Route, body: bytes, packed: bool, scope: Scope
    ) -> bytes:
        started, outcome = perf_counter(), "ok"
        try:
            bodies.check_size(len(body), self.limits)
            answer = bodies.encode(await self._answer(route, body, packed, scope), packed)
        except Exception as error:
            problem = problems.report(error, scope)
            answer, outcome = bodies.encode(problem, packed), problem["code"]
        self._observe(name, outcome, perf_counter() - started)
        return answer


def _decode(route: Route, body: bytes, packed: bool, scope: Scope) -> Document:
    request = bodies.decode(body, packed, route.budget)
    if route.write and (query := scope.get("query_string")):  # all that a redirect can add
        request |= {it: text for it, text in parse_qsl(query.decode("latin-1")) if it == "split"}
    return request


FindApp = Callable[[str], PolicyApp | None]
"""By policy ID."""
