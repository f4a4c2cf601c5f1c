"""A source as its reader gives it: a plan for each module, a map of agents, and a few facts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from policyserve.checkpoints.agent_map import AgentMap
from policyserve.checkpoints.cures import with_commands
from policyserve.checkpoints.plan import GraphSource, ModulePlan
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.run import Evaluation
from policyserve.envs import EnvSpec
from policyserve.errors import (
    ActionError,
    CheckpointError,
    InputError,
    PolicyServeError,
    summarize,
)
from policyserve.policy.function import PolicyFunction
from policyserve.storage import Location

BUNDLE = "bundle"
RUNTIMES = ("auto", "torch", "onnx")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Opening one runs none of its code and imports neither Ray nor torch."""

    location: Location
    """The resolved folder. Opening it again gives the same checkpoint."""
    options: SourceOptions
    planner: Callable[[str, bool], ModulePlan]
    """From a module's ID, and whether the checkpoint's code may run. Only then can it act."""
    agents: AgentMap
    trained_format: str
    """That of the checkpoint, also where this is a bundle of it."""
    is_bundle: bool = False
    algorithm: str
    ray_version: str | None
    trained_env: EnvSpec
    chosen_env: EnvSpec | None = None
    """Stands in for the trained one and for the caller's choices."""
    evaluation: Evaluation = field(default_factory=Evaluation)
    has_callbacks: bool = False
    uses_given_config: bool = False
    """Whether it lacked a config, and took the `training_config`."""
    outline: Callable[[str], Mapping[str, Any]] = lambda _: {}
    """What can still be told of a module that has no plan: its `network`, and its spaces."""

    @property
    def format(self) -> str:
        return BUNDLE if self.is_bundle else self.trained_format

    @property
    def module_ids(self) -> tuple[str, ...]:
        return self.agents.modules

    @property
    def multi_agent(self) -> bool:
        return self.agents.multi_agent

    @property
    def env(self) -> EnvSpec:
        """With the caller's choices."""
        options = self.options
        return self.chosen_env or self.trained_env.overridden(options.env, options.env_config)

    def plan(self, module_id: str, *, run_code: bool = False) -> ModulePlan:
        with self.refusing(module_id):
            return replace(self.planner(module_id, run_code), algorithm=self.algorithm)

    def load(
        self, module_id: str | None, *, device: str = "auto", runtime: str = "auto"
    ) -> tuple[ModulePlan, PolicyFunction]:
        """One module, without guards. This runs the user's own modules and connectors."""
        from policyserve.checkpoints.assembly import assemble

        if runtime not in RUNTIMES:
            raise InputError(f"runtime: expected one of {list(RUNTIMES)}, received {runtime!r}.")
        kind, _, index = str(device).partition(":")
        if not (str(device) in ("auto", "cpu", "cuda") or (kind == "cuda" and index.isdigit())):
            raise InputError(f"device: expected auto, cpu, cuda or cuda:N, received {device!r}.")
        module_id = self.choose_module(module_id)
        plan = self.plan(module_id, run_code=True)
        with self.refusing(module_id):
            try:
                return plan, assemble(plan, str(device), runtime)
            except Exception as error:
                is_ours = isinstance(error, PolicyServeError) and not isinstance(error, ActionError)
                if is_ours or not isinstance(plan.network, GraphSource):
                    raise
                raise CheckpointError(
                    f"The module {module_id} of {self.location} cannot act ({summarize(error)}). "
                    "Upgrade onnxruntime or, if this is a bundle, export it again."
                ) from error

    def build(
        self, module_id: str | None = None, *, device: str = "auto", runtime: str = "auto"
    ) -> PolicyFunction:
        """One module, with the guards."""
        _, function = self.load(module_id, device=device, runtime=runtime)
        return function.guarded(self.options.guards) if self.options.guards else function

    def build_playing(
        self, assigned: Mapping[str, str], *, device: str = "auto", runtime: str = "auto"
    ) -> dict[str, PolicyFunction]:
        """By module. `assigned` gives some agents a module in place of the mapping's."""
        needed, functions = {*self.agents.playing(assigned), *assigned.values()}, {}
        varies = self.agents.varies(assigned)
        for module in self.module_ids:
            if module in needed:
                functions[module] = self.build(module, device=device, runtime=runtime)
            elif varies:  # it may be a choice too rare to have been seen
                with suppress(CheckpointError):
                    functions[module] = self.build(module, device=device, runtime=runtime)
        return functions

    @contextmanager
    def refusing(self, module_id: str) -> Iterator[None]:
        """Adds to a refusal the commands that would cure it."""
        try:
            with with_commands(
                self.location, self.options, module_id if self.multi_agent else None
            ):
                yield
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("ray", "torch"):
                raise
            raise CheckpointError(
                f"{self.location} needs {error.name}, which is not installed here. Install the "
                "full package, with `pip install .` in a clone, or export a bundle where it is."
            ) from error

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
