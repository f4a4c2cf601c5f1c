"""A job with its sources opened: who plays whom, on which envs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gymnasium.spaces import Dict

from policyserve import envs
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.imports import Imported, import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.checkpoints.training.run import Evaluation
from policyserve.envs import EnvMaker, EnvSpec, global_rng, redaction
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.envs.simulators.factories import Simulators, simulators_named
from policyserve.errors import EnvError, InputError
from policyserve.jobs import identity
from policyserve.jobs.report import caveats
from policyserve.jobs.settings import JobSettings, check_sources
from policyserve.jobs.spec import EnvRecord, PolicySpec, RequestedSpec, ScenarioSpec, matches
from policyserve.policy.agents.mapping import takes_integers
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.versions import Versions, known_versions
from policyserve.rollouts.envs.pool import EnvPool
from policyserve.rollouts.envs.sub_envs import make_as_sampled
from policyserve.rollouts.episodes import Play
from policyserve.rollouts.players.baselines import Baseline, Trained
from policyserve.rollouts.players.lineup import Lineup, PolicyActor
from policyserve.rollouts.playing import play_episodes
from policyserve.storage import Location
from policyserve.verification.owners_envs import OwnersEnvs
from policyserve.verification.references import has_release, why_no_release
from policyserve.wire.job_options import SPEC_OPTIONS


@dataclass(frozen=True, kw_only=True)
class CheckpointOrigin:
    """The checkpoint behind a job's policy, which RLlib plays for the check."""

    location: Location
    options: SourceOptions
    has_callbacks: bool
    python: str | None = None
    """The interpreter whose RLlib plays it, if not this one."""
    module_id: str | None = None
    """Of a `Policy` that the caller loaded, which plays under the default ID."""
    has_changed: Callable[[], bool] | None = None
    """Whether the files are no longer those that such a policy was loaded from."""

    def lineup_to_check(self, lineup: Lineup) -> Lineup:
        """Under RLlib's names, and without the guards, which RLlib does not have."""
        actors: dict[str, Any] = dict(lineup.actors)
        actors = {
            name: replace(it, guards=None) if it.guards else it for name, it in actors.items()
        }
        if self.module_id is not None:
            return Lineup.alone(self.module_id, *actors.values())
        return replace(lineup, actors=actors)


