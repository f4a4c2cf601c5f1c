"""What every kind of source offers, once it is found."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from policyserve.checkpoints.remedies import with_remedies
from policyserve.checkpoints.source_options import SourceOptions as SourceOptions
from policyserve.envs import EnvSpec
from policyserve.errors import CheckpointError, InputError
from policyserve.policy.agents.mapping import AgentMapping as AgentMapping
from policyserve.policy.agents.mapping import possible_modules
from policyserve.policy.devices import check_device
from policyserve.policy.function import PolicyFunction
from policyserve.spaces import Space
from policyserve.storage import Location

DEFAULT_MODULE = "default_policy"
RUNTIMES = ("auto", "torch", "onnx")


@dataclass(frozen=True, kw_only=True)
class ModuleSummary:
    """What can be told of a module without running any of the checkpoint's code."""

    network: str
    observation_space: Space
    action_space: Space
    transforms: list[str]
    rllib_runs: tuple[str, ...] = ()
    """The parts for which there is no fast path, so that RLlib's or the user's code runs."""
    scripted: bool = False
    """It has no weights, like a random opponent."""


@dataclass(frozen=True)
class Outline:
    """What can still be told of a module that cannot act here."""

    network: str | None = None
    observation_space: Space | None = None
    action_space: Space | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Where the run's `evaluation_config` departs from training, in what bears on a score."""

    env: str | None = None
    env_config: Mapping[str, Any] | None = None
    explore: bool = False
    others: tuple[str, ...] = ()


class Checkpoint(ABC):
    """Opening one runs none of its code and imports neither Ray nor torch."""

    location: Location
    """The resolved folder. Opening it again gives the same checkpoint."""
    format: str
    algorithm: str
    ray_version: str | None
    module_ids: tuple[str, ...]
    multi_agent: bool
    env: EnvSpec
    """With the caller's choices."""
    trained_env: EnvSpec
    evaluation = Evaluation()
    agent_ids: tuple[Any, ...] = ()
    """Those of training, where the source tells them."""
    unsaved_modules: tuple[str, ...] = ()
    """Those that played in training, but whose weights are not in the checkpoint."""
    has_callbacks = False
    partial = False
    """Whether the source may be one module of a run that had several."""
    options = SourceOptions()
    """Those that it was opened with."""
    uses_given_config = False
    """Whether it lacked a config, and took the `training_config`."""

    @abstractmethod
    def summarize(self, module_id: str) -> ModuleSummary: ...

    @property
    def trained_format(self) -> str:
        """That of the checkpoint, also where this is a bundle of it."""
        return self.format

    def outline(self, module_id: str) -> Outline:
        return Outline()

    @abstractmethod
    def _build(self, module_id: str, device: str, runtime: str) -> PolicyFunction: ...

    @abstractmethod
    def agent_mapping(self) -> AgentMapping:
        """The mapping of a multi-agent run. Raises a CheckpointError if it cannot run here."""

    def replaced_mapping(self) -> str | None:
        """A fingerprint of the mapping, if it is no longer the one that training began with."""
        return None

    def fixed_agents(self) -> dict[str, str] | None:
        """Each agent's module. None if the mapping cannot run, or varies, as in self-play."""
        seen = self._modules_seen
        if seen is None or any(len(modules) > 1 for modules in seen.values()):
            return None
        return {agent: min(modules) for agent, modules in seen.items()}

    def playing_modules(self, without: Collection[str] = ()) -> tuple[str, ...]:
        """Those that the mapping gives to the other agents. All of them, if that is not known."""
        if not self._modules_seen:
            return self.module_ids
        seen = [modules for agent, modules in self._modules_seen.items() if agent not in without]
        return tuple(module for module in self.module_ids if any(module in own for own in seen))

    def may_play(self, module_id: str, agent: Any) -> bool:
        """Whether the mapping ever gives the agent this module. True if that is not known."""
        try:
            return module_id in possible_modules(agent, self.agent_mapping())
        except CheckpointError:
            return True

    def build_playing(
        self, assigned: Mapping[str, str], *, device: str = "auto", runtime: str = "auto"
    ) -> dict[str, PolicyFunction]:
        """By module. `assigned` gives some agents a module in place of the mapping's."""
        needed = {*self.playing_modules(assigned), *assigned.values()}
        # A mapping that varies may have a choice too rare to have been seen.
        varies = any(len(m) > 1 for a, m in (self._modules_seen or {}).items() if a not in assigned)
        functions = {}
        for module in self.module_ids:
            if module in needed or varies:
                with suppress(*() if module in needed else [CheckpointError]):
                    functions[module] = self.build(module, device=device, runtime=runtime)
        return functions

    @cached_property
    def _modules_seen(self) -> dict[str, set[str]] | None:
        if not self.agent_ids:
            return None
        try:
            mapping = self.agent_mapping()
            return {str(agent): possible_modules(agent, mapping) for agent in self.agent_ids}
        except CheckpointError:
            return None

    def build(
        self,
        module_id: str | None = None,
        *,
        device: str = "auto",
        runtime: str = "auto",
        guarded: bool = True,
    ) -> PolicyFunction:
        """Load one module. This runs the user's own modules and connectors, if there are any."""
        if runtime not in RUNTIMES:
            raise InputError(f"runtime: expected one of {list(RUNTIMES)}, received {runtime!r}.")
        kind, _, index = str(device).partition(":")
        if not (str(device) in ("auto", "cpu", "cuda") or (kind == "cuda" and index.isdigit())):
            raise InputError(f"device: expected auto, cpu, cuda or cuda:N, received {device!r}.")
        try:
            with self.remedies(module_id):
                function = self._build(self.choose_module(module_id), str(device), runtime)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("ray", "torch"):
                raise
            raise CheckpointError(
                f"{self.location} needs {error.name}, which is not installed here. Install the "
                "full package, with `pip install .` in a clone, or export a bundle where it is."
            ) from error
        check_device(function, str(device))
        guards = self.options.guards
        return function.guarded(guards) if guards and guarded else function

    def remedies(self, module_id: str | None = None) -> AbstractContextManager[None]:
        """Adds the commands that would cure a refusal to its message."""
        return with_remedies(self.location, self.options, module_id if self.multi_agent else None)

    def choose_module(self, module_id: str | None) -> str:
        if module_id is None and len(self.module_ids) == 1:
            return self.module_ids[0]
        if module_id not in self.module_ids:
            received = "nothing" if module_id is None else repr(module_id)
            raise InputError(
                f"module_id (--module-id): expected one of {list(self.module_ids)}, the modules of "
                f"{self.location}, received {received}."
            )
        return module_id
