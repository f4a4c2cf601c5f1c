"""An RLModule as a Network, on the CPU or on CUDA."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import tree

from policyserve import nests
from policyserve.checkpoints.rllib.modules import forward
from policyserve.checkpoints.rllib.modules.attributes import Attributes
from policyserve.checkpoints.rllib.modules.device_arrays import close, to_arrays, to_tensors
from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe
from policyserve.checkpoints.rllib.process_state import full_precision, seeded
from policyserve.errors import UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import VALUE
from policyserve.policy.transforms import OBSERVATIONS


@dataclass(frozen=True, eq=False)
class Witness:
    """One call and its outputs, which a module with no hidden memory gives again at any time."""

    inputs: dict[str, Nest]
    outputs: dict[str, Nest]
    scratch: frozenset[str] = frozenset()
    """Attributes that every call writes before it reads them."""

    def holds_for(self, network: "TorchNetwork") -> bool:
        return close(network.repeatably(self.inputs), self.outputs)


@dataclass(frozen=True)
class Habits:
    """What probes found out about a module. The defaults hold for RLlib's own."""

    extras: frozenset[str] = frozenset()
    chooses_actions: bool = False
    """Its actions are its own, or come from a distribution that we do not reproduce."""
    mixes_rows: bool = False
    """A row's output depends on the other rows."""
    draws_when_exploring: bool = False
    witness: Witness | None = None


class TorchNetwork:
    runtime = "torch"

    def __init__(self, recipe: ModuleRecipe, habits: Habits, timestep: int, device: str) -> None:
        self.recipe, self.habits, self.timestep, self.device = recipe, habits, timestep, device
        self.critic = recipe.build()
        # A user's module may act differently once it is built for inference only.
        self.actor = self.critic if recipe.known else recipe.build(inference_only=True)
        self.initial_state = to_arrays(self.actor.get_initial_state())
        if device != "cpu":
            for module in (self.critic, self.actor):
                module.to(device)
        self._attributes = Attributes(self.actor)
        self._memory: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.recipe, self.habits, self.timestep, self.device)

    @property
    def extras(self) -> frozenset[str]:
        return self.habits.extras

    def on_cpu(self) -> "TorchNetwork":
        return TorchNetwork(self.recipe, self.habits, self.timestep, "cpu")

    def repeatably(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """One greedy pass, with the global generators always in the same state."""
        with seeded(0, self.device):
            return self._run(inputs, explore=False, want_value=False)

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        witness = self.habits.witness
        if witness is None:
            return self._run_rows(inputs, seeds, want_value)
        # A memory that only rare inputs set gets past every probe, so each call is watched.
        before = self._attributes.snapshot()
        outputs = self._run_rows(inputs, seeds, want_value)
        changed = self._attributes.changed_since(before).keys() - witness.scratch
        if changed and not witness.holds_for(self):
            self._memory = min(changed)
        if self._memory:
            raise keeps_memory(self, self._memory)
        return outputs

    def _run_rows(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        explore = seeds is not None
        draws = explore and self.habits.draws_when_exploring
        if not (draws or self.habits.mixes_rows):
            return self._run(inputs, explore, want_value)
        rows = []
        for row in range(len(nests.leaves(inputs[OBSERVATIONS])[0])):
            one = nests.take(inputs, slice(row, row + 1))
            with nullcontext() if seeds is None else seeded(int(seeds[row]), self.device):
                rows.append(self._run(one, explore, want_value))
        outputs: dict[str, Nest] = nests.concatenate(rows)
        return outputs

    def _run(self, inputs: dict[str, Nest], explore: bool, want_value: bool) -> dict[str, Nest]:
        tensors = to_tensors(inputs, self.device)
        with torch.no_grad(), nullcontext() if self.device == "cpu" else full_precision():
            value = {}
            if want_value:
                value[VALUE] = forward.values(self.critic, tree.map_structure(torch.clone, tensors))
            outputs = forward.forward(
                self.actor,
                tensors,
                explore_at=self.timestep if explore else None,
                choose=self.habits.chooses_actions,
            )
        arrays: dict[str, Nest] = to_arrays(outputs | value)
        return arrays


def keeps_memory(network: TorchNetwork, attribute: str | None = None) -> UnsupportedError:
    how = f"changes itself ({attribute}) as it acts"
    if attribute is None:
        how = "changes itself as it acts, or draws from a generator of its own"
    return UnsupportedError(
        f"{network.recipe.cls.__name__} gives another output for the same input: it {how}. "
        "Carry memory in STATE_OUT, and sample through the action distribution."
    )
