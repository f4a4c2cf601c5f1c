"""What every application of ours does to a request: origins, keys, limits and problems."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import orjson
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from policyserve.api import bodies, docs_page, problems
from policyserve.api.bodies import Headers
from policyserve.api.calls import INFER
from policyserve.api.keys import KeyCheck
from policyserve.api.limits import Limits
from policyserve.api.origins import OriginCheck
from policyserve.errors import InputError, NotFoundError, PolicyServeError

Shortcut = Callable[[Scope, Headers, Receive, Send], Awaitable[None]]

_OPEN_PATHS = frozenset(
    ("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready")
).union(docs_page.FILES)


class App(FastAPI):
    """Routes are written with their whole path, and raise PolicyServeError to refuse.

    Args:
        route_prefix: Where Ray Serve mounts the application.
        keys: None reads POLICYSERVE_API_KEYS.
        raw_bodies: Pass bodies on as they came. Otherwise they are read as strictly as `act`
            reads its own, and reach FastAPI as plain JSON.
    """

    def __init__(
        self,
        route_prefix: str = "",
        *,
        limits: Limits | None = None,
        keys: Iterable[str] | None = None,
        raw_bodies: bool = False,
        **fastapi_options: Any,
    ) -> None:
        super().__init__(**{"openapi_url": None, "redirect_slashes": False, **fastapi_options})
        self.limits = limits or Limits()
        self.check_key = KeyCheck(keys)
        self.check_origin = OriginCheck(has_keys=self.check_key.has_keys)
        self.shortcuts: dict[tuple[str, str], Shortcut] = {}
        """By method (WS for a WebSocket) and path. They skip FastAPI, and check keys themselves."""
        self._route_prefix = route_prefix.rstrip("/")
        self._raw_bodies = raw_bodies
        self.router.default = self._no_such_route
        for kind in (PolicyServeError, RequestValidationError, HTTPException):
            self.add_exception_handler(kind, _answer_error)
        self.add_middleware(_answering_bugs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await super().__call__(scope, receive, send)
            return
        root = scope.get("root_path", "").removesuffix(self._route_prefix)
        path = scope["path"].removeprefix(root).rstrip("/") or "/"
        headers = dict(scope["headers"])
        if (admitted := await self.check_origin.admit(scope, headers, receive, send)) is None:
            return
        send = admitted
        if shortcut := self.shortcuts.get((scope.get("method", "WS"), path)):
            await shortcut(scope, headers, receive, send)
            return
        scope = {**scope, "root_path": root, "path": root + path}
        if scope.get("method") == "HEAD":  # the server leaves out the body
            scope["method"] = "GET"
        try:
            if path not in _OPEN_PATHS:
                self.check_key(headers.get(b"authorization"), path)
                if scope.get("method") == "GET":
                    self.check_origin.check_reader(headers)
            if scope.get("method") == "POST":
                receive = await self._preread(scope, headers, receive)
            await super().__call__(scope, receive, send)
        except ClientDisconnect:
            pass
        except PolicyServeError as error:
            await _refuse(error, scope, receive, send)

    async def _no_such_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if ("WS", route_path(scope)) in self.shortcuts:
            raise NotFoundError("path: expected a WebSocket handshake here, received plain HTTP.")
        paths = [path for _, path in self.shortcuts]
        known = [it for it in paths if not it.endswith(f"/{INFER}")] or "those in /docs"
        raise NotFoundError(f"path: expected one of {known}, received {route_path(scope)[:200]!r}.")

    async def _preread(self, scope: Scope, headers: Headers, receive: Receive) -> Receive:
        body = await bodies.receive_body(receive, headers, self.limits)
        if body and not self._raw_bodies:
            document = bodies.decode(body, bodies.sends_msgpack(headers), self.limits.budget())
            body = bodies.to_plain_json(document)
            scope["headers"] = list({**headers, b"content-type": b"application/json"}.items())
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _answering_bugs(app: ASGIApp) -> ASGIApp:
    """Starlette would raise a bug again, and the server would log a message that quotes input."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            if scope["type"] == "lifespan":
                raise
            await _refuse(error, scope, receive, send)

    return guarded


async def _refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    problem = problems.report(error, scope)
    if scope["type"] == "websocket":
        await close_with(problem, send)
    else:
        await problems.problem_response(problem, route_path(scope))(scope, receive, send)


async def close_with(problem: dict[str, Any], send: Send) -> None:
    """A refused handshake cannot carry its reason through every proxy; a first message can."""
    await send({"type": "websocket.accept"})
    await send({"type": "websocket.send", "text": orjson.dumps(problem).decode()})
    await send({"type": "websocket.close", "code": 1008, "reason": problem["code"]})


async def _answer_error(request: Request, error: Exception) -> Response:
    if request.scope["type"] == "websocket":
        raise error
    path, headers = route_path(request.scope), None
    if isinstance(error, RequestValidationError):
        error = problems.from_validation(error.errors(), _body_fields(request))
    elif isinstance(error, HTTPException):
        headers = error.headers
        error = _from_routing(error, request.method)
    return problems.problem_response(problems.report(error, request.scope), path, headers)


def _from_routing(error: HTTPException, method: str) -> PolicyServeError:
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow")
        return problems.MethodNotAllowedError(f"method: expected {allowed}, received {method}.")
    return (NotFoundError if error.status_code == 404 else InputError)(error.detail)


def _body_fields(request: Request) -> list[str]:
    body = getattr(request.scope.get("route"), "body_field", None)
    return list(getattr(body and body.field_info.annotation, "model_fields", ()))


def route_path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))
