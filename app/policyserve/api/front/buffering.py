"""Middleware that runs ahead of a server's request slots, so that only work takes one.

An upload goes on once it is whole. A stream takes a slot while its messages keep coming. The
server therefore still queues, counts and drains all work, and sees nothing of what is idle.
"""

from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from policyserve.api import bodies, problems
from policyserve.api.app import route_path
from policyserve.api.front.idle import IdleConnections
from policyserve.api.front.streams import Stream
from policyserve.api.keys import KeyCheck
from policyserve.api.limits import Limits
from policyserve.api.origins import OriginCheck
from policyserve.api.v1.policy_routes import FindApp
from policyserve.errors import PolicyServeError, UnavailableError

MOST_IDLE, MOST_BUFFERED_BYTES = 1024, 512 * 2**20

_OUR_PATHS = ("/v1/policies/", "/v1/jobs", "/v2/")
_STALL_S = 30.0
_ID = b"x-request-id"


class StalledError(UnavailableError):
    http_status = 408


class BufferingMiddleware:
    def __init__(self, app: ASGIApp, find_app: FindApp = lambda policy_id: None) -> None:
        self._app, self._find_app = app, find_app
        self._limits = Limits()
        self._check_key = KeyCheck()
        self._check_origin = OriginCheck(has_keys=self._check_key.has_keys)
        self._idle = IdleConnections(MOST_IDLE, MOST_BUFFERED_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        its_id = problems.request_id(scope).encode()
        headers = _tidy_headers(scope, its_id)
        is_ours = route_path(scope).startswith(_OUR_PATHS)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                others = [it for it in message.get("headers", ()) if it[0].lower() != _ID]
                message["headers"] = [*others, (_ID, its_id)]
            await send(message)

        if not is_ours:
            return await self._app(scope, receive, send_with_id)
        # The application does this too, but the server's own refusals need CORS headers as well.
        admitted = await self._check_origin.admit(scope, headers, receive, send_with_id)
        if admitted is None:
            return None
        if scope["type"] == "websocket":
            on_shed = partial(self._note_shed, scope)
            return await Stream(self._app, self._idle, on_shed, scope, receive, send).run()
        if scope["method"] == "POST":
            return await self._upload(scope, headers, receive, admitted)
        return await self._app(scope, receive, admitted)

    async def _upload(
        self, scope: Scope, headers: bodies.Headers, receive: Receive, send: Send
    ) -> None:
        unread: list[Message] = []
        size = 0

        async def listen() -> Message:
            nonlocal size
            message = await self._idle.wait(receive, _STALL_S, size)
            size += len(message.get("body", b""))
            return message

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            self._check_key(headers.get(b"authorization"), route_path(scope))
            body = await bodies.receive_body(listen, headers, self._limits)
            unread.append({"type": "http.request", "body": body, "more_body": False})
        except ClientDisconnect:
            return
        except TimeoutError:
            error = StalledError(f"body: expected more than {size} bytes, but it stalled there.")
            problem = problems.report(error, scope)
            extra = {"Connection": "close"}
            await problems.problem_response(problem, scope["path"], extra)(scope, receive, send)
            return
        except PolicyServeError:
            # The application refuses it by its headers alone, and counts that.
            if size:
                scope["headers"] = list({**headers, b"content-length": b"%d" % size}.items())
        await self._app(scope, replay, send)
        if unread:
            self._note_shed(scope, unread[0]["body"], bodies.sends_msgpack(headers))

    def _note_shed(self, scope: Scope, body: bytes, packed: bool) -> None:
        """A server with no slot refuses a request unread, so its policy would never log that."""
        policy_id, _, route = scope["path"].rstrip("/").rpartition(_OUR_PATHS[0])[2].partition("/")
        if app := self._find_app(policy_id):
            app.note_shed("act" if scope["type"] == "websocket" else route, body, packed, scope)


def _tidy_headers(scope: Scope, its_id: bytes) -> bodies.Headers:
    """Ray Serve fails on a header that is not UTF-8. A key is compared as it came."""
    scope["headers"] = [
        (name, value if name == b"authorization" else value.decode(errors="replace").encode())
        for name, value in scope["headers"]
        if name != _ID
    ] + [(_ID, its_id)]
    return dict(scope["headers"])
