"""An RLModule as a Network, on the CPU or on CUDA."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import tree

from policyserve import nests
from policyserve.nests import Array, Nest
from policyserve.policy.network import VALUE
from policyserve.policy.transforms import OBSERVATIONS
from policyserve.rllib import forward
from policyserve.rllib.modules import ModuleRecipe
from policyserve.rllib.process_state import seeded
from policyserve.rllib.tensors import to_arrays, to_tensors


@dataclass(frozen=True)
class Habits:
    """What probes found out about a module. The defaults hold for RLlib's own."""

    extras: frozenset[str] = frozenset()
    chooses_actions: bool = False
    """Its actions are its own, or come from a distribution that we do not reproduce."""
    mixes_rows: bool = False
    """A row's output depends on the other rows."""
    draws_when_exploring: bool = False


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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.recipe, self.habits, self.timestep, self.device)

    @property
    def extras(self) -> frozenset[str]:
        return self.habits.extras

    def run(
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
        with torch.no_grad(), self._full_precision():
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

    def _full_precision(self) -> AbstractContextManager[Any]:
        """cuDNN's default, TF32, keeps ten bits of a float and moves actions by about 1e-3."""
        if self.device == "cpu":
            return nullcontext()
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
