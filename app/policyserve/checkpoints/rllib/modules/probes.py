"""Find out how a module behaves by running it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from ray.rllib.core.rl_module.apis import ValueFunctionAPI

from policyserve import nests
from policyserve.checkpoints.rllib.modules import rules
from policyserve.checkpoints.rllib.modules.device_arrays import close
from policyserve.checkpoints.rllib.modules.forward import acts_as_dqn
from policyserve.checkpoints.rllib.modules.purity import require_pure
from policyserve.checkpoints.rllib.modules.torch_network import Habits, TorchNetwork
from policyserve.checkpoints.rllib.process_state import seeded
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution
from policyserve.policy.networks.network import ACTIONS, LOG_PROB, LOGITS, Q_VALUES, STATE_IN, VALUE

Examples = Callable[[int], dict[str, Nest]]
"""From a batch size to made-up inputs for the network."""

_ROWS = 8


def with_random_state(examples: Examples, initial_state: Nest) -> Examples:
    """An episode's first state is all zeros, which would hide a fault in how it is fed back."""

    def stateful(count: int) -> dict[str, Nest]:
        rng = np.random.default_rng(count)

        def vary(leaf: np.ndarray) -> np.ndarray:
            rows = np.repeat(leaf[None], count, axis=0)
            noise = rng.uniform(-0.5, 0.5, rows.shape) if leaf.dtype.kind == "f" else 0
            return np.asarray(rows + noise, leaf.dtype)

        return examples(count) | {STATE_IN: nests.map_leaves(vary, initial_state)}

    return stateful if initial_state else examples


def study(network: TorchNetwork, examples: Examples, timestep: int | None) -> Distribution | None:
    """Sets the network's habits. Gives the rule for its logits, or None if it picks actions."""
    inputs = examples(_ROWS)
    greedy, exploring = (_run(network, inputs, explore=explore) for explore in (False, True))
    rule: Distribution | None = None
    if acts_as_dqn(network.actor):
        rule = rules.epsilon_greedy(network.actor, timestep)
    elif ACTIONS not in greedy and ACTIONS not in exploring and greedy[LOGITS].ndim == 2:
        rule = rules.recognise(network.actor, greedy[LOGITS].shape[1])
    network.habits = Habits(chooses_actions=rule is None)

    greedy, exploring = (_run(network, inputs, explore=explore) for explore in (False, True))
    extras = {name for name in (LOG_PROB, Q_VALUES) if name in greedy and name in exploring}
    if _gives_values(network, inputs):
        extras.add(VALUE)
    network.habits = replace(network.habits, extras=frozenset(extras))
    if not network.recipe.known:
        witness = require_pure(network, examples)
        alone = [_run(network, nests.take(inputs, slice(i, i + 1))) for i in range(_ROWS)]
        mixes_rows = not close(nests.concatenate(alone), greedy)
        network.habits = replace(network.habits, mixes_rows=mixes_rows, witness=witness)
    draws = rule is None or not close(_run(network, inputs, explore=True, seed=1), exploring)
    network.habits = replace(network.habits, draws_when_exploring=draws)
    return rule


def explores_with_other_logits(network: TorchNetwork, examples: Examples) -> bool:
    inputs = examples(_ROWS)
    return not close(_run(network, inputs)[LOGITS], _run(network, inputs, explore=True)[LOGITS])


def is_random_when_greedy(network: TorchNetwork, examples: Examples) -> bool:
    inputs = examples(_ROWS)
    return not close(_run(network, inputs), _run(network, inputs, seed=1))


def _run(
    network: TorchNetwork, inputs: dict[str, Nest], *, explore: bool = False, seed: int = 0
) -> dict[str, Nest]:
    with seeded(seed, network.device):
        return network.run(inputs, np.zeros(_ROWS, np.uint64) if explore else None, False)


def _gives_values(network: TorchNetwork, inputs: dict[str, Nest]) -> bool:
    if not isinstance(network.critic, ValueFunctionAPI):
        return False
    try:
        return bool(network.run(inputs, None, want_value=True)[VALUE].shape == (_ROWS,))
    except Exception:  # a central critic, say, needs inputs that acting does not have
        return False
