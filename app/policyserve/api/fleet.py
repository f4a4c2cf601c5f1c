"""What the gateway needs to know of the policies behind it."""

from collections.abc import Mapping
from typing import Protocol

from policyserve.api.aliases import Alias
from policyserve.api.problems import unknown_policy
from policyserve.api.v1.descriptions import Description
from policyserve.errors import UnavailableError


class Fleet(Protocol):
    """`policies` and `aliases` are asked at every request, so they should answer from memory."""

    async def policies(self) -> Mapping[str, Description | None]:
        """Every configured ID, with its `PolicyApp.policy_description`, or None until it loads."""

    async def unready(self) -> list[str]:
        """What cannot answer now, by policy ID. The server is ready when this is empty."""

    def aliases(self) -> Mapping[str, Mapping[str, float]]:
        """For each alias, the weights of its policy IDs."""

    async def metrics(self) -> str:
        """Prometheus' text format."""

    async def relay(self, policy_id: str, body: bytes) -> bytes:
        """`PolicyApp.relay` in a replica. May raise UnavailableError or TooLargeError."""


async def find_alias(fleet: Fleet, name: str) -> Alias | None:
    """None if the name is a policy's own ID. Raises UnknownPolicyError if it is neither."""
    policies, aliases = await fleet.policies(), fleet.aliases()
    if name in policies:
        return None
    if name not in aliases:
        raise unknown_policy(name, [*policies, *aliases])
    return Alias(name, aliases[name], policies)


def not_ready(policy_id: str) -> UnavailableError:
    return UnavailableError(f"The policy {policy_id!r} is not ready yet.")
