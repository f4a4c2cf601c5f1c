"""How the old stack turns a network's output into an action, greedily and when exploring."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from policyserve import nests, spaces
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.refusals import (
    RETRAIN,
    exploration_settings,
    exploration_type,
)
from policyserve.checkpoints.training.releases import Release
from policyserve.errors import UnsupportedError
from policyserve.policy.distributions import (
    Categorical,
    Composite,
    Deterministic,
    Distribution,
    EpsilonGreedy,
    Gaussian,
    MultiCategorical,
)
from policyserve.spaces import Space


def default_rule(space: Space, release: Release) -> tuple[Distribution, int]:
    """The rule that RLlib's catalog picks for the space, and how many logits it takes."""
    if isinstance(space, Dict | Tuple):
        if release < (1, 13) and not has_sorted_keys(space):
            raise UnsupportedError(f"its action Dict's keys are not in sorted order. {RETRAIN}")
        leaves = nests.leaves(spaces.structure(space))
        parts, sizes = zip(*(default_rule(leaf, release) for leaf in leaves), strict=True)
        return Composite(space, parts, sizes), sum(sizes)
    if isinstance(space, Discrete):
        return Categorical(), int(space.n)
    if isinstance(space, MultiDiscrete) and space.nvec.ndim == 1:
        return MultiCategorical(tuple(space.nvec.tolist())), int(space.nvec.sum())
    if isinstance(space, Box) and len(space.shape) == 1:
        if not space.low.dtype.name.startswith("int"):
            return Gaussian(), 2 * space.shape[0]
        choices = int(space.high.max()) - int(space.low.min()) + 1
        return MultiCategorical((choices,) * space.shape[0]), choices * space.shape[0]
    raise UnsupportedError(f"its actions are of the space {spaces.shorthand(space)}. {RETRAIN}")


def has_sorted_keys(space: Space) -> bool:
    if isinstance(space, Dict):
        in_order = list(space.spaces) == sorted(space.spaces)
        return in_order and all(map(has_sorted_keys, space.spaces.values()))
    return not isinstance(space, Tuple) or all(map(has_sorted_keys, space.spaces))


def epsilon_greedy(policy: SavedPolicy) -> EpsilonGreedy:
    """At the saved timestep. The saved `cur_epsilon` is stale if only remote workers sampled."""
    settings = exploration_settings(policy.config)
    usual = exploration_type(policy.config) == "EpsilonGreedy"
    if not usual or policy.timestep is None or settings.get("epsilon_schedule"):
        return EpsilonGreedy(None, old_stack=True)
    start = settings.get("warmup_timesteps", 0)
    times = start, start + settings.get("epsilon_timesteps", 10**5)
    values = settings.get("initial_epsilon", 1.0), settings.get("final_epsilon", 0.05)
    return EpsilonGreedy(float(np.interp(policy.timestep, times, values)), old_stack=True)


def why_not_explore(policy: SavedPolicy, rule: Distribution | None) -> str | None:
    kind = exploration_type(policy.config)
    if isinstance(rule, EpsilonGreedy):
        if rule.epsilon is not None:
            return None
        if kind == "EpsilonGreedy":
            return "This checkpoint does not tell the epsilon that its DQN had reached."
    elif kind == "StochasticSampling" and not isinstance(rule, Deterministic):
        warm_up = exploration_settings(policy.config).get("random_timesteps", 0)
        if warm_up > (policy.timestep or 0):
            return f"This policy may still have been within its {warm_up} random_timesteps."
        return None
    return f"This policy explored with RLlib's {kind}, which is not reproduced here."
