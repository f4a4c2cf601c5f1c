"""Who can reach the server: its address, the keys that it asks for, and the pages it allows."""

import errno
import ipaddress
import os
import socket

from policyserve.api.keys import (
    KEYS_VARIABLE,
    NO_AUTH_VARIABLE,
    KeyCheck,
    allows_no_auth,
)
from policyserve.api.origins import origins_from_environment
from policyserve.errors import InputError

_BACKLOG = 4096


def check_exposure(host: str) -> None:
    origins_from_environment()  # a misspelt one is refused before anything starts
    if KeyCheck().has_keys or allows_no_auth() or _is_loopback(host):
        return
    raise InputError(
        f"Host {host} can be reached from other machines, and no API key is set. Set "
        f"{KEYS_VARIABLE}, or serve without keys by passing --allow-no-auth to `policyserve serve` "
        f"(elsewhere, by setting {NO_AUTH_VARIABLE}=1)."
    )


def resolve_host(host: object) -> str:
    try:
        return socket.gethostbyname(host)  # type: ignore[arg-type]
    except (OSError, TypeError, ValueError):
        raise InputError(
            "host: expected an IPv4 address or a name of this machine, such as 127.0.0.1 or "
            f"0.0.0.0, received {host!r}."
        ) from None


def check_port(host: str, port: object) -> None:
    """HAProxy would share a port with another HAProxy, and each would get half the requests."""
    if type(port) is not int or not 0 < port < 2**16:
        raise InputError(f"port: expected a whole number from 1 to 65535, received {port!r}.")
    listen(host, port).close()


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=_BACKLOG)
    except OSError as error:
        remedy = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
        raise InputError(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0).lower()}. "
            f"Choose another with {remedy}."
        ) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
