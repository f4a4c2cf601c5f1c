"""Where a server is, and the way to it: straight, or through the proxy in HTTPS_PROXY."""

import base64
import socket
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from policyserve.errors import InputError


class Address(NamedTuple):
    host: str
    port: int
    tls: bool


def parse_url(url: Any) -> tuple[Address, str, str]:
    """The address, the Host header, and the path that an ingress puts before ours."""
    expected = "url: expected a server's address such as 'http://127.0.0.1:8000', received"
    if isinstance(url, str) and "@" in url:
        raise InputError(f"{expected} one with a user name. Pass the key as api_key.")
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        tls = {"http": False, "https": True}[parts.scheme]
        address = Address(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        is_sound = address.host.encode("idna") and not (parts.query or " " in parts.geturl())
    except (AttributeError, KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise InputError(f"{expected} {url!r}.")
    if "/v1/policies" in parts.path:
        raise InputError(f"{expected} a policy's. Drop the path, and call .policy(ID).")
    return address, parts.netloc, parts.path.rstrip("/")


def dial(address: Address, timeout: float) -> socket.socket:
    """A TCP connection to the server, before any TLS."""
    proxy = getproxies().get("https") if address.tls else None
    if not proxy or proxy_bypass(f"{address.host}:{address.port}"):
        return socket.create_connection((address.host, address.port), timeout)
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        tunnel = HTTPConnection(parts.hostname, parts.port or 80, timeout)
    except (ValueError, HTTPException):
        # Its text is not repeated, because it may hold a password.
        raise InputError("HTTPS_PROXY: expected http://[USER:PASSWORD@]HOST[:PORT].") from None
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {login}"} if parts.username else {}
    tunnel.set_tunnel(address.host, address.port, headers)
    try:
        tunnel.connect()
    except (OSError, HTTPException) as error:
        tunnel.close()
        raise ConnectionError(f"through HTTPS_PROXY, {parts.hostname}: {error}") from error
    assert tunnel.sock is not None
    return tunnel.sock
