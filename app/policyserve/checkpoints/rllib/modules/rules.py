"""Recognise a module's action distribution, so that NumPy can apply it with seeds of our own."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, MultiDiscrete, Tuple
from ray.rllib.core.distribution.torch import torch_distribution as rllib

from policyserve import nests, spaces
from policyserve.checkpoints.rllib.modules.device_arrays import to_arrays, to_tensors
from policyserve.checkpoints.rllib.rllib_private import parts_of
from policyserve.nests import Array
from policyserve.policy import distributions as ours
from policyserve.policy.noise import Noise
from policyserve.spaces import Space

_SIMPLE = {
    rllib.TorchCategorical: ours.Categorical(),
    rllib.TorchDiagGaussian: ours.Gaussian(),
    rllib.TorchSquashedGaussian: ours.SquashedGaussian(),
}


def recognise(module: Any, width: int) -> ours.Distribution | None:
    """None unless RLlib's class is one we know, and agrees with ours on random logits."""
    logits = np.random.default_rng(0).uniform(-1, 0.5, (32, width)).astype(np.float32)
    try:
        greedy, sampling = (
            cls.from_logits(torch.from_numpy(logits))
            for cls in (
                module.get_inference_action_dist_cls(),
                module.get_exploration_action_dist_cls(),
            )
        )
        rule = _rule_for(greedy, module.action_space)
        if rule is None or rule != _rule_for(sampling, module.action_space):
            return None
        return rule if _agrees(rule, logits, greedy, sampling) else None
    except Exception:  # RLlib's own class then picks the actions, and reports its own errors
        return None


def epsilon_greedy(module: Any, timestep: int | None) -> ours.EpsilonGreedy:
    schedule = module.epsilon_schedule
    if schedule.use_schedule and timestep is None:
        return ours.EpsilonGreedy(None)
    return ours.EpsilonGreedy(float(schedule.update(timestep)))


def _rule_for(distribution: Any, space: Space) -> ours.Distribution | None:
    cls = type(distribution)
    if cls.__qualname__.endswith("get_partial_dist_cls.<locals>.DistributionPartial"):
        cls = cls.__bases__[0]
    if cls is rllib.TorchMultiCategorical and isinstance(space, MultiDiscrete):
        return ours.MultiCategorical(tuple(space.nvec.tolist()))
    if cls is rllib.TorchMultiDistribution and isinstance(space, Dict | Tuple):
        leaves = nests.leaves(spaces.structure(space))
        children = parts_of(distribution)
        parts = [_rule_for(child, leaf) for child, leaf in zip(children, leaves, strict=True)]
        known = tuple(part for part in parts if part is not None)
        if len(known) < len(parts):
            return None
        return ours.Composite(space, known, tuple(map(_logit_count, leaves)))
    return _SIMPLE.get(cls)


def _logit_count(space: Any) -> int:
    if isinstance(space, MultiDiscrete):
        return int(space.nvec.sum())
    return int(space.n) if hasattr(space, "n") else 2 * int(np.prod(space.shape))


def _agrees(rule: ours.Distribution, logits: Array, greedy: Any, sampling: Any) -> bool:
    theirs = nests.leaves(to_arrays(greedy.to_deterministic().sample()))
    same_greedy = all(map(np.array_equal, nests.leaves(rule.greedy(logits)), theirs))
    actions, log_probs = rule.sample(logits, Noise(np.arange(len(logits), dtype=np.uint64)))
    their_log_probs = to_arrays(sampling.logp(to_tensors(actions, "cpu")))
    # The median, since undoing tanh in float32 is coarse for samples near the bounds.
    return same_greedy and bool(np.median(np.abs(log_probs - their_log_probs)) < 1e-4)
