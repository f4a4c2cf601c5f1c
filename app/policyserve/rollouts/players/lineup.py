"""Who acts in an episode: one policy, or a checkpoint's modules and the agents they play."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from policyserve import envs, nests, spaces
from policyserve.checkpoints.agent_map import UnmappedError
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.envs import global_rng
from policyserve.errors import CheckpointError, EnvError, InputError, UnsupportedError, summarize
from policyserve.nests import Array
from policyserve.policy.agents.mapping import AgentMapping, EpisodeId, module_for
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.noise import mix, seeds_by_agent
from policyserve.policy.versions import Versions, combine
from policyserve.spaces import Space

logger = logging.getLogger("policyserve")

_HOW_TO_MAP = "Say which module plays each agent with --agent AGENT=MODULE."


class PolicyActor(Protocol):
    """What playing needs of a PolicyFunction, so that a served policy can stand in for one."""

    observation_space: Space
    action_space: Space
    version: str
    algorithm: str
    masked: bool
    cannot_explore: str | None
    random_when_greedy: bool
    joint: bool
    agents: tuple[str, ...]
    includes: tuple[str, ...]

    @property
    def memory(self) -> Any:
        """None, or an object whose `initial(count)` gives an array with a record an episode."""

    def __call__(self, batch: Batch) -> PolicyOutput: ...


@dataclass(frozen=True)
class Lineup:
    actors: Mapping[str, PolicyActor]
    """By module ID."""
    mapping: AgentMapping | None = None
    assigned: Mapping[str, str] = field(default_factory=dict)
    """Modules by agent ID, as the user gave them. They go before `mapping`."""
    why_unmapped: str = ""
    solo: str | None = None
    """Which of several modules plays an env that has a single agent."""
    agents: Mapping[str, str] | None = None
    """What `mapping` gives each agent, where that is known and never varies."""
    replaced_mapping: str | None = None
    unsaved: tuple[str, ...] = ()
    opponents: Mapping[str, "Lineup"] = field(default_factory=dict)
    """By agent ID. What they earn is no part of the score, and their steps are not recorded."""

    @classmethod
    def alone(cls, module_id: str, actor: PolicyActor) -> "Lineup":
        return cls({module_id: actor}, _Always(module_id))

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        module_id: str | None,
        assigned: Mapping[str, str],
        device: str = "auto",
    ) -> "Lineup":
        """`module_id` plays every agent that is not `assigned`, in place of the saved mapping."""
        for agent, module in assigned.items():
            if module not in checkpoint.module_ids:
                raise InputError(
                    f"--agent {agent}={module}: expected one of the modules "
                    f"{list(checkpoint.module_ids)} of {checkpoint.location}."
                )
        unsaved, build = checkpoint.agents.unsaved_modules, partial(checkpoint.build, device=device)
        if module_id is not None or (len(checkpoint.module_ids) == 1 and not unsaved):
            chosen = checkpoint.choose_module(module_id)
            actors = {name: build(name) for name in {chosen, *assigned.values()}}
            return cls(actors, _Always(chosen), assigned)
        try:
            mapping = checkpoint.agents.mapping()
        except CheckpointError as error:
            why = f"{_not_saved(unsaved)}{error}"
            if not assigned:
                raise error.reworded(why) from error
            actors = {name: build(name) for name in set(assigned.values())}
            return cls(actors, None, assigned, why)
        with global_rng.preserved():
            agents = checkpoint.agents.fixed()
        return cls(
            checkpoint.build_playing(assigned, device=device),
            mapping,
            assigned,
            agents=agents and {**agents, **assigned},
            replaced_mapping=checkpoint.agents.replaced_mapping(),
            unsaved=unsaved,
        )

    def against(self, opponents: Mapping[str, "Lineup"]) -> "Lineup":
        for lineup in (self, *opponents.values()):
            if joint := [module for module, actor in lineup.actors.items() if actor.joint]:
                raise UnsupportedError(
                    f"The modules {joint} act for all their agents at once, so another source "
                    "cannot take one side. Leave out --opponent and --cross-play."
                )
        return replace(self, opponents=opponents)

    def side_of(self, agent: Any) -> "Lineup":
        return self.opponents.get(str(agent), self)

    def is_scored(self, agent: Any) -> bool:
        return str(agent) not in self.opponents

    @property
    def module_for_all(self) -> str | None:
        """The one that plays every agent that is not assigned, in place of a saved mapping."""
        return self.mapping.module if isinstance(self.mapping, _Always) else None

    @property
    def may_vary(self) -> bool:
        """Whether an agent may get another module in another episode, as in self-play."""
        return len(self.actors) > 1 and not (
            self.agents or isinstance(self.mapping, _Always | None)
        )

    @property
    def guarded(self) -> bool:
        """Whether guards limit the actions of any module."""
        all_guards = (getattr(actor, "guards", None) for actor in self.actors.values())
        return any(guards and guards.limits_actions for guards in all_guards)

    @property
    def algorithm(self) -> str:
        return next(iter(self.actors.values())).algorithm

    @property
    def versions(self) -> dict[str, str]:
        return {module: self.actors[module].version for module in sorted(self.actors)}

    @property
    def version(self) -> str:
        return self._known_versions.current

    @property
    def earlier_versions(self) -> tuple[str, ...]:
        return self._known_versions.earlier

    @property
    def _known_versions(self) -> Versions:
        mapping = self.module_for_all or self.replaced_mapping
        return combine(self.actors, dict(self.assigned), mapping)

    def check_can_explore(self) -> None:
        for actor in self.actors.values():
            if actor.cannot_explore:
                raise UnsupportedError(f"--explore: {actor.cannot_explore}")

    def check_assigned(self, env: Any) -> None:
        """A mistyped agent would be left to the saved mapping without a word."""
        known = envs.agents_of(env)
        named = {f"--agent {agent}={module}": agent for agent, module in self.assigned.items()}
        named |= {f"--opponent {agent}": agent for agent in self.opponents}
        for option, agent in named.items():
            if known is not None and agent not in known:
                found = f"has the agents {known}" if known else "has one agent, with no ID"
                raise InputError(f"{option}: the env {found}.")

    def check_sides(self, env: Any, seen: set[str]) -> None:
        """`seen` has the agents of a few episodes, for an env that does not list its own."""
        known = envs.agents_of(env) or sorted(seen | set(map(str, envs.declared_agents(env))))
        if unknown := sorted(self.opponents.keys() - set(known)):
            raise InputError(f"--opponent {unknown[0]}: the env has the agents {known}.")
        if not any(map(self.is_scored, known)):
            raise InputError(f"--opponent takes all the agents, {known}. Leave one to the sources.")

    def sole_module(self) -> str:
        """The one that plays a single-agent env."""
        if self.solo is not None:
            return self.solo
        if len(self.actors) > 1:
            raise EnvError(
                f"The env has one agent, but the checkpoint has the modules {sorted(self.actors)}. "
                "Pick one with --module-id, or name the multi-agent env with --env."
            )
        return next(iter(self.actors))

    def module_for(self, agent: Any, seed: int) -> str:
        try:
            module = module_for(agent, EpisodeId.of(seed), self.assigned, self.mapping)
        except UnmappedError as error:
            raise EnvError(str(error)) from error
        except Exception as error:
            raise EnvError(
                f"The checkpoint's policy_mapping_fn failed on the agent {agent!r} "
                f"({summarize(error)}). Check --env. {_HOW_TO_MAP}"
            ) from error
        if module is None:
            raise InputError(f"No module plays {agent!r}. {self.why_unmapped or _HOW_TO_MAP}")
        if module not in self.actors:
            raise EnvError(
                f"The checkpoint maps the agent {agent!r} to {module!r}, which is not among the "
                f"modules that play, {sorted(self.actors)}. "
                f"{_not_saved(self.unsaved) or 'Check --env. '}{_HOW_TO_MAP}"
            )
        return module

    def check_fits(self, module: str, env: Any, agent: Any = None) -> None:
        actor = self.actors[module]
        whose = "The env's" if agent is None else f"The agent {agent!r}, played by {module!r}: its"
        remedy = "Check --env and --env-config"
        if agent is not None:
            remedy += ", and which module plays this agent (--agent, --module-id)"
        trained = actor.observation_space, actor.action_space
        for kind, expected, found in zip(
            ("observation", "action"), trained, envs.spaces_of(env, agent), strict=True
        ):
            if found is not None and not _fits(kind, expected, found):
                raise EnvError(
                    f"{whose} {kind} space is {spaces.shorthand(found)}, but the policy was "
                    f"trained on {spaces.shorthand(expected)}. {remedy}."
                )
        if actor.agents and agent is None and len(actor.agents) > 1:
            raise EnvError(
                f"The module {module!r} treats the agents {list(actor.agents)} apart, so it "
                "cannot play an env that has no agent IDs. Name the multi-agent env with --env."
            )
        if actor.agents and agent is not None and str(agent) not in actor.agents:
            raise EnvError(
                f"The module {module!r} has statistics for the agents {list(actor.agents)}, and "
                f"none for {agent!r}. Check --env and --agent."
            )

    def warn_of_unused_actions(self, env: Any) -> None:
        trained, offered = self.actors[self.sole_module()].action_space, envs.spaces_of(env)[1]
        if offered is not None and not _fits("action", offered, trained):
            logger.warning(
                "The env takes actions in %s, but the policy keeps to its trained %s.",
                *map(spaces.shorthand, (offered, trained)),
            )


def draw_seeds(episode_seeds: Array, steps: Array, agents: Sequence[str] | None = None) -> Array:
    """A draw depends on its episode's seed, its agent and its step, and on nothing else."""
    keys = mix(episode_seeds.astype(np.uint64) + np.uint64(1))
    if agents is not None:
        keys = seeds_by_agent(keys, agents)
    return keys + steps.astype(np.uint64)


def _not_saved(modules: tuple[str, ...]) -> str:
    if not modules:
        return ""
    return (
        f"The weights of {list(modules)} were not saved, as happens with "
        "checkpoint_trainable_policies_only, so another module would have to play that side. "
    )


def _fits(kind: str, expected: Space, found: Space) -> bool:
    """Actions are scaled to the trained bounds, so those must lie within the env's."""
    if not spaces.same_layout(expected, found):
        return False
    if kind == "observation":
        return True
    pairs = zip(*(nests.leaves(spaces.structure(s)) for s in (expected, found)), strict=True)
    return all(
        np.all(ours.low >= theirs.low - 1e-6) and np.all(ours.high <= theirs.high + 1e-6)
        for ours, theirs in pairs
        if hasattr(ours, "low")
    )


@dataclass(frozen=True)
class _Always:
    module: str

    def __call__(self, agent: Any, episode_id: str) -> str:
        return self.module