@dataclass(frozen=True)
class LoadedPolicy:
    imported: Imported = field(default_factory=Imported, kw_only=True)
    """First, so that a worker imports these before it unpickles the rest."""
    name: str
    source: str
    lineup: Lineup | Baseline
    env: EnvSpec
    trained_env: EnvSpec = field(default_factory=lambda: EnvSpec(None))
    evaluation: Evaluation = field(default_factory=Evaluation)
    partial: bool = False
    """It is one module of a multi-agent run, and the user did not say that it plays all sides."""
    brings_env: bool = True
    """False for a baseline or a URL, whose `env` holds only where no source brings one."""
    origin: CheckpointOrigin | None = None
    why_unchecked: str | None = "It is not a checkpoint, so RLlib cannot play it."
    """Why it has no origin."""
    owners_envs: OwnersEnvs | None = None
    """Makes its env, where that runs in another Python."""

    @classmethod
    def open(
        cls,
        name: str | None,
        source: Any,
        options: SourceOptions,
        module_id: str | None = None,
        agents: Mapping[str, str] | None = None,
        device: str = "auto",
        lineup: Lineup | None = None,
    ) -> "LoadedPolicy":
        """`lineup` is given where the policy has been built already."""
        checkpoint = open_checkpoint(source, options)
        lineup = lineup or Lineup.of(checkpoint, module_id, agents or {}, device)
        return cls.of(name, checkpoint, lineup, chose_module=module_id is not None)

    @classmethod
    def of(
        cls, name: str | None, checkpoint: Checkpoint, lineup: Lineup, chose_module: bool = False
    ) -> "LoadedPolicy":
        where, options = str(checkpoint.location), checkpoint.options
        env = trained = checkpoint.env.opened()
        if options.env_config is not None:
            trained = checkpoint.trained_env
        why_unchecked = _why_unchecked(checkpoint)
        origin = CheckpointOrigin(
            location=checkpoint.location, options=options, has_callbacks=checkpoint.has_callbacks
        )
        return cls(
            name or where,
            where,
            lineup,
            env,
            EnvSpec(checkpoint.trained_env.name, trained.config),
            checkpoint.evaluation,
            checkpoint.agents.partial and not chose_module and len(checkpoint.module_ids) == 1,
            imported=import_modules(options.imports),
            origin=None if why_unchecked else origin,
            why_unchecked=why_unchecked,
        )

    @classmethod
    def without_env(
        cls, name: str | None, source: str, lineup: Lineup | Baseline, options: SourceOptions
    ) -> "LoadedPolicy":
        env, imported = EnvSpec(options.env, options.env_config or {}), options.imports
        return cls(
            name or source, source, lineup, env, brings_env=False, imported=import_modules(imported)
        )

    def playing(self, env: str | None) -> "LoadedPolicy":
        return replace(self, env=self.env.overridden(env, None))

    def for_env(self, env: Any, trained: Trained) -> Lineup:
        lineup = self.lineup
        return lineup.for_env(self.name, env, trained) if isinstance(lineup, Baseline) else lineup

    def describe(self, release: int = 0) -> PolicySpec:
        lineup = self.lineup
        return PolicySpec(
            name=self.name,
            source=self.source,
            version=known_versions(lineup)[release],
            algorithm=lineup.algorithm,
            modules=lineup.versions,
            agents=dict(lineup.agents) if lineup.agents else None,
            guarded=lineup.guarded,
        )


