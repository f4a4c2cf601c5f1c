"""Which policy behind an alias each episode belongs to."""

import random
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from policyserve.client.session import Session
from policyserve.errors import ServerError, UnknownPolicyError
from policyserve.wire.assignment import assign

_MARK = "alias:"
"""A stateless policy makes no token, so its episodes carry this and its ID as their state.
Stateless policies ignore it. A stateful one refuses it, rather than join an episode midway."""

_chance = random.SystemRandom()


class AliasRoutes:
    def __init__(self, session: Session, alias: str) -> None:
        self._session = session
        self._alias = alias
        self._holders: dict[str, str] = {}

    async def choose(
        self, states: Sequence[Any], episode_ids: Sequence[Any], refresh: bool
    ) -> tuple[list[str], dict[str, str]]:
        """A policy ID for each state, and the fields that tell its log how it was chosen.

        Only an episode's first step asks the server. `refresh` is for when an ID has gone: nothing
        remembered is trusted.
        """
        known = [None if refresh else self._remembered(state) for state in states]
        if None not in known:
            return known, {}  # type: ignore[return-value]
        answer = await self._session.get(policy_path(self._alias))
        if answer.location is None:  # the alias has become an ID
            return [self._alias] * len(states), {}
        weights, holders = alias_table(answer.document)
        # A policy that is restarting drops out of the table, but its episodes can wait for it.
        self._holders = holders if refresh else self._holders | holders
        present = {*weights, *holders.values()}
        chosen = _chance.choices(list(weights), list(weights.values()), k=len(states))
        for row, state in enumerate(states):
            holder = self._remembered(state)
            if _version_of(state):
                chosen[row] = holder or self._alias  # which will say why it cannot go on
            elif holder and holder in present:
                chosen[row] = holder
            elif isinstance(episode_ids[row], str):
                chosen[row] = assign(episode_ids[row], weights)
        split = answer.document.get("split")
        return chosen, {"split": split} if split else {}

    def _remembered(self, state: Any) -> str | None:
        if _is_mark(state):
            return str(state.removeprefix(_MARK))
        return self._holders.get(_version_of(state))


def mark(policy_id: str) -> str:
    return _MARK + policy_id


def _is_mark(state: Any) -> bool:
    return isinstance(state, str) and state.startswith(_MARK)


def alias_table(document: Any) -> tuple[dict[str, float], dict[str, str]]:
    """The weights of the policies that take new episodes, and the holder of each version."""
    try:
        return document["weights"], document["versions"]
    except (TypeError, KeyError):
        raise ServerError("The server redirected the client elsewhere. Check the URL.") from None


def policy_path(policy_id: Any) -> str:
    if not isinstance(policy_id, str) or not policy_id.strip("./"):
        raise UnknownPolicyError(f"policy: expected an ID, received {policy_id!r}.")
    return f"/v1/policies/{quote(policy_id, safe='', errors='replace')}"


def _version_of(state: Any) -> str:
    """A token starts with `<format>.<version>.`; anything else is the server's to refuse."""
    parts = state[:32].split(".") if isinstance(state, str) and not _is_mark(state) else ()
    return parts[1] if len(parts) > 2 else ""
