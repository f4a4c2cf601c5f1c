"""How a running server routes an alias."""

import time
from collections.abc import Callable
from typing import Any

from policyserve.api.descriptions import Description
from policyserve.client import Client
from policyserve.client.sockets import blocking
from policyserve.errors import ServerError, UnavailableError
from policyserve.serving.promotion.alias_file import Weights, same_split, shares

_POLL_S = 0.1
_QUIET_S = 2  # a local server has usually followed by then
_ADVISE_AFTER_S = 20  # KubeRay passes a change on in a few seconds
_ANSWERS_IN_A_ROW = 10  # each gateway replica takes a change in its own time


class Routing(Client):
    def served(self) -> dict[str, Description]:
        """The policies that are ready."""
        return {it["id"]: it for it in self._listing()["policies"] if it["ready"]}

    def wait(
        self,
        alias: str,
        weights: Weights,
        timeout_s: float,
        tell: Callable[[str], None],
        advice: str,
    ) -> None:
        """It tells each thing that it waits for once, and gives `advice` if that takes long."""
        started, in_a_row, told = time.monotonic(), 0, set()
        while in_a_row < _ANSWERS_IN_A_ROW:
            time.sleep(_POLL_S)
            difference = self._difference(alias, weights)
            in_a_row = 0 if difference else in_a_row + 1
            if not difference:
                continue
            waited = time.monotonic() - started
            if waited > timeout_s:
                raise ServerError(
                    f"The file is saved, but after {timeout_s:g} s {difference} {advice}"
                )
            for line, after_s in ((f"Waiting: {difference}", _QUIET_S), (advice, _ADVISE_AFTER_S)):
                if waited > after_s and line not in told:
                    told.add(line)
                    tell(line)

    def _difference(self, alias: str, weights: Weights) -> str | None:
        self.close()  # a new connection may reach another replica
        try:
            listing = self._listing()
        except UnavailableError as error:
            return f"the server does not answer. {error}"
        routed = listing["aliases"].get(alias, {})
        ready = {it["id"]: it["ready"] for it in listing["policies"]}
        reasons = [
            f"{name} is not ready" if name in ready else f"it has no policy {name}"
            for name in shares(weights)
            if not ready.get(name)
        ]
        if not same_split(routed, weights):
            reasons.insert(0, f"the server still sends {alias} to {describe(routed)}")
        return f"{', and '.join(reasons)}." if reasons else None

    async def _ask(self) -> dict[str, Any]:
        return self._ours((await self._session.get("/v1/policies")).document, "aliases")

    _listing = blocking(_ask)


def describe(weights: Weights) -> str:
    return ", ".join(f"{name} ({it:g}%)" for name, it in shares(weights).items()) or "nothing"
