"""An old-stack Policy in the shape of an RLModule, so that the same probes and runtimes take it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy import TorchPolicy
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2

from policyserve.checkpoints.rllib.modules.device_arrays import to_arrays
from policyserve.errors import UnsupportedError
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution, EpsilonGreedy
from policyserve.policy.networks.network import (
    ACTIONS,
    LOG_PROB,
    LOGITS,
    Q_VALUES,
    STATE_IN,
    STATE_OUT,
)
from policyserve.policy.transforms import OBSERVATIONS

_ACTING = ("compute_actions", "compute_actions_from_input_dict", "action_sampler_fn")


class PolicyModule(torch.nn.Module, ValueFunctionAPI):
    """No tensor has a time axis. The state holds as many past states as the model looks at."""

    def __init__(self, policy: Any, rule: Distribution | None, *, by_its_model: bool) -> None:
        """`rule` is ours for the policy's distribution, where that is one of RLlib's defaults."""
        super().__init__()
        self.model, self.action_space = getattr(policy, "model", None), policy.action_space
        self.plain = by_its_model and _is_plain(policy)
        self.rule = rule if self.plain else None
        self.policy = policy
        self._memories = _state_shifts(policy)

    def is_stateful(self) -> bool:
        """To `forward`, which would add a time axis."""
        return False

    def get_initial_state(self) -> dict[str, Nest]:
        first = to_arrays(list(self.policy.get_initial_state()))
        return {
            name: np.stack([first[int(name)]] * -min(shifts)).astype(np.float32)
            for name, shifts in self._memories.items()
        }

    def forward_inference(self, batch: dict[str, Nest]) -> dict[str, Nest]:
        return self._act(batch, None)

    def forward_exploration(self, batch: dict[str, Nest], t: int) -> dict[str, Nest]:
        return self._act(batch, t)

    def compute_values(self, batch: dict[str, Nest], embeddings: Any = None) -> torch.Tensor:
        if not self.plain or isinstance(self.policy, TorchPolicy):
            raise NotImplementedError("only a plain actor-critic has a value")
        self._distribution_inputs(self._columns(batch))
        values: torch.Tensor = self.model.value_function()  # type: ignore[union-attr]
        return values

    def _act(self, batch: dict[str, Nest], explore_at: int | None) -> dict[str, Nest]:
        columns = self._columns(batch)
        if self.rule is not None:
            logits, _, states = self._distribution_inputs(columns)
            outputs = {LOGITS: logits}
            if isinstance(self.rule, EpsilonGreedy):
                outputs[Q_VALUES] = logits
        elif self.plain and explore_at is None:  # in tensors throughout, so that it can be exported
            logits, distribution, states = self._distribution_inputs(columns)
            outputs = {ACTIONS: distribution(logits, self.model).deterministic_sample()}
            outputs[LOG_PROB] = torch.zeros_like(logits[:, 0])
        else:
            actions, states, extras = self.policy.compute_actions_from_input_dict(
                SampleBatch(to_arrays(columns)), explore=explore_at is not None, timestep=explore_at
            )
            if isinstance(actions, list):  # one a row, as a hand-written policy gives them
                actions = tree.map_structure(lambda *rows: np.stack(rows), *actions)
            outputs = {ACTIONS: actions, LOG_PROB: extras.get(LOG_PROB)}
        if self._memories:
            outputs[STATE_OUT] = {
                name: torch.cat([past[:, 1:], _like(states[int(name)], past)[:, None]], dim=1)
                for name, past in batch[STATE_IN].items()
            }
        return outputs

    def _columns(self, batch: dict[str, Nest]) -> dict[str, Nest]:
        columns = {name: value for name, value in batch.items() if name != STATE_IN}
        for name, shifts in self._memories.items():
            past = batch[STATE_IN][name]
            picked = [past.shape[1] + shift for shift in shifts]
            columns[f"state_in_{name}"] = past[:, picked if len(picked) > 1 else picked[0]]
        return columns

    def _distribution_inputs(self, columns: dict[str, Nest]) -> tuple[Any, Any, Sequence[Any]]:
        """The first half of `compute_actions`: logits, the distribution's class, the states."""
        policy, states = self.policy, [columns[f"state_in_{name}"] for name in self._memories]
        rows = tree.flatten(columns[OBSERVATIONS])[0]
        lengths = rows.new_ones(rows.shape[0], dtype=torch.long) if states else None
        columns["is_training"] = True  # as RLlib tells a model, even to act
        if isinstance(policy, TorchPolicy) and policy.action_distribution_fn:
            return policy.action_distribution_fn(policy, self.model, columns, explore=False)  # type: ignore[no-any-return]
        logits, states = self.model(columns, states, lengths)  # type: ignore[misc]
        return logits, policy.dist_class, states


def views_of(policy: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    """From each input that the policy reads to act, to its source column and the steps of it."""
    views: Mapping[str, Any] = policy.view_requirements
    read = {name: view for name, view in views.items() if view.used_for_compute_actions}
    if not isinstance(policy, TorchPolicy | TorchPolicyV2):  # RLlib never finds out what it reads
        unread = ("rewards", "terminateds", "truncateds", "eps_id", "unroll_id", "agent_index", "t")
        read = {name: view for name, view in read.items() if name not in unread}
    return {n: (v.data_col or n, tuple(v.shift_arr.tolist())) for n, v in read.items()}


def _state_shifts(policy: Any) -> dict[str, tuple[int, ...]]:
    shifts = {}
    for name, (source, steps) in views_of(policy).items():
        if name.startswith("state_in_"):
            number = name.removeprefix("state_in_")
            if source != f"state_out_{number}" or max(steps) >= 0:
                raise UnsupportedError(f"its model takes {name} from {source} at {steps}.")
            shifts[number] = steps
    return dict(sorted(shifts.items(), key=lambda item: int(item[0])))


def _is_plain(policy: Any) -> bool:
    """Whether its action is a sample of the distribution that its model's output gives."""
    kind = type(policy)
    if isinstance(policy, TorchPolicyV2):
        methods = (*_ACTING, "action_distribution_fn")
        return all(getattr(kind, name) is getattr(TorchPolicyV2, name) for name in methods)
    if not isinstance(policy, TorchPolicy) or policy.action_sampler_fn:
        return False
    own = policy.action_distribution_fn
    return all(getattr(kind, name) is getattr(TorchPolicy, name) for name in _ACTING[:2]) and (
        own is None or own.__module__.startswith("ray.rllib.algorithms.")
    )


def _like(value: Any, tensor: torch.Tensor) -> torch.Tensor:
    return (value if torch.is_tensor(value) else torch.as_tensor(value)).to(tensor)
