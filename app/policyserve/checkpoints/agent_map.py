"""What a reader says of a source's agents: which there are, and which module plays each."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from policyserve.errors import CheckpointError
from policyserve.policy.agents.mapping import AgentMapping, possible_modules

DEFAULT_MODULE = "default_policy"


class UnmappedError(CheckpointError):
    """No code failed: the source does not hold this agent's module."""


@dataclass(frozen=True, kw_only=True)
class AgentMap:
    modules: tuple[str, ...]
    multi_agent: bool
    agent_ids: tuple[Any, ...] = ()
    """Those of training, where the source tells them."""
    saves_agents: bool = True
    """False if no such source tells them. Whoever names some is then taken to name them all."""
    unsaved_modules: tuple[str, ...] = ()
    """Those that played in training, but whose weights are not in the checkpoint."""
    partial: bool = False
    """Whether the source may be one module of a run that had several."""
    stated: Mapping[str, str] | None = None
    """Each agent's module, where the source holds that as data."""
    load_mapping: Callable[[], AgentMapping] | None = None
    """Where it holds it as code. Raises a CheckpointError if that cannot run here."""
    replaced_mapping: Callable[[], str | None] = lambda: None
    """A fingerprint of the mapping, if it is no longer the one that training began with."""

    def mapping(self) -> AgentMapping:
        if self.load_mapping is None:
            return _Stated(self.stated or {}, self._how_to_map)
        try:
            return self.load_mapping()
        except CheckpointError as error:
            raise error.reworded(f"{error.reason} {self._how_to_map}") from error

    def fixed(self) -> dict[str, str] | None:
        """Each agent's module. None if the mapping cannot run, or varies, as in self-play."""
        if self._seen is None or self.varies():
            return None
        return {agent: min(modules) for agent, modules in self._seen.items()}

    def varies(self, without: Collection[str] = ()) -> bool:
        """Whether any other agent was seen to get more than one module."""
        return any(len(own) > 1 for a, own in (self._seen or {}).items() if a not in without)

    def playing(self, without: Collection[str] = ()) -> tuple[str, ...]:
        """The modules that the other agents get. All of them, if that is not known."""
        if not self._seen:
            return () if without and not self.saves_agents else self.modules
        seen = [modules for agent, modules in self._seen.items() if agent not in without]
        return tuple(module for module in self.modules if any(module in own for own in seen))

    def may_play(self, module_id: str, agent: Any) -> bool:
        """Whether the mapping ever gives the agent this module. True if that is not known."""
        try:
            return module_id in possible_modules(agent, self.mapping())
        except CheckpointError:
            return True

    @property
    def _how_to_map(self) -> str:
        return f"Give each agent one of {list(self.modules)} with --agent AGENT=MODULE."

    @cached_property
    def _seen(self) -> dict[str, set[str]] | None:
        if self.stated is not None:
            return {agent: {module} for agent, module in self.stated.items()}
        if self.agent_ids:
            with suppress(CheckpointError):
                mapping = self.mapping()
                return {str(agent): possible_modules(agent, mapping) for agent in self.agent_ids}
        return None


@dataclass(frozen=True)
class _Stated:
    modules: Mapping[str, str]
    cure: str

    def __call__(self, agent: Any, _episode_id: str) -> str:
        if str(agent) not in self.modules:
            raise UnmappedError(
                f"The bundle does not say which module acts for {agent!r}. {self.cure}"
            )
        return self.modules[str(agent)]
