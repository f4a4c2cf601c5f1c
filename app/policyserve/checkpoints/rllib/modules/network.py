"""An RLModule as a Network, on the CPU or on CUDA."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import tree

from policyserve import nests
from policyserve.checkpoints.rllib.modules import forward
from policyserve.checkpoints.rllib.modules.attributes import Attributes
from policyserve.checkpoints.rllib.modules.device_arrays import close, to_arrays, to_tensors
from policyserve.checkpoints.rllib.modules.members import Member
from policyserve.checkpoints.rllib.modules.restoring import Recipe
from policyserve.checkpoints.rllib.process_state import full_precision, seeded
from policyserve.errors import IncurableError, UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import GREEDY_SEEDS, VALUE
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.transforms import OBSERVATIONS

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class ReferenceCall:
    """One call and its outputs, which a module with no hidden memory gives again at any time."""

    inputs: dict[str, Nest]
    outputs: dict[str, Nest]
    scratch: frozenset[str] = frozenset()
    """Attributes that every call writes before it reads them."""

    def holds_for(self, network: "TorchNetwork") -> bool:
        return close(network.repeatably(self.inputs), self.outputs)


@dataclass(frozen=True)
class Traits:
    """What probes found out about a module. The defaults hold for RLlib's own."""

    extras: frozenset[str] = frozenset()
    chooses_actions: bool = False
    """Its actions are its own, or come from a distribution that we do not reproduce."""
    mixes_rows: bool = False
    """A row's output depends on the other rows, or it fails on more than one."""
    mixes_agents: bool = False
    """The former, so the agents that share it in an env step belong in one batch."""
    draws_when_exploring: bool = False
    draws_when_greedy: bool = False
    own_generators: bool = False
    cannot_explore: str | None = None
    state_types: tuple[str, ...] = ()
    """Of the state's leaves, where the first state's types would not hold the later ones."""
    reference: ReferenceCall | None = None