@dataclass(frozen=True)
class LoadedJob:
    """Loaded policies and what to do with them. With cloudpickle it can go to a worker."""

    policies: Sequence[LoadedPolicy]
    settings: JobSettings
    opponents: Mapping[str, LoadedPolicy] = field(default_factory=dict)
    """By the agent that each plays."""
    simulator: str | None = None
    """The `exec:` or `tcp://` that whoever runs the job gave. A source never names one."""
    make_env: EnvMaker = field(init=False)
    env_code: str = field(init=False)
    requested: RequestedSpec = field(init=False)
    """Taken once, since a copy of an object need not hash as the original does."""

    def __post_init__(self) -> None:
        check_sources(self.settings, [p.name for p in self.policies], bool(self.opponents))
        for policy in [*self.policies, *self.opponents.values()]:
            if self.settings["explore"] and isinstance(policy.lineup, Lineup):
                policy.lineup.check_can_explore()
        object.__setattr__(self, "make_env", self._env_maker())
        code = "" if self.simulators else identity.env_code(self.make_env, self.settings["configs"])
        object.__setattr__(self, "env_code", code)
        configs: dict[Any, Any] = {None: self.confidential(None), **self.settings["configs"]}
        hashes = {name: identity.hash_config(config) for name, config in configs.items()}
        requested, *former = (self._describe(hashes, it) for it in range(len(Versions._fields)))
        object.__setattr__(self, "requested", requested.model_copy(update={"former": former}))

    @property
    def rules(self) -> SamplerRules:
        return self.make_env.spec.rules

    @property
    def simulators(self) -> Simulators | None:
        """None if the env runs in this process."""
        return it if isinstance(it := self.make_env.factory, Simulators) else None

    def sampled(self, scenario: str | None) -> Callable[..., Any]:
        """Makes the env that episodes are played in."""
        return partial(make_as_sampled, self.maker(scenario))

    def maker(self, scenario: str | None) -> EnvMaker:
        if scenario is None:
            return self.make_env
        env = self.make_env.spec
        config = envs.merged_config(env.config, self.settings["configs"][scenario])
        return replace(self.make_env, spec=replace(env, config=config))

    def confidential(self, scenario: str | None) -> Mapping[str, Any]:
        """All that may hold a secret: the env's config, and a simulator's command if that does."""
        env = self.maker(scenario).spec
        if redaction.secrets_in(self.simulator):
            return {"command": self.simulator, "config": env.config}
        return env.config

    def lineups(self, env: Any) -> list[Lineup]:
        """One for each of the spec's matches, on an env that has been made."""
        own = [policy.for_env(env, self._trained_for) for policy in self.policies]
        if self.settings["cross_play"]:
            rest = _other_side(env)
            pairs = matches(own, cross_play=True)
            return [ours.against(dict.fromkeys(rest, theirs or ours)) for ours, theirs in pairs]
        theirs = {
            agent: policy.for_env(env, self._trained_for)
            for agent, policy in self.opponents.items()
        }
        return [lineup.against(theirs) for lineup in own] if theirs else own

    def play(self, lineup: Lineup, pool: EnvPool, **how: Any) -> None:
        """`how` has the fields of a `Play` that are not the same for the whole job."""
        job = self.requested
        how |= {"first_seed": job.seed, "explore": job.explore, "measures": job.measures}
        play_episodes(Play(lineup=lineup, pool=pool, rules=self.rules, **how))

    def notes(self, multi_agent: bool) -> list[str]:
        notes: list[str] = []
        played, settings = self.make_env.spec, self.settings
        for it in self.policies:
            notes += caveats.other_env(it.name, it.trained_env, played)
            notes += caveats.unused_evaluation(
                it.name, it.evaluation, it.trained_env, played, settings["explore"]
            )
        unguarded = [it.name for it in self.policies if not it.lineup.guarded]
        if 0 < len(unguarded) < len(self.policies):
            notes.append(f"No guards limit the actions of {', '.join(unguarded)}.")
        has_sides = bool(self.opponents or settings["cross_play"])
        for it in [*self.policies, *self.opponents.values()]:
            if not isinstance(lineup := it.lineup, Lineup):
                continue
            if has_sides and lineup.may_vary:
                notes.append(caveats.varying_sides(it.name, sorted(lineup.actors)))
            elif multi_agent and it.partial and not has_sides:
                notes.append(caveats.every_agent(it.name, lineup.sole_module()))
        return notes

    @property
    def _trained(self) -> list[Lineup]:
        lineups = (it.lineup for it in (*self.policies, *self.opponents.values()))
        return [lineup for lineup in lineups if isinstance(lineup, Lineup)]

    def _trained_for(self, agent: Any) -> PolicyActor | None:
        for lineup in self._trained if self.simulators else ():
            with suppress(EnvError, InputError), global_rng.preserved():
                one = agent is None or len(lineup.actors) == 1
                return lineup.actors[lineup.sole_module() if one else lineup.module_for(agent, 0)]
        return None

    def _env_maker(self) -> EnvMaker:
        lead = _env_source(self.policies, list(self.opponents.values()))
        env = replace(lead.env, rules=self._common_rules(lead.env.rules))
        if not (self.simulator or (lead.owners_envs and env.name)):
            return env.maker(whole_games=True)
        if env.check_config:
            env.check_config()
        if self.simulator:
            return EnvMaker(env, self._simulators(self.simulator))
        assert lead.owners_envs is not None
        return EnvMaker(env, replace(lead.owners_envs, env=env))

    def _simulators(self, name: str) -> Simulators:
        """The policies tell whether the keys of a JSON observation are agents."""
        observed = (it.observation_space for side in self._trained for it in side.actors.values())
        with global_rng.preserved():
            integers = any(
                it.mapping and takes_integers(it.mapping, it.actors) for it in self._trained
            )
        return simulators_named(
            name,
            first_seed=self.settings["seed"],
            observed_keys=frozenset(str(k) for it in observed if isinstance(it, Dict) for k in it),
            integer_agents=integers,
        )

    def _common_rules(self, rules: SamplerRules) -> SamplerRules:
        """All play by those of the source that names the env."""
        sources = [it for it in (*self.policies, *self.opponents.values()) if it.brings_env]
        for it in () if self.settings["configs"] else sources:
            it.env.rules.check_task_is_known()
        horizons = {it.env.rules.horizon: it.name for it in sources}
        shortest = min(filter(None, horizons), default=None)
        if shortest is None or (self.settings["max_steps"] or shortest + 1) <= shortest:
            return replace(rules, soft_horizon=False)
        cure = f"Give --max-steps {shortest} to score the first {shortest} steps after a reset."
        if len(horizons) > 1:
            found = ", ".join(f"{name} {steps or 'none'}" for steps, name in horizons.items())
            raise EnvError(f"The sources were trained with different horizons: {found}. {cure}")
        lineups = [it.lineup for it in sources if isinstance(it.lineup, Lineup)]
        remembers = any(actor.memory for lineup in lineups for actor in lineup.actors.values())
        if rules.soft_horizon and (remembers or len(self.policies) > 1):
            raise EnvError(
                "With soft_horizon, each episode of training went on from the last one. Only a "
                f"single policy that has no memory can be scored in that way. {cure}"
            )
        return rules

    def _describe(self, hashes: Mapping[str | None, Versions], release: int) -> RequestedSpec:
        """As the release at this place in Versions hashed it. `hashes` are by scenario."""
        env, settings = self.make_env.spec, self.settings
        assert env.name is not None
        options: Any = {name: it for name, it in settings.items() if name in SPEC_OPTIONS}
        return RequestedSpec(
            policies=[policy.describe(release) for policy in self.policies],
            env=EnvRecord(
                name=env.name,
                config=caveats.plain_config(env.config),
                config_hash=hashes[None][release],
            ),
            **options,
            record=settings["record"],
            scenarios=[
                ScenarioSpec(
                    name=name,
                    config=caveats.plain_config(config),
                    config_hash=hashes[name][release],
                )
                for name, config in settings["configs"].items()
            ],
            measures=settings["measures"],
            opponents={agent: policy.describe(release) for agent, policy in self.opponents.items()},
        )


