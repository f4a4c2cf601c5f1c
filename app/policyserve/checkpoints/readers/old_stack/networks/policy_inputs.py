"""Rebuild RLlib's own Policy, and find what its sampler would feed it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from ray.rllib.models.preprocessors import get_preprocessor

from policyserve import nests, spaces
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.plan import ModulePlan
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.rllib.examples import Examples
from policyserve.checkpoints.rllib.modules.device_arrays import close
from policyserve.checkpoints.rllib.modules.network import TorchNetwork, Traits
from policyserve.checkpoints.rllib.modules.policy_module import views_of
from policyserve.checkpoints.rllib.policy_recipe import PolicyRecipe
from policyserve.errors import UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.networks.network import ACTIONS, LOGITS, STATE_OUT
from policyserve.policy.old_stack_transforms import FeedPast
from policyserve.policy.transforms import OBSERVATIONS, RowMap, Transform

_COMPARED_ROWS = 8


def rebuild(
    plan: ModulePlan, saved: SavedPolicy, name: str, *, known: bool
) -> tuple[PolicyRecipe, list[Transform]]:
    """Its recipe, and the plan's input transforms with those that only the Policy can tell."""
    spec = repickle(saved.spec, "The policy's config")
    recipe = PolicyRecipe.of(name, spec, saved.weights, plan.rule, known=known)
    network = TorchNetwork(recipe, Traits(), 0, "cpu")
    space, before = plan.observation_space, list(plan.input_transforms)
    if spaces.is_ragged(space):
        before.append(Preprocess(recipe.spaces[0].original_space))
    before += _past_inputs(plan, saved, network.actor.policy)
    if not _acts_by_its_model(Examples(network, space, before)):
        recipe = replace(recipe, by_its_model=False, known=False)
    return recipe, before


def _past_inputs(plan: ModulePlan, saved: SavedPolicy, policy: Any) -> list[Transform]:
    feeds = list[Transform]()
    actions = spaces.structure(plan.action_space)
    nested = isinstance(actions, dict | tuple)
    width = sum(int(np.prod(part.shape)) for part in nests.leaves(actions))
    forms: dict[str, Any] = {"rewards": ((), np.float32)}
    if not (nested and saved.config.get("_disable_action_flattening")):
        forms["actions"] = ((width,), np.float32) if nested else (actions.shape, actions.dtype)
    if policy.observation_space.shape is not None:
        forms[OBSERVATIONS] = (
            policy.observation_space.shape,
            getattr(plan.network_space, "dtype", np.float32),
        )
    for name, (source, shifts) in views_of(policy).items():
        if name.startswith("state_in_") or (name, shifts) == (OBSERVATIONS, (0,)):
            continue
        if source not in forms or max(shifts) > (0 if source == OBSERVATIONS else -1):
            raise UnsupportedError(
                f"its model reads {name} from RLlib's sampler, which is not reproduced here. Put "
                "it in the observation."
            )
        if saved.connectors is not None and f"prev_{source}" in policy.view_requirements:
            shifts = _as_sampled(shifts, policy.view_requirements)
        shape, dtype = forms[source]
        blank = np.zeros((len(shifts), *shape) if len(shifts) > 1 else shape, dtype)
        clipping = pipeline.reward_clipping(saved) if source == "rewards" else (False, None)
        feeds.append(FeedPast(name, source, tuple(-shift for shift in shifts), blank, *clipping))
    return feeds


def _as_sampled(shifts: tuple[int, ...], views: dict[str, Any]) -> tuple[int, ...]:
    """RLlib's connectors read past actions and rewards one place too early, in a ring buffer.

    With a ring of one step, as an LSTM has, that comes out right. We repeat it for any other,
    since the policy played its training episodes that way.
    """
    ring = max(
        int((view.data_col or name) in (OBSERVATIONS, "infos")) - int(view.shift_arr.min())
        for name, view in views.items()
    )
    return tuple((shift - 1) % ring - ring for shift in shifts)


def _acts_by_its_model(examples: Examples) -> bool:
    """Whether calling the model, which can be exported, gives what `compute_actions` does."""
    network, module = examples.network, examples.network.actor
    rule = module.rule
    try:
        inputs = examples(_COMPARED_ROWS)
        ours = network.repeatably(inputs)
        module.plain, module.rule = False, None
        theirs = network.repeatably(inputs)
    except Exception:  # the probes will look for inputs that it can take
        return False
    actions = ours[ACTIONS] if rule is None else rule.greedy(ours[LOGITS])
    return close([actions, ours.get(STATE_OUT, [])], [theirs[ACTIONS], theirs.get(STATE_OUT, [])])


@dataclass(frozen=True, eq=False)
class Preprocess(RowMap):
    """RLlib's own preprocessor, for the spaces that `Flatten` does not know."""

    name = "rllib_preprocessor"
    space: Any

    def convert(self, values: Nest) -> Array:
        rows = (nests.take(values, row) for row in range(len(nests.leaves(values)[0])))
        return np.stack([self._preprocessor.transform(row) for row in rows]).astype(np.float32)

    def describe(self) -> str:
        return "RLlib's preprocessor, which pads each list to its longest"

    def settings(self) -> dict[str, Any]:
        return {"name": self.name}

    @cached_property
    def _preprocessor(self) -> Any:
        return get_preprocessor(self.space)(self.space)