class TorchNetwork:
    runtime = "torch"

    def __init__(self, recipe: Recipe, traits: Traits, timestep: int, device: str) -> None:
        self.recipe, self.traits, self.timestep, self.device = recipe, traits, timestep, device
        self.critic = self._placed(recipe.build())
        # A user's module may act differently once it is built for inference only.
        self._act_with(self.critic if recipe.known else recipe.build(inference_only=True))
        self.initial_state = to_arrays(self.actor.get_initial_state())
        self.learn(state_types=traits.state_types)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.recipe, self.traits, self.timestep, self.device)

    @property
    def extras(self) -> frozenset[str]:
        return self.traits.extras

    def learn(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)
        if types := traits.get("state_types"):
            leaves = map(np.asarray, nests.leaves(self.initial_state), types)
            self.initial_state = nests.rebuild(self.initial_state, list(leaves))

    def on_cpu(self) -> "TorchNetwork":
        return TorchNetwork(self.recipe, self.traits, self.timestep, "cpu")

    def rebuilt(self, seed: int = 0) -> "TorchNetwork":
        """With an actor that has never been called, and was built from this seed."""
        twin = TorchNetwork.__new__(TorchNetwork)
        vars(twin).update(vars(self))
        twin._act_with(self.recipe.build(inference_only=True, seed=seed))
        return twin

    def repeatably(
        self, inputs: dict[str, Nest], *, seed: int = 0, explore: bool = False
    ) -> dict[str, Nest]:
        """One pass, with every generator in a known state."""
        with self._seeded(seed):
            if self.traits.mixes_rows:
                return self._row_by_row(inputs, None, explore, want_value=False)
            return self._run(inputs, explore, want_value=False)

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        traits, explore = self.traits, seeds is not None
        draws = traits.draws_when_exploring if explore else traits.draws_when_greedy
        if GREEDY_SEEDS in inputs:
            inputs = dict(inputs)
            seeds = inputs.pop(GREEDY_SEEDS)
        if seeds is None and draws and traits.own_generators:  # or replicas would draw alike
            seeds = fresh_seeds(_count(inputs))
        if draws or traits.mixes_rows:
            return self._watching(self._row_by_row, inputs, seeds, explore, want_value)
        return self._watching(self._run, inputs, explore, want_value)

    def run_together(
        self, step: Sequence[tuple["TorchNetwork", dict[str, Nest]]], seed: int, explore: bool
    ) -> list[dict[str, Nest]]:
        """One pass over the agents of one env step, for networks with one `shared_pass`."""
        with self._seeded(seed):
            if not isinstance(self.actor, Member):
                return [self._watching(self._run, step[0][1], explore, False)]
            return self._watching(self._run_container, step, explore)

    @property
    def shared_pass(self) -> Any:
        """The same for all the networks whose agents go through one forward pass."""
        if isinstance(self.actor, Member):
            return type(self.actor.container).__qualname__
        return self if self.traits.mixes_agents else None

    def _act_with(self, actor: Any) -> None:
        self.actor = self._placed(actor)
        actor.is_stateful()  # its first call may draw random numbers, as DreamerV3's does
        self.attributes = Attributes(actor)
        self._memory: str | None = None

    def _placed(self, module: Any) -> Any:
        movable = self.device != "cpu" and isinstance(module, torch.nn.Module)
        return module.to(self.device) if movable else module

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with seeded(seed, self.device):
            if self.traits.own_generators:
                self.attributes.reseed(seed)
            yield

    def _watching(self, work: Callable[..., Result], *arguments: Any) -> Result:
        reference = self.traits.reference
        if reference is None:
            return work(*arguments)
        # A memory that only rare inputs set gets past every probe, so each call is watched.
        before = self.attributes.snapshot()
        outputs = work(*arguments)
        changed = self.attributes.changed_since(before).keys() - reference.scratch
        if changed and not reference.holds_for(self):
            self._memory = min(changed)
        if self._memory:
            raise keeps_memory(self, self._memory)
        return outputs

    def _row_by_row(
        self, inputs: dict[str, Nest], seeds: Array | None, explore: bool, want_value: bool
    ) -> dict[str, Nest]:
        rows = []
        for row in range(_count(inputs)):
            one = nests.take(inputs, slice(row, row + 1))
            with nullcontext() if seeds is None else self._seeded(int(seeds[row])):
                rows.append(self._run(one, explore, want_value))
        outputs: dict[str, Nest] = nests.concatenate(rows)
        return outputs

    def _run(self, inputs: dict[str, Nest], explore: bool, want_value: bool) -> dict[str, Nest]:
        tensors = to_tensors(inputs, self.device)
        with torch.no_grad(), nullcontext() if self.device == "cpu" else full_precision():
            outputs = forward.forward(
                self.actor,
                tree.map_structure(torch.clone, tensors) if want_value else tensors,
                explore_at=self.timestep if explore else None,
                choose=self.traits.chooses_actions,
            )
            if want_value:  # afterwards, so that it takes none of the action's random numbers
                outputs[VALUE] = forward.values(self.critic, tensors)
        arrays: dict[str, Nest] = to_arrays(outputs)
        return arrays

    def _run_container(
        self, step: Sequence[tuple["TorchNetwork", dict[str, Nest]]], explore: bool
    ) -> list[dict[str, Nest]]:
        container = self.actor.container
        inputs = {n.actor.module_id: to_tensors(own, self.device) for n, own in step}
        batch = {name: forward.as_batch(container[name], own) for name, own in inputs.items()}
        with torch.no_grad(), nullcontext() if self.device == "cpu" else full_precision():
            outputs = forward.call(container, batch, self.timestep if explore else None)
            finished = [
                forward.finish(
                    container[name],
                    dict(outputs[name]),
                    explore=explore,
                    choose=network.traits.chooses_actions,
                )
                for name, (network, _) in zip(inputs, step, strict=True)
            ]
        return list(map(to_arrays, finished))


def _count(inputs: dict[str, Nest]) -> int:
    return len(nests.leaves(inputs[OBSERVATIONS])[0])


def keeps_memory(network: TorchNetwork, attribute: str | None = None) -> UnsupportedError:
    how = f"changes itself ({attribute}) as it acts" if attribute else "changes as it acts"
    return IncurableError(
        f"{network.recipe.name} gives another output for the same input: it {how}. "
        "That memory would be shared by every episode. Carry it in STATE_OUT."
    )
