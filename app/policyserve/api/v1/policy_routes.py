"""One policy's application. Its POSTs and streams go to the lane ahead of FastAPI, whose routing
and validation cost several times a small network's forward pass.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from policyserve.api import bodies, calls, metrics, problems
from policyserve.api.app import App, close_with
from policyserve.api.batcher import Batcher
from policyserve.api.bodies import Headers
from policyserve.api.calls import INFER, Head
from policyserve.api.descriptions import describe
from policyserve.api.lane import Lane, Route
from policyserve.api.limits import Limits
from policyserve.api.v1.actions import Actions, batching_key
from policyserve.api.v1.openapi import policy_document
from policyserve.api.v1.posts import ActionPost, accepting
from policyserve.api.v1.refusals import log_refusal
from policyserve.api.v1.rewards import Rewards
from policyserve.api.v1.team_actions import TeamActions, describe_team
from policyserve.api.v1.wrong_agents import WrongAgentWatch
from policyserve.api.v2.inference import InferRoute
from policyserve.errors import PolicyServeError, UnavailableError
from policyserve.policy.function import PolicyFunction
from policyserve.wire.outcomes import MAX_MEASURES
from policyserve.wire.tags import MAX_TAGS

if TYPE_CHECKING:
    from policyserve.decisions.writer import DecisionLog


class PolicyApp(App):
    """Serves everything under `/v1/policies/<policy_id>`. Its lane also takes `infer`, of `/v2`."""

    def __init__(
        self,
        policy_id: str,
        function: PolicyFunction,
        batcher: Batcher,
        meter: metrics.Meter,
        *,
        watch_agents: WrongAgentWatch | None = None,
        log: "DecisionLog | None" = None,
        limits: Limits | None = None,
        keys: Iterable[str] | None = None,
    ) -> None:
        self._id, self._prefix = policy_id, f"/v1/policies/{policy_id}"
        super().__init__(self._prefix, limits=limits, keys=keys)
        self.policy_description = describe(policy_id, function, self.limits)
        self.policy_description |= describe_team(function)
        if log:
            self.policy_description["keeps_log"] = True
        self._describe_self()

        space, rows = self.policy_description["observation_space"], self.limits.max_observations
        budget, done = self.limits.budget, self.policy_description["action_space"]
        one, most = (budget(space, count, done, MAX_TAGS) for count in (1, rows))
        row = {"type": "Dict", "spaces": {"observation": space}}
        by_agent = budget(row, rows, done)
        acts = Actions(function, self.limits)
        steps = TeamActions(function, self.limits)
        post = partial(ActionPost, self.limits)
        self._posts = {
            "act": post(one, acts.read_act, acts.write_acts, batching_key, acts.read_acts),
            "act_batch": post(most, acts.read_act_batch, acts.write_act_batch),
            "act_agents": post(by_agent, steps.read, steps.write, steps.key, steps.read_many),
        }
        routes: dict[str, Route] = {**self._posts}
        routes[INFER] = InferRoute(self.policy_description, acts, self.limits)
        rewards = Rewards(function, log, self.limits)
        others = {"rewards": accepting(budget(row, rows, done, MAX_MEASURES), rewards.post)}
        self._log_refusal = partial(log_refusal, log, most=rows) if log else None
        self.lane = Lane(routes, others, batcher, meter, self._log_refusal, watch_agents)

        for name in (*self._posts, *others):
            self.shortcuts["POST", f"{self._prefix}/{name}"] = partial(self._post, name)
            # Never reached by a POST: it gives other methods their 405.
            self.add_route(f"{self._prefix}/{name}", lambda request: Response(), methods=["POST"])
        self.shortcuts["POST", f"{self._prefix}/{INFER}"] = partial(self._post, INFER)
        self.shortcuts["WS", f"{self._prefix}/stream"] = self._stream

    def note_shed(self, route: str, body: bytes, packed: bool, scope: Scope) -> None:
        """Of a request that never came here, since the server had no slot for it."""
        if self._log_refusal and (post := self._posts.get(route)):
            with suppress(PolicyServeError):
                request = post.document(self._head(route, scope, {}).as_message(packed), body)
                self._log_refusal(request, UnavailableError(""), problems.request_id(scope))

    def _describe_self(self) -> None:
        # FastAPI caches its endpoints for good, so one that held `self` would hold the network.
        policy_id, described = self._id, self.policy_description
        text = bodies.encode(described, as_msgpack=False)

        @self.get(self._prefix)
        async def describe_policy() -> Response:
            return Response(text, media_type="application/json")

        @self.get(f"{self._prefix}/openapi.json")
        def policy_openapi(request: Request) -> Response:
            """In a thread, so that it holds up no action."""
            return JSONResponse(policy_document(policy_id, [described], request.scope["root_path"]))

    def _head(self, route: str, scope: Scope, headers: Headers) -> Head:
        return Head.read(self._id, route, scope["path"], headers, scope.get("query_string", b""))

    async def _post(
        self, route: str, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        head = self._head(route, scope, headers)
        try:
            self.check_key(headers.get(b"authorization"), self._prefix)
            body = await bodies.receive_body(receive, headers, self.limits)
        except ClientDisconnect:
            return
        except Exception as error:
            response = head.refusal(problem := problems.report(error, scope))
            if route == INFER or route in self._posts:
                self.lane.count(problem["code"], 0.0)
        else:
            response = await calls.respond(self.lane, head, scope, body)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self.check_key(headers.get(b"authorization"), self._prefix)
        except Exception as error:
            problem = problems.report(error, scope)
            self.lane.count(problem["code"], 0.0)
            await close_with(problem, send)
            return
        await send({"type": "websocket.accept"})
        head, its_id = self._head("act", scope, headers), problems.request_id(scope).encode()
        while (message := await receive())["type"] == "websocket.receive":
            packed = message.get("bytes") is not None
            body = message["bytes"] if packed else message["text"].encode()
            [outcome] = await calls.ask(self.lane, [(head.as_message(packed), its_id, body)])
            body = bodies.encode(outcome, packed) if isinstance(outcome, dict) else outcome[1]
            try:
                await send(bodies.stream_message(body, packed))
            except OSError:  # the caller left
                return


FindApp = Callable[[str], PolicyApp | None]
"""By policy ID."""
