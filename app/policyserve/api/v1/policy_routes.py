"""One policy's application. Actions are answered ahead of FastAPI, whose routing and validation
cost several times a small network's forward pass.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from policyserve.api import bodies, problems
from policyserve.api.app import App, close_with
from policyserve.api.bodies import Headers
from policyserve.api.limits import Limits
from policyserve.api.v1.actions import Actions, Compute
from policyserve.api.v1.agents import AgentWatch
from policyserve.api.v1.descriptions import describe
from policyserve.api.v1.rewards import Rewards
from policyserve.policy.function import PolicyFunction
from policyserve.wire.packing import MSGPACK

if TYPE_CHECKING:
    from policyserve.decisions.writer import DecisionLog

Observer = Callable[[str, str, float], None]
"""Is told each request's route (act, act_batch, stream or infer), its outcome (ok, or an error's
code) and its seconds."""

_Route = Callable[[dict[Any, Any], str], Awaitable[dict[str, Any]]]
_CONTENT_TYPES = (b"content-type", b"application/json"), (b"content-type", MSGPACK.encode())


class PolicyApp(App):
    """Serves everything under `/v1/policies/<policy_id>`."""

    def __init__(
        self,
        policy_id: str,
        function: PolicyFunction,
        compute: Compute,
        *,
        observe: Observer = lambda route, outcome, seconds: None,
        other_agents: Iterable[str] = (),
        count_wrong_agents: Callable[[int], None] = lambda rows: None,
        log: "DecisionLog | None" = None,
        limits: Limits | None = None,
        keys: Iterable[str] | None = None,
    ) -> None:
        prefix = f"/v1/policies/{policy_id}"
        super().__init__(prefix, limits=limits, keys=keys)
        self.policy_description = describe(policy_id, function, self.limits)
        self._actions = Actions(function, compute, self.limits)
        self._observe = observe
        self._request_id = problems.request_id if log else lambda scope: ""
        self._rewards = Rewards(function.observation_space, log, self.limits)
        self._watch_agents = AgentWatch(other_agents, count_wrong_agents)

        description = bodies.encode(self.policy_description, as_msgpack=False)

        @self.get(prefix)
        async def describe_policy() -> Response:
            return Response(description, media_type="application/json")

        for name in ("act", "act_batch"):
            path = f"{prefix}/{name}"
            self.shortcuts["POST", path] = partial(self._post, name, getattr(self._actions, name))
            # Never reached by a POST: it gives other methods their 405.
            self.add_route(path, lambda request: Response(), methods=["POST"])
        self.shortcuts["POST", f"{prefix}/rewards"] = self._post_rewards
        self.add_route(f"{prefix}/rewards", lambda request: Response(), methods=["POST"])
        self.shortcuts["WS", f"{prefix}/stream"] = self._stream

    async def relay(self, body: bytes) -> bytes:
        """`act_batch` for the gateway, which has checked the key.

        It takes the request's ID, URL-quoted, a space and msgpack. It gives msgpack, where a
        refusal is a problem rather than an exception for Ray to wrap and log.
        """
        request_id, _, body = body.partition(b" ")
        scope = {"path": "/v2", "headers": [(b"x-request-id", unquote_to_bytes(request_id))]}
        return await self._answer_message("infer", self._actions.act_batch, body, True, scope)

    async def _post(
        self, name: str, route: _Route, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        started = perf_counter()
        try:
            self.check_key(headers.get(b"authorization"))
            body = await bodies.receive_body(receive, headers, self.limits)
            packed = bodies.sends_msgpack(headers)
            request = bodies.decode(body, packed, self.limits)
            answer = await route(request, self._request_id(scope))
            self._watch_agents(request, scope)
            packed = bodies.wants_msgpack(headers, packed)
            body = bodies.encode(answer, packed)
        except ClientDisconnect:
            return
        except Exception as error:
            problem = problems.report(error, scope)
            self._observe(name, problem["code"], perf_counter() - started)
            await problems.problem_response(problem, "")(scope, receive, send)
            return
        self._observe(name, "ok", perf_counter() - started)
        fields = [_CONTENT_TYPES[packed], (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        await send({"type": "http.response.body", "body": body})

    async def _post_rewards(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        try:
            self.check_key(headers.get(b"authorization"))
            body = await bodies.receive_body(receive, headers, self.limits)
            request = bodies.decode(body, bodies.sends_msgpack(headers), self.limits)
            counts = self._rewards.post(request, self._request_id(scope))
            response = Response(bodies.encode(counts, False), 202, media_type="application/json")
        except ClientDisconnect:
            return
        except Exception as error:
            response = problems.problem_response(problems.report(error, scope), "")
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self.check_key(headers.get(b"authorization"))
        except Exception as error:
            problem = problems.report(error, scope)
            self._observe("stream", problem["code"], 0.0)
            await close_with(problem, send)
            return
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            packed = message.get("bytes") is not None
            body = message["bytes"] if packed else message["text"].encode()
            body = await self._answer_message("stream", self._actions.act, body, packed, scope)
            try:
                await send(bodies.stream_message(body, packed))
            except OSError:  # the caller left
                return

    async def _answer_message(
        self, name: str, route: _Route, body: bytes, packed: bool, scope: Scope
    ) -> bytes:
        started, outcome = perf_counter(), "ok"
        try:
            bodies.check_size(len(body), self.limits)
            request = bodies.decode(body, packed, self.limits)
            answer = bodies.encode(await route(request, self._request_id(scope)), packed)
            self._watch_agents(request, scope)
        except Exception as error:
            problem = problems.report(error, scope)
            answer, outcome = bodies.encode(problem, packed), problem["code"]
        self._observe(name, outcome, perf_counter() - started)
        return answer
