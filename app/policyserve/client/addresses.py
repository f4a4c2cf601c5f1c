"""Where a server is, and the way to it: straight, or through the proxy in HTTPS_PROXY."""

import base64
import socket
import time
from contextlib import suppress
from http.client import HTTP_PORT, HTTPS_PORT, HTTPConnection, HTTPException
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from policyserve.errors import InputError
from policyserve.process.backoff import backoff

_PORTS = {"http": HTTP_PORT, "https": HTTPS_PORT}
_FIRST_DIAL_S, _LONGEST_DIAL_S = 1.0, 4.0


def parse_url(url: Any) -> SplitResult:
    """Its path is what an ingress puts before ours."""
    expected = "url: expected a server's address such as 'http://127.0.0.1:8000', received"
    if isinstance(url, str) and "@" in url:
        raise InputError(f"{expected} one with a user name. Pass the key as api_key.")
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, _ = _host_and_port(parts)
        is_sound = parts.scheme in _PORTS and host.encode("idna") and not parts.query
    except (AttributeError, KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound or " " in parts.geturl():
        raise InputError(f"{expected} {url!r}.")
    if "/v1/policies" in parts.path:
        raise InputError(f"{expected} a policy's. Drop the path, and call .policy(ID).")
    return parts._replace(path=parts.path.rstrip("/"), fragment="")


def dial(server: SplitResult, timeout: float) -> socket.socket:
    """A TCP connection to the server, before any TLS."""
    host, port = _host_and_port(server)
    proxy = getproxies().get("https") if server.scheme == "https" else None
    if not proxy or proxy_bypass(f"{host}:{port}"):
        return _dial_until_answered(host, port, timeout)
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        tunnel = HTTPConnection(*_host_and_port(parts), timeout)
    except (ValueError, HTTPException):
        # Its text is not repeated, because it may hold a password.
        raise InputError("HTTPS_PROXY: expected http://[USER:PASSWORD@]HOST[:PORT].") from None
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {login}"} if parts.username else {}
    tunnel.set_tunnel(host, port, headers)
    try:
        tunnel.connect()
    except (OSError, HTTPException) as error:
        tunnel.close()
        raise ConnectionError(f"through HTTPS_PROXY, {parts.hostname}: {error}") from error
    assert tunnel.sock is not None
    return tunnel.sock


def _dial_until_answered(host: str, port: int, timeout: float) -> socket.socket:
    """A balancer may pick a host that has vanished. Only a new connection makes it pick again."""
    ends, waits = time.monotonic() + timeout, backoff(_FIRST_DIAL_S, _LONGEST_DIAL_S)
    while (left := ends - time.monotonic()) > 0:
        with suppress(TimeoutError):
            connected = socket.create_connection((host, port), min(next(waits), left))
            connected.settimeout(timeout)
            return connected
    raise TimeoutError


def _host_and_port(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or _PORTS[url.scheme]
