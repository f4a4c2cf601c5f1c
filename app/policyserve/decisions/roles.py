"""Which logged decisions each module of a candidate is to make again."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyserve import spaces
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.checkpoints.teams import build_team
from policyserve.decisions.candidates import Candidate
from policyserve.decisions.files import DECISIONS, LogFile, LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.errors import InputError, PolicyServeError
from policyserve.nests import Array
from policyserve.policy.agents.agents import Agents
from policyserve.policy.agents.mapping import EpisodeId
from policyserve.policy.agents.team import Team
from policyserve.policy.policy import Policy
from policyserve.rollouts.players.baselines import Baseline, BaselineActor

logger = logging.getLogger("policyserve")

_COLUMNS = ("observation", "action", "module_action", "explored", "seed")
_FOR_A_MEMORY = ("prev_reward", "prev_action", "steps_seen")
_TRIALS = 64


@dataclass
class Roles:
    """Of a whole team, a module plays the agents that its mapping gives it. A lone module or rule
    plays all that have its spaces or, if `module_id` names a logged module, that module's.
    """

    candidates: dict[str | None, Candidate]
    """By module."""
    version: str
    team: Team | None = None
    _modules: dict[str, set[str]] = field(default_factory=dict)
    """Those that the team may give an agent."""

    def fit(self, origin: LoggedPolicy) -> bool:
        return any(self._fits(origin, module) for module in self.candidates)

    def columns(self, file: LogFile, is_taken: bool) -> tuple[str, ...]:
        if file.kind == DECISIONS:
            return (*_COLUMNS, *_FOR_A_MEMORY) if is_taken else ()
        return ("applied_action",) if any(map(file.origin.fits, self.candidates.values())) else ()

    def rows(self, module: str | None, episodes: JoinedEpisodes) -> Array:
        """For each row of the table, whether it is that module's to decide."""
        origins = episodes.numbers("origin", 0)
        taken = np.array([self._fits(it, module) for it in episodes.origins])[origins]
        if self.team:
            agents = episodes.table["agent_id"].combine_chunks()
            agents = agents.dictionary_encode(null_encoding="encode")
            logged = [it.module_id for it in episodes.origins]
            names = agents.dictionary.to_pylist()
            plays = [[self._module(agent, it) == module for it in logged] for agent in names]
            taken &= np.array(plays)[np.asarray(agents.indices), origins]
        candidate = self.candidates[module]
        by_team = taken & np.asarray(episodes.table["module_id"].is_valid())
        needs_others = getattr(candidate, "needs_all_agents", None)
        if getattr(candidate, "joint", False) and (needs_others or by_team.any()):
            raise InputError(
                "source: its agents depend on each other within an env step, and the log's "
                "decisions are replayed one agent at a time. Compare it with `evaluate`, or as a "
                "canary with `log compare`."
            )
        return np.asarray(taken)

    def misfit(self, origin: LoggedPolicy) -> InputError:
        def described(policies: Any) -> str:
            pairs = ((it.observation_space, it.action_space) for it in policies)
            return " or ".join(
                dict.fromkeys(" to ".join(map(spaces.shorthand, it)) for it in pairs)
            )

        return InputError(
            f"source: expected a policy with the spaces of {origin.policy}, "
            f"{described(origin.each_module())}, received one from "
            f"{described(self.candidates.values())}."
        )

    def _fits(self, origin: LoggedPolicy, module: str | None) -> bool:
        is_another = not self.team and module in origin.modules and module != origin.module_id
        return not is_another and origin.fits(self.candidates[module])

    def _module(self, agent: str | None, logged: str | None) -> str | None:
        """Where the mapping varies between episodes, the agent keeps the side that it had."""
        assert self.team is not None
        if agent is None:
            return None
        if agent not in self._modules:
            found = self._modules[agent] = set()
            for seed in range(1 if agent in self.team.fixed else _TRIALS):
                with suppress(PolicyServeError):
                    found.add(self.team.module_for(agent, EpisodeId.of(seed)))
        modules = self._modules[agent]
        return min(modules) if len(modules) == 1 else logged


def open_rule(
    source: Any, logged: LoggedPolicy, module_id: str | None, options: SourceOptions
) -> Roles:
    """A rule has no spaces of its own, so it takes those of the logged policy."""
    if options.guards:
        raise InputError(
            "guards (--guards): here a rule plays without guards. Leave them out, and expect it to "
            "differ where the log says that a guard changed the action."
        )
    import_modules(options.imports)
    rule = Baseline.of(source)
    if rule.target is None:
        raise InputError("source: random agrees by chance alone. Give a policy or a rule.")
    modules = logged.each_module()
    if module_id is not None and module_id in logged.modules:
        modules = [logged.module(module_id)]
    elif logged.modules and (module_id or not all(it.fits(modules[0]) for it in modules)):
        raise InputError(
            f"module_id (--module-id): a rule takes the spaces of one module of {logged.policy}, "
            f"so expected one of {list(logged.modules)}, received "
            f"{repr(module_id) if module_id else 'nothing'}."
        )
    actor = BaselineActor(rule, rule.source, modules[0].observation_space, modules[0].action_space)
    return Roles({module_id: actor}, actor.version)


def open_candidate(source: Any, module_id: str | None, options: SourceOptions) -> Roles:
    if isinstance(source, Policy):
        return Roles({module_id: source._function}, source.version)
    if isinstance(source, Agents):
        return _of_team(source._team)
    checkpoint = open_checkpoint(source, options)
    if module_id is None and len(checkpoint.module_ids) > 1:
        roles = _of_team(build_team(checkpoint, {}, device="auto", runtime="auto"))
    else:
        function = checkpoint.build(module_id, device="auto", runtime="auto")
        roles = Roles({module_id: function}, function.version)
    notes = (note for it in roles.candidates.values() for note in getattr(it, "notes", ()))
    for note in dict.fromkeys(notes):
        logger.warning(note)
    return roles


def _of_team(team: Team) -> Roles:
    return Roles(dict(team.functions.items()), team.version, team)
