"""`act_batch` by way of the gateway: for `/v2`, and for an alias's rows of several policies."""

import asyncio
from collections.abc import Mapping
from urllib.parse import quote

from starlette.types import Scope

from policyserve import spaces
from policyserve.api import problems
from policyserve.api.aliases import mixes_spaces
from policyserve.api.fleet import Fleet, not_ready
from policyserve.api.limits import Limits
from policyserve.api.v1.descriptions import Description
from policyserve.client import batches
from policyserve.errors import InputError
from policyserve.wire.fields import Document
from policyserve.wire.observations import count_rows
from policyserve.wire.packing import pack, unpack


async def describe_all(fleet: Fleet, owners: Mapping[str, list[int]]) -> list[Description]:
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
    fleet: Fleet, scope: Scope, owners: Mapping[str, list[int]], query: Document, limits: Limits
) -> Document:
    """Each policy gets the rows that it owns. Gives their joined answer, or the first problem."""
    request_id = quote(problems.request_id(scope)).encode()

    async def ask(name: str, part: Document) -> Document:
        answer: Document = unpack(
            await fleet.relay(name, request_id + b" " + pack(part)), tuples=True
        )
        return answer

    if len(owners) == 1:
        return await ask(next(iter(owners)), query)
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
