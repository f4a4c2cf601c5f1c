"""The policies behind the gateway: what it knows of them, and how it relays a batch to them."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from policyserve import spaces
from policyserve.api import problems
from policyserve.api.aliases import Alias, mixes_spaces
from policyserve.api.calls import Head, Outcome, Request
from policyserve.api.descriptions import Description
from policyserve.api.limits import Limits
from policyserve.client import batches
from policyserve.errors import InputError, UnavailableError
from policyserve.wire.fields import Document
from policyserve.wire.observations import count_rows
from policyserve.wire.packing import pack, unpack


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

    async def relay(self, policy_id: str, requests: Sequence[Request]) -> list[Outcome]:
        """`calls.ask` of a replica's lane. May raise UnavailableError."""


async def find_alias(fleet: Fleet, name: str) -> Alias | None:
    """None if the name is a policy's own ID. Raises UnknownPolicyError if it is neither."""
    policies, aliases = await fleet.policies(), fleet.aliases()
    if name in policies:
        return None
    if name not in aliases:
        raise problems.unknown_policy(name, [*policies, *aliases])
    return Alias(name, aliases[name], policies)


def not_ready(policy_id: str) -> UnavailableError:
    return UnavailableError(f"The policy {policy_id!r} is not ready yet.")


async def describe_all(fleet: Fleet, owners: Collection[str]) -> list[Description]:
    """Raises unless these policies can answer one batch between them."""
    policies, described = await fleet.policies(), []
    for name in owners:
        if (description := policies.get(name)) is None:
            raise not_ready(name)
        described.append(description)
    if mixes_spaces(described):
        raise InputError(
            f"The rows belong to {sorted(owners)}, whose spaces differ. Send each its own rows."
        )
    return described


async def relay_batch(
    fleet: Fleet,
    path: str,
    request_id: bytes,
    owners: Mapping[str, list[int]],
    query: Document,
    limits: Limits,
) -> Document:
    """`act_batch` for an alias's rows of several policies.

    Each policy gets the rows that it owns. Gives their joined answer, or the first problem.
    """

    async def ask(name: str, part: Document) -> Document:
        head = Head(name, "act_batch", path).as_message(packed=True)
        [outcome] = await fleet.relay(name, [(head, request_id, pack(part))])
        return outcome if isinstance(outcome, dict) else unpack(outcome[1], tuples=True)

    space = spaces.from_json((await describe_all(fleet, owners))[0]["observation_space"])
    limits.check_rows(count := count_rows(space, query.get("observations")))
    columns = batches.by_row(space, query)
    if count != sum(map(len, owners.values())):
        raise InputError("act_batch takes states and episode_ids, each a list.")
    answers = await asyncio.gather(
        *(ask(name, query | batches.take(space, columns, rows)) for name, rows in owners.items())
    )
    for name, answer in zip(owners, answers, strict=True):
        if "code" in answer:
            return answer | {"detail": f"Among the rows of {name}: {answer['detail']}"}
    return batches.join(answers, [row for rows in owners.values() for row in rows])
