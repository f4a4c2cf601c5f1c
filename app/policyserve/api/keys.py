"""API keys."""

import hmac
import os
from collections.abc import Iterable
from hashlib import blake2s

from policyserve.errors import UnauthorizedError

KEYS_VARIABLE = "POLICYSERVE_API_KEYS"
NO_AUTH_VARIABLE = "POLICYSERVE_ALLOW_NO_AUTH"


def keys_from_environment() -> list[str]:
    return [key for part in os.environ.get(KEYS_VARIABLE, "").split(",") if (key := part.strip())]


def allows_no_auth() -> bool:
    """Whether the server may listen beyond loopback without keys."""
    return os.environ.get(NO_AUTH_VARIABLE) == "1"


class KeyCheck:
    """With no keys, everyone is let in."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Digests are of one length, so the time of a comparison tells nothing about a key.
        self._digests = [blake2s(key.encode()).digest() for key in keys]
        self.has_keys = bool(self._digests)

    def __call__(self, authorization: bytes | None) -> None:
        if not self.has_keys:
            return
        scheme, _, key = (authorization or b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise _refused("no such header" if authorization is None else "another scheme")
        digest = blake2s(key.strip()).digest()
        matches = 0
        for known in self._digests:
            matches += hmac.compare_digest(digest, known)
        if not matches:
            raise _refused("a key that this server does not have")


def _refused(received: str) -> UnauthorizedError:
    return UnauthorizedError(f"Authorization: expected 'Bearer KEY', received {received}.")
