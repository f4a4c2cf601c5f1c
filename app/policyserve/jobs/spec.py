"""`spec.json`: everything that decides a job's data. Every later release must read it."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Final, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from policyserve.envs.redaction import redacted
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.rollouts.measures import Measure
from policyserve.wire.job_options import SPEC_OPTIONS, Format

T = TypeVar("T")

FORMAT_VERSION: Final = 3
"""2 added scenarios, measures and opponents, and 3 the sampler's rules."""
MOST_SHARDS = 256
MOST_SIDE_BY_SIDE = 64
DEFAULT_MAX_STEPS = 10_000

Redacted = AfterValidator(redacted)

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
    guarded: bool = False


class EnvRecord(Stored):
    name: Annotated[str, Redacted]
    config: Annotated[dict[str, Any], Redacted]
    """For people: what JSON cannot hold is only described."""
    config_hash: str
    """Also of a command that holds a secret."""


class ScenarioSpec(Stored):
    name: str
    config: Annotated[dict[str, Any], Redacted]
    """What it lays over the env's."""
    config_hash: str
    step_cap: int | None = None
    """Known once the job is planned."""


_Options: Any = create_model(
    "Options", **dict[str, Any]({name: (it.type, it.default) for name, it in SPEC_OPTIONS.items()})
)


class RequestedSpec(Stored, _Options):
    """What the user asked for."""

    policies: list[PolicySpec]
    env: EnvRecord
    record: Format | None
    scenarios: list[ScenarioSpec] = []
    measures: list[Measure] = []
    opponents: dict[str, PolicySpec] = {}
    """By the agent that each plays."""
    former: list["RequestedSpec"] = Field(default=[], exclude=True)
    """The same request as each earlier release hashed it."""

    @property
    def scenario_names(self) -> list[str | None]:
        """A job without scenarios has one with no name."""
        return [scenario.name for scenario in self.scenarios] or [None]

    @property
    def matches(self) -> list[tuple[PolicySpec, PolicySpec | None]]:
        return matches(self.policies, cross_play=self.cross_play)

    @property
    def has_sides(self) -> bool:
        return bool(self.opponents or self.cross_play)

    def opponent_in(self, match: tuple[PolicySpec, PolicySpec | None]) -> str:
        others = [match[1]] if match[1] else self.opponents.values()
        return ", ".join(dict.fromkeys(other.name for other in others))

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
        """What agrees only as far as an earlier release looked."""
        ours, theirs = self._identity(), other._identity()
        former = [it._identity() for it in other.former]
        return [k for k in ours if ours[k] != theirs[k] and any(ours[k] == it[k] for it in former)]

    def _identity(self) -> dict[str, Any]:
        return {
            "policy versions": [policy.version for policy in self.policies],
            "env": self.env.name,
            "env_config hash": self.env.config_hash,
            **{name: getattr(self, name) for name in SPEC_OPTIONS},
            "format": self.record,
            "scenarios": [f"{it.name} {it.config_hash}" for it in self.scenarios],
            "info": [f"{it.key}:{it.reduction}" for it in self.measures],
            "opponents": {agent: it.version for agent, it in self.opponents.items()},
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
    """Episodes from the first number up to the second, for each scenario in turn.

    A shard plays them in every match.
    """
    most_workers: int | None = None
    """1 for a simulator that was already running, which is one env."""
    minari: dict[str, Any] | None = None
    notes: Annotated[list[str] | None, Redacted] = None
    rules: SamplerRules | None = None
    """Only an earlier release's spec lacks these two: see `run/migrations.py`."""

    def episodes_of(self, shard: int) -> range:
        return range(*self.shards[shard])

    def scenario_of(self, shard: int) -> str | None:
        names = self.scenario_names
        return names[shard * len(names) // len(self.shards)]

    def step_cap_in(self, scenario: str | None) -> int:
        return {it.name: it.step_cap for it in self.scenarios}.get(scenario or "") or self.step_cap

    def renamed(self, requested: RequestedSpec) -> "JobSpec":
        """With the names that the same job's policies have now."""
        pairs = zip(self.policies, requested.policies, strict=True)
        policies = [held.model_copy(update={"name": given.name}) for held, given in pairs]
        return self.model_copy(update={"policies": policies})


def matches(policies: Sequence[T], *, cross_play: bool) -> list[tuple[T, T | None]]:
    """Each policy that is scored, with the one that it meets in cross-play."""
    others: Sequence[T | None] = policies if cross_play else [None]
    return [(policy, other) for other in others for policy in policies]


def plan_shards(episodes: int, side_by_side: int, most: int = MOST_SHARDS) -> list[tuple[int, int]]:
    """Enough shards to share out, each large enough to fill a forward pass where it can be."""
    wanted = max(_FEWEST_SHARDS, math.ceil(episodes / max(side_by_side, _FEWEST_SHARDS)))
    count = min(wanted, episodes, max(most, 1), MOST_SHARDS)
    return [(i * episodes // count, (i + 1) * episodes // count) for i in range(count)]
