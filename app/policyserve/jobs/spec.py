"""`spec.json`: everything that decides a job's data. Every later release must read it."""

import math
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION: Final = 1
MOST_SHARDS = 256
MOST_SIDE_BY_SIDE = 64
DEFAULT_MAX_STEPS = 10_000

Format = Literal["columns", "episodes", "minari"]

_FEWEST_SHARDS = 8


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class PolicySpec(Stored):
    name: str
    source: str
    version: str
    algorithm: str
    modules: dict[str, str]
    """The version of each."""
    agents: dict[str, str] | None = None
    """Each agent's module, where there are several and that never varies."""


class EnvRecord(Stored):
    name: str
    config: dict[str, Any]
    """For people: what JSON cannot hold is only described."""
    config_hash: str


class RequestedSpec(Stored):
    """What the user asked for."""

    policies: list[PolicySpec]
    env: EnvRecord
    episodes: int
    seed: int
    max_steps: int | None
    explore: bool
    record: Format | None
    former: dict[str, Any] = Field(default={}, exclude=True)
    """The parts of the identity that the first release hashed otherwise, as it had them."""

    def differences(self, other: "RequestedSpec") -> list[str]:
        """Empty if they are the same job. A policy may be moved or renamed."""
        ours, theirs = self._identity(), other._identity()
        unsure = self.unsure_of(other)
        found = [
            f"{k} {ours[k]}, not {theirs[k]}"
            for k in ours
            if ours[k] != theirs[k] and k not in unsure
        ]
        return found or [
            f"agents {a.agents}, not {b.agents}"
            for a, b in zip(self.policies, other.policies, strict=True)
            if a.agents and b.agents and a.agents != b.agents
        ]

    def unsure_of(self, other: "RequestedSpec") -> list[str]:
        """What agrees only as far as the first release looked: by the types of its objects."""
        return [key for key, value in other.former.items() if self._identity()[key] == value]

    def _identity(self) -> dict[str, Any]:
        return {
            "policy versions": [policy.version for policy in self.policies],
            "env": self.env.name,
            "env_config hash": self.env.config_hash,
            "episodes": self.episodes,
            "seed": self.seed,
            "max_steps": self.max_steps,
            "explore": self.explore,
            "format": self.record,
        }


class JobSpec(RequestedSpec):
    """What was requested, with what the probe found and the plan that follows from it."""

    format_version: int = FORMAT_VERSION
    step_cap: int
    """`max_steps`, or else the env's own limit, or else the default."""
    multi_agent: bool
    repeatable: bool
    side_by_side: int
    """How many envs a worker steps at once."""
    shards: list[tuple[int, int]]
    """Episodes from the first number up to the second. A shard plays them with every policy."""
    minari: dict[str, Any] | None = None
    notes: list[str] | None = None
    """What planning found that the user should know. None in a job of the first release."""

    def episodes_of(self, shard: int) -> range:
        return range(*self.shards[shard])


def plan_shards(episodes: int, side_by_side: int) -> list[tuple[int, int]]:
    """Enough shards to share out, each large enough to fill a forward pass where it can be."""
    wanted = max(_FEWEST_SHARDS, math.ceil(episodes / max(side_by_side, _FEWEST_SHARDS)))
    count = min(wanted, episodes, MOST_SHARDS)
    return [(i * episodes // count, (i + 1) * episodes // count) for i in range(count)]