def _why_unchecked(checkpoint: Checkpoint) -> str | None:
    if checkpoint.is_bundle:
        return "It is a bundle, which RLlib cannot play."
    if has_release(checkpoint):
        return None
    callbacks = " Its callbacks, which may have set the env's task, were not run."
    return why_no_release(checkpoint) + callbacks * checkpoint.has_callbacks


def _env_source(
    policies: Sequence[LoadedPolicy], opponents: Sequence[LoadedPolicy]
) -> LoadedPolicy:
    """Scores from different envs cannot be ranked. A source that names no env goes along."""
    naming, fallback = (
        [policy for policy in group if policy.brings_env and policy.env.name]
        for group in (policies, opponents)
    )
    first, *others = naming or fallback or policies[:1]
    if not (first.env.name or first.brings_env):
        raise InputError(f"{first.name} does not say which env it plays. Name one with --env.")
    for other in others:
        a, b = first.env, other.env
        if a.name != b.name or fingerprint(a.config) != fingerprint(b.config):
            raise EnvError(
                f"{first.name} would play {a.name} with {redaction.redacted(dict(a.config))}, but "
                f"{other.name} would play {b.name} with {redaction.redacted(dict(b.config))}. Give "
                "--env and --env-config to compare them on one env, or evaluate them apart."
            )
    return first


def _other_side(env: Any) -> list[str]:
    """In cross-play one source plays the env's first agent, and another plays the rest."""
    agents = [str(agent) for agent in envs.declared_agents(env)]
    if len(agents) < 2:
        raise InputError(
            "--cross-play needs a multi-agent env that lists at least two agents in "
            f"possible_agents, and this one lists {agents or 'none'}."
        )
    return agents[1:]
