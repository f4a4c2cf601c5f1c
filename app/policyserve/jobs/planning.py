"""From a loaded job to a spec. Whatever can be found wrong before any work is found here."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from policyserve import nests, spaces
from policyserve.checkpoints.base import Evaluation
from policyserve.checkpoints.imports import Imported, import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.envs import EnvMaker, EnvSpec
from policyserve.errors import EnvError, InputError
from policyserve.jobs.report import caveats
from policyserve.jobs.spec import (
    DEFAULT_MAX_STEPS,
    MOST_SIDE_BY_SIDE,
    EnvRecord,
    Format,
    JobSpec,
    PolicySpec,
    RequestedSpec,
    plan_shards,
)
from policyserve.policy.fingerprint import fingerprint, former_fingerprint
from policyserve.rollouts.datasets import minari_episodes
from policyserve.rollouts.env_probe import Findings, TapingPool, probe
from policyserve.rollouts.envs import global_rng
from policyserve.rollouts.envs.watchdog import watched
from policyserve.rollouts.players.lineup import Lineup
from policyserve.wire.observations import describe_value

DEFAULT_STEP_TIMEOUT_S = 30.0

_SIDE_BY_SIDE_BYTES = 2**18
"""Large observations gain little from batching, and their envs tend to be large too."""


@dataclass(frozen=True)
class LoadedPolicy:
    imported: Imported = field(default_factory=Imported, kw_only=True)
    """First, so that a worker imports these before it unpickles the rest."""
    name: str
    source: str
    lineup: Lineup
    env: EnvSpec
    trained_env: EnvSpec = field(default_factory=lambda: EnvSpec(None))
    evaluation: Evaluation = field(default_factory=Evaluation)
    partial: bool = False
    """It is one module of a multi-agent run, and the user did not say that it plays all sides."""

    @classmethod
    def open(
        cls,
        name: str | None,
        source: Any,
        options: SourceOptions,
        module_id: str | None = None,
        agents: Mapping[str, str] | None = None,
        device: str = "auto",
    ) -> "LoadedPolicy":
        checkpoint = open_checkpoint(source, options)
        lineup = Lineup.of(checkpoint, module_id, agents or {}, device)
        where = str(checkpoint.location)
        env = trained = checkpoint.env.opened()
        if options.env_config is not None:
            trained = checkpoint.trained_env
        return cls(
            name or where,
            where,
            lineup,
            env,
            EnvSpec(checkpoint.trained_env.name, trained.config),
            checkpoint.evaluation,
            checkpoint.partial and module_id is None and len(checkpoint.module_ids) == 1,
            imported=import_modules(options.imports),
        )


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    episodes: int
    seed: int = 0
    max_steps: int | None = None
    explore: bool = False
    record: Format | None = None
    envs_per_worker: int | None = None
    step_timeout_s: float = DEFAULT_STEP_TIMEOUT_S

    def __post_init__(self) -> None:
        check_whole("episodes", self.episodes, 1, 10**9)
        check_whole("seed", self.seed, 0, 2**63 - 1 - self.episodes)
        for name in ("max_steps", "envs_per_worker"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), 1, 2**62)
        if not isinstance(self.explore, bool):
            raise InputError(f"explore: expected a bool, received {describe_value(self.explore)}.")
        if not (isinstance(self.step_timeout_s, int | float) and self.step_timeout_s >= 0):
            received = describe_value(self.step_timeout_s)
            raise InputError(f"step_timeout: expected seconds, or 0 for none, received {received}.")
        if self.record not in (None, *get_args(Format)):
            raise InputError(
                f"format: expected one of {get_args(Format)}, received {self.record!r}."
            )
        if self.record == "minari":
            minari_episodes.check_minari_installed()


def check_whole(name: str, value: Any, least: int, most: int) -> None:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        raise InputError(
            f"{name}: expected a whole number from {least} to {most}, received "
            f"{describe_value(value)}."
        )


@dataclass(frozen=True)
class LoadedJob:
    """Loaded policies and what to do with them. With cloudpickle it can go to a worker."""

    policies: Sequence[LoadedPolicy]
    settings: JobSettings
    make_env: EnvMaker = field(init=False)
    config_hash: str = field(init=False)
    """Taken once, since a copy of an object need not hash as the original does."""

    def __post_init__(self) -> None:
        if self.settings.record and len(self.policies) != 1:
            raise InputError(f"Recording takes one policy, and {len(self.policies)} were given.")
        if self.settings.explore:
            for policy in self.policies:
                policy.lineup.check_can_explore()
        object.__setattr__(self, "make_env", _common_env(self.policies).maker(whole_games=True))
        # A config that cannot be read is like no other, so its job is never taken for another.
        config_hash = fingerprint(self.make_env.spec.config, unreadable=uuid.uuid4().hex)
        object.__setattr__(self, "config_hash", config_hash)

    def notes(self, multi_agent: bool) -> list[str]:
        notes: list[str] = []
        played, explore = self.make_env.spec, self.settings.explore
        for it in self.policies:
            notes += caveats.other_env(it.name, it.trained_env, played)
            notes += caveats.unused_evaluation(
                it.name, it.evaluation, it.trained_env, played, explore
            )
            if multi_agent and it.partial:
                notes.append(caveats.every_agent(it.name, it.lineup.sole_module()))
        return notes

    def requested_spec(self) -> RequestedSpec:
        env, settings = self.make_env.spec, self.settings
        assert env.name is not None
        lineups, former = [policy.lineup for policy in self.policies], dict[str, Any]()
        if any(lineup.former_version != lineup.version for lineup in lineups):
            former["policy versions"] = [lineup.former_version for lineup in lineups]
        if (former_hash := former_fingerprint(env.config)) != self.config_hash:
            former["env_config hash"] = former_hash
        return RequestedSpec(
            policies=[_describe(policy) for policy in self.policies],
            env=EnvRecord(name=env.name, config=_plain(env.config), config_hash=self.config_hash),
            episodes=settings.episodes,
            seed=settings.seed,
            max_steps=settings.max_steps,
            explore=settings.explore,
            record=settings.record,
            former=former,
        )


def plan(job: LoadedJob, should_stop: Callable[[], bool] = lambda: False) -> JobSpec:
    settings, findings = job.settings, _probe(job, should_stop)
    step_cap = settings.max_steps or findings.own_step_limit or DEFAULT_MAX_STEPS
    width = 1
    if findings.side_by_side:
        width = settings.envs_per_worker or _width_for(job.policies[0].lineup)
    minari = None
    if settings.record == "minari":
        minari_episodes.check_minari_can_hold(findings.multi_agent, step_cap)
        lineup = job.policies[0].lineup
        minari = minari_episodes.describe_for_minari(lineup.actors[lineup.sole_module()])
    return JobSpec(
        **dict(job.requested_spec()),
        step_cap=step_cap,
        multi_agent=findings.multi_agent,
        repeatable=findings.repeatable,
        side_by_side=width,
        shards=plan_shards(int(settings.episodes), int(width)),
        minari=minari,
        notes=job.notes(findings.multi_agent) + [caveats.WHOLE_GAMES] * findings.whole_games,
    )


def _probe(job: LoadedJob, should_stop: Callable[[], bool]) -> Findings:
    settings, pool = job.settings, TapingPool(job.make_env)

    def work() -> Findings:
        try:
            return probe(
                [policy.lineup for policy in job.policies],
                pool,
                range(settings.seed, settings.seed + settings.episodes),
                max_steps=settings.max_steps,
                explore=settings.explore,
                only_one_env=settings.envs_per_worker == 1,
            )
        finally:
            pool.close()

    with global_rng.preserved():
        return watched(work, pool, settings.step_timeout_s, should_stop)


def _width_for(lineup: Lineup) -> int:
    examples = [spaces.examples(actor.observation_space, 1) for actor in lineup.actors.values()]
    size = sum(leaf.nbytes for leaf in nests.leaves(examples))
    return int(np.clip(_SIDE_BY_SIDE_BYTES // max(size, 1), 1, MOST_SIDE_BY_SIDE))


def _common_env(policies: Sequence[LoadedPolicy]) -> EnvSpec:
    """Scores from different envs cannot be ranked. A source that names no env goes along."""
    first, *others = [policy for policy in policies if policy.env.name] or policies[:1]
    for other in others:
        a, b = first.env, other.env
        if a.name != b.name or fingerprint(a.config) != fingerprint(b.config):
            raise EnvError(
                f"{first.name} would play {a.name} with {dict(a.config)}, but {other.name} "
                f"would play {b.name} with {dict(b.config)}. Give --env and --env-config to "
                "compare them on one env, or evaluate them apart."
            )
    return first.env


def _describe(policy: LoadedPolicy) -> PolicySpec:
    lineup = policy.lineup
    return PolicySpec(
        name=policy.name,
        source=policy.source,
        version=lineup.version,
        algorithm=next(iter(lineup.actors.values())).algorithm,
        modules=lineup.versions,
        agents=dict(lineup.agents) if lineup.agents else None,
    )


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    text = json.dumps(nests.to_plain(dict(config)), default=caveats.describe)
    return dict(json.loads(text, parse_constant=str))
