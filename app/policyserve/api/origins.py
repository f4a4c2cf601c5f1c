"""Which web pages may call the server, and the CORS headers that tell their browser so.

A browser names the page in `Origin`, except when it reads from the page's own host. A page can
point its own host name at this server (DNS rebinding), so without keys that name matters too.
"""

import ipaddress
import os
import re
import socket

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from policyserve.api import problems
from policyserve.api.bodies import Headers
from policyserve.api.keys import allows_no_auth
from policyserve.api.problems import ForbiddenError
from policyserve.errors import InputError
from policyserve.wire.observations import short_repr

ORIGINS_VARIABLE = "POLICYSERVE_ALLOWED_ORIGINS"

Fields = list[tuple[bytes, bytes]]

_ANY = "*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?")
_DEFAULT_PORTS = (("http", "80"), ("https", "443"))
_PORT = re.compile(r":[0-9]*$")
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".localdomain", ".home.arpa")
_VARY = (b"vary", b"Origin")
_READABLE = (
    b"access-control-expose-headers",
    b"X-Request-ID, Retry-After, Location, WWW-Authenticate, Inference-Header-Content-Length",
)
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, HEAD, POST",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "600",
}


def origins_from_environment() -> set[str]:
    parts = (part.strip() for part in os.environ.get(ORIGINS_VARIABLE, "").split(","))
    return {read_origin(part, ORIGINS_VARIABLE) for part in parts if part}


def read_origin(text: str, where: str) -> str:
    """An operator's origin, as a browser would write it."""
    if text == _ANY:
        return text
    if not (match := _ORIGIN.fullmatch(text.lower().removesuffix("/"))):
        raise InputError(
            f"{where}: expected a scheme and a host with no path, such as https://app.example.com "
            f"or http://localhost:3000, or * for every page, received {short_repr(text)}."
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" if (scheme, port) in _DEFAULT_PORTS else match[0]


class OriginCheck:
    def __init__(self, *, has_keys: bool) -> None:
        self._allowed = origins_from_environment()
        self._names = {_name(it.partition("://")[2]) for it in self._allowed - {_ANY}}
        self._names.add(socket.gethostname().lower())
        self._trusts_any_name = has_keys or _ANY in self._allowed
        self._is_loopback = not (has_keys or allows_no_auth())

    def __call__(self, headers: Headers) -> Fields:
        """The headers that the answer needs. Raises ForbiddenError for a foreign page."""
        if (given := headers.get(b"origin")) is None:
            return []
        if _ANY in self._allowed:
            return [(b"access-control-allow-origin", b"*"), _READABLE, _VARY]
        origin, host = given.decode("latin-1"), _host(headers)
        if origin in self._allowed:
            return [(b"access-control-allow-origin", given), _READABLE, _VARY]
        if origin in (f"http://{host}", f"https://{host}") and self._trusts(host):
            return []
        raise ForbiddenError(
            f"Origin: expected none or an allowed one, received {short_repr(origin)}. The server's "
            f"operator can allow a web page with --allow-origin or {ORIGINS_VARIABLE}."
        )

    def check_reader(self, headers: Headers) -> None:
        """For a GET. Beyond loopback, the operator has opened the server under any name."""
        if self._is_loopback and not self._trusts(host := _host(headers)):
            raise ForbiddenError(
                f"Host: expected localhost or an IP address, received {short_repr(host)}, which a "
                "web page could point at this server. To serve under that name, set API keys, or "
                f"allow its URL with --allow-origin or {ORIGINS_VARIABLE}."
            )

    async def admit(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> Send | None:
        """What to answer with, or None if the request was a preflight or has been refused."""
        try:
            fields = self(headers)
        except ForbiddenError as error:
            problem = problems.report(error, scope)
            if scope["type"] == "websocket":
                await send({"type": "websocket.close"})  # the handshake gets a 403
            else:
                path = scope["path"].removeprefix(scope.get("root_path", ""))
                await problems.problem_response(problem, path)(scope, receive, send)
            return None
        if not fields:
            return send

        async def send_with_fields(message: Message) -> None:
            if message["type"] == "http.response.start":
                others = [it for it in message.get("headers", ()) if tuple(it) not in fields]
                message["headers"] = [*others, *fields]
            await send(message)

        if scope.get("method") != "OPTIONS" or b"access-control-request-method" not in headers:
            return send_with_fields
        asked = headers.get(b"access-control-request-headers", b"").decode("latin-1")
        preflight = Response(None, 204, _PREFLIGHT | {"Access-Control-Allow-Headers": asked})
        await preflight(scope, receive, send_with_fields)
        return None

    def _trusts(self, host: str) -> bool:
        """Whether no stranger's DNS could have led a browser here, or it would gain nothing."""
        name = _name(host)
        if self._trusts_any_name or name in self._names:
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return True


def _host(headers: Headers) -> str:
    return headers.get(b"host", b"").decode("latin-1").lower()


def _name(host: str) -> str:
    return _PORT.sub("", host).removesuffix(".")
