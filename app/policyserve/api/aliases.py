"""Aliases: names that share new episodes among policy IDs, by weight."""

import math
import random
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any

from policyserve import spaces
from policyserve.api.descriptions import Description
from policyserve.errors import InputError, StateVersionError, UnavailableError
from policyserve.policy.state.tokens import version_of
from policyserve.storage.yaml_file import as_number
from policyserve.wire.assignment import assign
from policyserve.wire.observations import mismatch
from policyserve.wire.splits import write_split

Aliases = Mapping[str, Mapping[str, float]]

SPACES = ("observation_space", "action_space")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_chance = random.SystemRandom()


def check_aliases(aliases: Any) -> dict[str, dict[str, float]]:
    """An operator's `{alias: {policy ID: weight}}`."""
    if not isinstance(aliases, Mapping):
        raise mismatch("aliases", "a map from each alias to its weights", aliases)
    for alias, weights in aliases.items():
        if not isinstance(alias, str) or not _NAME.fullmatch(alias):
            raise mismatch("aliases", f"names that match {_NAME.pattern}", alias)
        if not isinstance(weights, Mapping):
            raise mismatch(f"aliases.{alias}", "a map from policy ID to weight", weights)
        for policy_id, given in weights.items():
            weight = as_number(given)
            if not isinstance(policy_id, str) or policy_id in aliases:
                raise mismatch(f"aliases.{alias}", "policy IDs, not aliases", policy_id)
            if type(weight) not in (int, float) or not 0 <= weight < math.inf:
                raise mismatch(f"aliases.{alias}.{policy_id}", "a weight of 0 or more", weight)
        if not any(map(float, weights.values())):
            raise InputError(f"aliases.{alias}: expected a weight above 0, received none.")
    return {
        alias: {policy_id: float(weight) for policy_id, weight in weights.items()}
        for alias, weights in aliases.items()
    }


def mixes_spaces(descriptions: Iterable[Description | None]) -> bool:
    """Whether no one env could play them all. Bounds may differ."""
    known = [description for description in descriptions if description]
    for one, other in pairwise(known):
        if any(one[kind] != other[kind] for kind in SPACES):
            both = "modules" in one and "modules" in other
            if modules_differ(*(modules_of(it) if both else [it] for it in (one, other))):
                return True
    return False


def modules_of(description: Description) -> list[Description]:
    return list(description["modules"].values()) if "modules" in description else [description]


def modules_differ(one: list[Description], other: list[Description]) -> bool:
    def pairs(modules: list[Description]) -> list[Any]:
        return [tuple(spaces.from_json(it[kind]) for kind in SPACES) for it in modules]

    return not spaces.same_kinds(pairs(one), pairs(other))


@dataclass(frozen=True)
class Alias:
    """As it stands at one moment."""

    name: str
    configured: Mapping[str, float]
    policies: Mapping[str, Description | None]

    @cached_property
    def weights(self) -> dict[str, float]:
        """Who takes new episodes. A policy that is still loading waits, if another can."""
        wanted = {p: w for p, w in self.configured.items() if w > 0 and p in self.policies}
        if not wanted:
            raise UnavailableError(
                f"The alias {self.name!r} names {sorted(self.configured)}, and none of those that "
                "have a weight is served."
            )
        if mixes_spaces(self.policies[p] for p in wanted):
            raise UnavailableError(
                f"The alias {self.name!r} shares episodes among {sorted(wanted)}, whose spaces "
                "differ. Its operator must give weight only to policies of one env."
            )
        return {p: w for p, w in wanted.items() if self.policies[p]} or wanted

    def split(self) -> str | None:
        """What a policy logs of being chosen now. None if they keep no log."""
        with suppress(UnavailableError):  # an episode under way can still finish
            weights = self.weights
            if any((self.policies[p] or {}).get("keeps_log") for p in weights):
                return write_split(self.name, weights)
        return None

    @cached_property
    def versions(self) -> dict[str, str]:
        """Who can finish each version's episodes. It need not be behind the alias any more."""
        by_weight = sorted(self.policies, key=lambda p: self.configured.get(p, -1))
        ready = [(p, known) for p in by_weight if (known := self.policies[p])]
        earlier = {version: p for p, it in ready for version in it.get("earlier_versions", ())}
        return earlier | {it["version"]: p for p, it in ready if "version" in it}

    def share_out(
        self, states: Iterable[Any] = (), episode_ids: Iterable[Any] = ()
    ) -> dict[str, list[int]]:
        """Each policy's rows. A row's token decides, or else its episode's ID, or else chance."""
        rows = [
            (version_of(state), episode if isinstance(episode, str) else None)
            for state, episode in zip_longest(states, episode_ids)
        ]
        if all(row == (None, None) for row in rows):  # one draw, so that it can be redirected
            return {_draw(self.weights): list(range(len(rows)))}
        holders = self._holders({version for version, _ in rows if version})
        weights = {} if all(version for version, _ in rows) else self.weights
        owners: dict[str, list[int]] = {}
        for row, (version, episode) in enumerate(rows):
            if version:
                owner = self._holder(version, episode) or holders[version]
            else:
                owner = _draw(weights) if episode is None else assign(episode, weights)
            owners.setdefault(owner, []).append(row)
        return owners

    def _holders(self, made_by: set[str]) -> dict[str, str]:
        holders = self.versions
        if lost := sorted(made_by - holders.keys()):
            if waiting := [p for p, known in self.policies.items() if not known]:
                raise UnavailableError(
                    f"No ready policy has the state's version, {lost[0]}, but one of {waiting} may."
                )
            raise StateVersionError(
                f"state: expected a token of a version that is served, {sorted(holders)}, "
                f"received one of version {lost[0]}. Start a new episode with null."
            )
        return holders

    def _holder(self, version: str, episode_id: str | None) -> str | None:
        """Two IDs may serve one version. The episode then stays with the one that it began on."""
        alike = {
            p: weight
            for p, weight in self.configured.items()
            if weight and (known := self.policies.get(p)) and known["version"] == version
        }
        return assign(episode_id, alike) if alike and episode_id is not None else None


def _draw(weights: Mapping[str, float]) -> str:
    return _chance.choices(list(weights), list(weights.values()))[0]
