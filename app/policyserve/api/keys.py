"""API keys, and what each may do."""

import hmac
import os
from collections.abc import Iterable
from hashlib import blake2s

from policyserve.api.problems import ForbiddenError
from policyserve.errors import UnauthorizedError

KEYS_VARIABLE = "POLICYSERVE_API_KEYS"
ACT_KEYS_VARIABLE = "POLICYSERVE_ACT_KEYS"
NO_AUTH_VARIABLE = "POLICYSERVE_ALLOW_NO_AUTH"

_ACT_PATHS = ("/v1/policies/", "/v2/")
"""Under these, policies are described, act and take rewards. Any other route needs a full key."""


def keys_from_environment(variable: str = KEYS_VARIABLE) -> list[str]:
    return [key for part in os.environ.get(variable, "").split(",") if (key := part.strip())]


def allows_no_auth() -> bool:
    """Whether the server may listen beyond loopback without keys."""
    return os.environ.get(NO_AUTH_VARIABLE) == "1"


class KeyCheck:
    """With no keys of either kind, everyone is let in."""

    def __init__(self, keys: Iterable[str] | None = None) -> None:
        """`keys` stands in for POLICYSERVE_API_KEYS."""
        self._full = _digests(keys_from_environment() if keys is None else keys)
        self._act = _digests(keys_from_environment(ACT_KEYS_VARIABLE))
        self.has_keys = bool(self._full or self._act)

    def __call__(self, authorization: bytes | None, path: str) -> None:
        """`path` is without the server's root path."""
        if not self.has_keys:
            return
        scheme, _, key = (authorization or b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise _refused("no such header" if authorization is None else "another scheme")
        digest = blake2s(key.strip()).digest()
        if _is_among(digest, self._full):
            return
        if not _is_among(digest, self._act):
            raise _refused("a key that this server does not have")
        if not f"{path}/".startswith(_ACT_PATHS):
            raise ForbiddenError(
                f"Authorization: expected a key from {KEYS_VARIABLE}, received one that may only "
                "act and report rewards."
            )


def _digests(keys: Iterable[str]) -> list[bytes]:
    """They are of one length, so the time of a comparison tells nothing about a key."""
    return [blake2s(key.encode()).digest() for key in keys]


def _is_among(digest: bytes, known: list[bytes]) -> bool:
    matches = 0
    for other in known:
        matches += hmac.compare_digest(digest, other)
    return matches > 0


def _refused(received: str) -> UnauthorizedError:
    return UnauthorizedError(f"Authorization: expected 'Bearer KEY', received {received}.")
