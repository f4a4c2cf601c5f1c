"""Which module plays an agent. Serving, evaluation and the readers all ask here."""

import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from policyserve.errors import CheckpointError
from policyserve.policy.fingerprint import fingerprint

AgentMapping = Callable[[Any, str], str]
"""From an agent's ID and its episode's ID to the ID of the module that acts for it."""

_TRIALS = 200
_NUMBERED_AGENTS, _TRIALS_EACH = 32, 16


class EpisodeId(str):
    """All the agents of an episode must be asked about with one, or two may get the same side."""

    @classmethod
    def of(cls, seed: int | None) -> "EpisodeId":
        return cls(secrets.token_hex(16) if seed is None else fingerprint(seed) * 2)

    def __hash__(self) -> int:
        """Self-play mappings pick sides by `hash(episode.id_)`, which a str varies by process."""
        return int(self[:15], 16)


def module_for(
    agent: Any, episode: EpisodeId | None, assigned: Mapping[str, str], mapping: AgentMapping | None
) -> str | None:
    """`assigned` goes before the mapping. None if neither tells."""
    if str(agent) in assigned:
        return assigned[str(agent)]
    return None if mapping is None or episode is None else mapping(agent, episode)


def possible_modules(agent: Any, mapping: AgentMapping, trials: int = _TRIALS) -> set[str]:
    """Those that the agent gets over many episodes."""
    return {mapping(agent, EpisodeId.of(seed)) for seed in range(trials)}


def takes_integers(mapping: AgentMapping, modules: Collection[str]) -> bool:
    """Whether it was written for the agent 0 and not "0", which JSON's keys cannot tell apart.

    Given the wrong one, a mapping raises, or takes the same branch for every agent.
    """

    def reached(kind: type) -> int:
        found: set[str] = set()
        for number in range(_NUMBERED_AGENTS):
            with suppress(CheckpointError):
                found |= possible_modules(kind(number), mapping, _TRIALS_EACH)
        return len(found.intersection(modules))

    return reached(int) > reached(str)
