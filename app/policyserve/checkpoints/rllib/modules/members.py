"""One module of a MultiRLModule that has code of its own, such as a shared encoder."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import tree
from ray import cloudpickle
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from policyserve import nests, spaces
from policyserve.checkpoints.rllib.code_identity import identify_class
from policyserve.checkpoints.rllib.modules import forward
from policyserve.checkpoints.rllib.modules.device_arrays import close, to_arrays, to_tensors
from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe, Recipe, building
from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.saved import SavedContainer, SavedModule
from policyserve.checkpoints.rllib.unpickling import open_state, require_present, unpickle
from policyserve.nests import Nest
from policyserve.policy.networks.network import STATE_IN
from policyserve.policy.transforms import OBSERVATIONS

_TRIALS = 4


class Member(torch.nn.Module):
    """Looks like an RLModule, and acts through its container.

    One that needs the other agents is given made-up `others`, and one row at a time. That serves
    the probes and warm-up; real steps go to the container whole.
    """

    def __init__(self, container: Any, module_id: str, others: dict[str, Nest]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(
            part for part in (container, *container.values()) if isinstance(part, torch.nn.Module)
        )
        self.container, self.module_id, self.others = container, module_id, others
        own = container[module_id]
        self.action_space, self.is_stateful = own.action_space, own.is_stateful
        self.get_initial_state = own.get_initial_state
        self.get_inference_action_dist_cls = own.get_inference_action_dist_cls
        self.get_exploration_action_dist_cls = own.get_exploration_action_dist_cls

    def forward_inference(self, batch: dict[str, Nest]) -> Any:
        return self._act(batch, None)

    def forward_exploration(self, batch: dict[str, Nest], t: int) -> Any:
        return self._act(batch, t)

    def _act(self, batch: dict[str, Nest], explore_at: int | None) -> Any:
        if not self.others:
            return forward.call(self.container, {self.module_id: batch}, explore_at)[self.module_id]
        device = str(tree.flatten(batch)[0].device)
        step = {
            name: forward.as_batch(self.container[name], to_tensors(inputs, device))
            for name, inputs in self.others.items()
        }
        fellows = step[self.module_id]
        step[self.module_id] = {
            column: tree.map_structure(_in_first_place, own, fellows.get(column, own))
            for column, own in batch.items()
        }
        outputs = forward.call(self.container, step, explore_at)[self.module_id]
        return tree.map_structure(lambda leaf: leaf[:1], outputs)


def _in_first_place(own: torch.Tensor, fellows: torch.Tensor) -> torch.Tensor:
    return torch.cat([own, fellows[1:].to(own.dtype)])


@dataclass(frozen=True)
class MemberRecipe:
    cls: type
    kwargs: dict[str, Any]
    state: dict[str, Any]
    """The container's own, if it saves any."""
    modules: dict[str, ModuleRecipe]
    module_id: str
    headcount: dict[str, int]
    """How many agents each module plays. Empty where this one needs none of the others."""
    known = False

    @classmethod
    def of(
        cls, saved: SavedContainer, module_id: str, headcount: Mapping[str, int]
    ) -> "MemberRecipe":
        with hushed():
            call = unpickle(saved.constructor)
            require_present(call["class"])
            modules = {name: ModuleRecipe.of(m) for name, m in saved.read_modules().items()}
            state = open_state(saved.state) or {}
        kwargs = call["ctor_args_and_kwargs"][1]
        alone = cls(call["class"], kwargs, state, modules, module_id, {})
        headcount = {module_id: 1, **headcount}
        return alone if _acts_alone(alone, headcount) else replace(alone, headcount=headcount)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (cloudpickle.dumps(vars(self)),)

    @property
    def name(self) -> str:
        return f"{self.modules[self.module_id].name} in {self.cls.__name__}"

    def build(self, *, inference_only: bool = False, seed: int = 0) -> Member:
        specs = {k: v for k, v in self.kwargs["rl_module_specs"].items() if k in self.modules}
        kwargs = self.kwargs | {"rl_module_specs": specs, "inference_only": inference_only}
        with building(self.name, seed):
            container = self.cls(**kwargs)
            if self.state:
                container.set_state(self.state)
            for name, recipe in self.modules.items():
                recipe.restore(container[name], allow_unused=inference_only)
            return Member(container, self.module_id, _made_up(container, self.headcount, 0)).eval()

    @property
    def classes(self) -> list[Any]:
        return [self.cls, *(cls for recipe in self.modules.values() for cls in recipe.classes)]

    def identity(self, module: Any) -> Any:
        parts = {name: r.identity(module.container[name]) for name, r in self.modules.items()}
        config = self.kwargs.get("model_config")
        return [identify_class(self.cls), config, self.state, parts, self.module_id]


def recipes_for(
    saved: SavedModule,
    container: SavedContainer | None,
    module_id: str,
    headcount: Callable[[], Mapping[str, int]],
) -> Iterator[Recipe]:
    """Alone if it can be. A container may also give it a part, without any forward pass."""
    if container is None or not _has_own_forward_pass(container):
        with hushed():
            recipe = ModuleRecipe.of(saved)
        yield recipe
    if container is not None:
        yield MemberRecipe.of(container, module_id, headcount())


def _has_own_forward_pass(saved: SavedContainer) -> bool:
    with hushed():
        cls = unpickle(saved.constructor)["class"]
    require_present(cls)
    methods = (*forward.ACTING_METHODS, "_forward")
    return any(getattr(cls, name) is not getattr(MultiRLModule, name) for name in methods)


def _acts_alone(recipe: MemberRecipe, headcount: dict[str, int]) -> bool:
    """Whether its output is the same beside any agents. NaN shows even a path of no weight."""
    member, own = recipe.build(inference_only=True), recipe.module_id

    def run(inputs: dict[str, Nest], others: dict[str, Nest]) -> Nest:
        member.others = others
        with torch.no_grad(), seeded(0):
            return to_arrays(forward.forward(member, to_tensors(inputs, "cpu")))

    def spoilt(leaf: Any) -> Any:
        return np.full_like(leaf, np.nan) if leaf.dtype.kind == "f" else leaf

    try:
        for seed in range(_TRIALS):
            inputs = _made_up(member.container, {own: 1}, _TRIALS + seed)[own]
            others = _made_up(member.container, headcount, seed)
            others = others if seed else nests.map_leaves(spoilt, others)
            if not close(run(inputs, {}), run(inputs, others)):
                return False
    except Exception:  # it looked for another agent's batch
        return False
    return True


def _made_up(container: Any, headcount: Mapping[str, int], seed: int) -> dict[str, Nest]:
    others = {}
    for index, (name, count) in enumerate(headcount.items()):
        space = spaces.adopted(container[name].observation_space)
        others[name] = {OBSERVATIONS: spaces.examples(space, count, 100 * seed + index)}
        if state := to_arrays(container[name].get_initial_state()):
            others[name][STATE_IN] = nests.stack([state] * count)
    return others


def _from_bytes(data: bytes) -> MemberRecipe:
    with hushed():
        return MemberRecipe(**cloudpickle.loads(data))
