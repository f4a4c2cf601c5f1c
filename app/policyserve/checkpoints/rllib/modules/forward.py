"""Call an RLModule as its EnvRunner does, on tensors with no time axis."""

from typing import Any

import torch
import tree
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.rl_module.apis import QNetAPI

from policyserve.nests import Nest
from policyserve.policy.networks.network import (
    ACTIONS,
    FIRST_STEP,
    LOG_PROB,
    LOGITS,
    Q_VALUES,
    STATE_IN,
    STATE_OUT,
)

ACTING_METHODS = (
    "forward_inference",
    "forward_exploration",
    "_forward_inference",
    "_forward_exploration",
)
_TIMELESS = (STATE_IN, FIRST_STEP)


def acts_as_dqn(module: Any) -> bool:
    """Whether its action is the plain argmax, or epsilon-greedy, of `compute_q_values`."""
    return isinstance(module, DefaultDQNTorchRLModule) and all(
        getattr(type(module), name) is getattr(DefaultDQNTorchRLModule, name)
        for name in ACTING_METHODS
    )


def forward(
    module: Any, inputs: dict[str, Nest], *, explore_at: int | None = None, choose: bool = False
) -> dict[str, Nest]:
    """`explore_at` is the timestep to explore at. `choose` adds ACTIONS, as RLlib picks them."""
    batch = as_batch(module, inputs)
    if acts_as_dqn(module):
        computed = module.compute_q_values(batch)
        outputs = {LOGITS: computed[QF_PREDS], Q_VALUES: computed[QF_PREDS]}
        if STATE_OUT in computed:
            outputs[STATE_OUT] = computed[STATE_OUT]
    else:
        outputs = dict(call(module, batch, explore_at))
    if choose and isinstance(module, DefaultDQNTorchRLModule) and isinstance(module, QNetAPI):
        outputs[Q_VALUES] = module.compute_q_values(as_batch(module, inputs))[QF_PREDS]
    return finish(module, outputs, explore=explore_at is not None, choose=choose)


def call(module: Any, batch: dict[str, Nest], explore_at: int | None) -> Any:
    if explore_at is None:
        return module.forward_inference(batch)
    return module.forward_exploration(batch, t=explore_at)


def finish(
    module: Any, outputs: dict[str, Nest], *, explore: bool, choose: bool
) -> dict[str, Nest]:
    if choose and ACTIONS not in outputs:
        _choose(module, outputs, explore=explore)
    axes = 2 if module.is_stateful() else 1
    if not explore and getattr(outputs.get(LOG_PROB), "ndim", axes) > axes:
        # RLlib's greedy distributions give zeros shaped like the action, which a sum broadcasts.
        outputs[LOG_PROB] = torch.zeros(outputs[LOG_PROB].shape[:axes])
    return {
        column: value if column == STATE_OUT else _without_time(module, value)
        for column, value in outputs.items()
        if value is not None
    }


def values(module: Any, inputs: dict[str, Nest]) -> torch.Tensor:
    estimate: torch.Tensor = module.compute_values(as_batch(module, inputs))
    return estimate.reshape(-1)


def _choose(module: Any, outputs: dict[str, Nest], *, explore: bool) -> None:
    if explore:
        distribution = module.get_exploration_action_dist_cls().from_logits(outputs[LOGITS])
        outputs[ACTIONS] = distribution.sample()
        outputs.setdefault(LOG_PROB, distribution.logp(outputs[ACTIONS]))
    else:
        distribution = module.get_inference_action_dist_cls().from_logits(outputs[LOGITS])
        outputs[ACTIONS] = distribution.to_deterministic().sample()
        rows = tree.flatten(outputs[LOGITS])[0].shape[: 2 if module.is_stateful() else 1]
        outputs[LOG_PROB] = torch.zeros(rows)  # the greedy rule is certain


def as_batch(module: Any, inputs: dict[str, Nest]) -> dict[str, Nest]:
    """Fresh containers every time, since modules pop keys from them."""
    timed = module.is_stateful()
    return {
        column: tree.map_structure(
            lambda x, add=timed and column not in _TIMELESS: x.unsqueeze(1) if add else x, nest
        )
        for column, nest in inputs.items()
    }


def _without_time(module: Any, nest: Nest) -> Nest:
    return tree.map_structure(lambda x: x[:, 0], nest) if module.is_stateful() else nest
