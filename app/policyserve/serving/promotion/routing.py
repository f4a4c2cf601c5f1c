"""How a running server routes an alias."""

import time
from typing import Any

from policyserve.api.descriptions import Description
from policyserve.client import Client
from policyserve.client.sockets import blocking
from policyserve.errors import ServerError, UnavailableError
from policyserve.serving.promotion.alias_file import Weights, same_split, shares

_POLL_S = 0.1
_ANSWERS_IN_A_ROW = 10  # each gateway replica takes a change in its own time


class Routing(Client):
    def served(self) -> dict[str, Description]:
        """The policies that are ready."""
        return {it["id"]: it for it in self._listing()["policies"] if it["ready"]}

    def wait(self, alias: str, weights: Weights, timeout_s: float) -> None:
        ends, in_a_row = time.monotonic() + timeout_s, 0
        while in_a_row < _ANSWERS_IN_A_ROW:
            time.sleep(_POLL_S)
            difference = self._difference(alias, weights)
            in_a_row = 0 if difference else in_a_row + 1
            if difference and time.monotonic() > ends:
                raise ServerError(
                    f"The file is saved, but after {timeout_s:g} s {difference} Check that the "
                    "server has been given this file, and whether its log refuses it."
                )

    def _difference(self, alias: str, weights: Weights) -> str | None:
        self.close()  # a new connection may reach another replica
        try:
            listing = self._listing()
        except UnavailableError as error:
            return f"the server does not answer. {error}"
        routed = listing["aliases"].get(alias, {})
        if not same_split(routed, weights):
            return f"the server still sends {alias} to {describe(routed)}."
        ready = {it["id"] for it in listing["policies"] if it["ready"]}
        waiting = sorted(shares(weights).keys() - ready)
        return f"{', '.join(waiting)} is not ready." if waiting else None

    async def _ask(self) -> dict[str, Any]:
        return self._ours((await self._session.get("/v1/policies")).document, "aliases")

    _listing = blocking(_ask)


def describe(weights: Weights) -> str:
    return ", ".join(f"{name} ({it:g}%)" for name, it in shares(weights).items()) or "nothing"
