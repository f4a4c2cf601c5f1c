"""Find out how a module behaves by running it."""

from collections.abc import Callable

import numpy as np
from ray.rllib.core.rl_module.apis import ValueFunctionAPI

from policyserve import nests
from policyserve.checkpoints.rllib.modules import rules
from policyserve.checkpoints.rllib.modules.device_arrays import close
from policyserve.checkpoints.rllib.modules.forward import acts_as_dqn
from policyserve.checkpoints.rllib.modules.network import TorchNetwork
from policyserve.checkpoints.rllib.modules.policy_module import PolicyModule
from policyserve.checkpoints.rllib.modules.purity import require_pure
from policyserve.errors import IncurableError, summarize
from policyserve.nests import Nest
from policyserve.policy.distributions import Distribution
from policyserve.policy.networks.network import (
    ACTIONS,
    LOG_PROB,
    LOGITS,
    Q_VALUES,
    STATE_OUT,
    VALUE,
)

Examples = Callable[[int], dict[str, Nest]]
"""From a batch size to made-up inputs for the network."""

_ROWS = 8
_MANY_ROWS = 48


def study(network: TorchNetwork, examples: Examples, timestep: int | None) -> Distribution | None:
    """Sets the network's traits. Gives the rule for its logits, or None if it picks actions."""
    greedy = _first_outputs(network, examples(_ROWS))
    inputs = examples(_ROWS)
    try:
        exploring = network.repeatably(inputs, explore=True)
    except Exception as error:
        network.learn(cannot_explore=f"{network.recipe.name} fails at it ({summarize(error)}).")
        exploring = greedy
    rule = _find_rule(network, greedy, exploring, timestep)
    network.learn(chooses_actions=rule is None)

    def outputs(explore: bool, seed: int = 0) -> dict[str, Nest]:
        explore = explore and not network.traits.cannot_explore
        return network.repeatably(inputs, seed=seed, explore=explore)

    if not network.recipe.known:
        repeats = all(close(outputs(explore), outputs(explore)) for explore in (False, True))
        network.learn(own_generators=not repeats)
    greedy, exploring = outputs(explore=False), outputs(explore=True)
    extras = {name for name in (LOG_PROB, Q_VALUES) if name in greedy and name in exploring}
    if _gives_values(network, inputs):
        extras.add(VALUE)
    draws = rule is None or not close(outputs(explore=True, seed=1), exploring)
    network.learn(extras=frozenset(extras), draws_when_exploring=draws)
    if not network.recipe.known:
        _study_own_code(network, examples)
    return rule


def explores_with_other_logits(network: TorchNetwork, examples: Examples) -> bool:
    inputs = examples(_ROWS)
    return not close(*(network.repeatably(inputs, explore=e)[LOGITS] for e in (False, True)))


def _first_outputs(network: TorchNetwork, inputs: dict[str, Nest]) -> dict[str, Nest]:
    try:
        outputs = network.repeatably(inputs)
        answers = [outputs[name] for name in (ACTIONS, LOGITS) if name in outputs]
        if any(len(leaf) != _ROWS for leaf in nests.leaves(answers)):
            raise ValueError("it gave one answer for many rows")
    except Exception:  # an EnvRunner with one env never gave it more than one row
        network.learn(mixes_rows=True)
        outputs = network.repeatably(inputs)
    if ACTIONS not in outputs and LOGITS not in outputs:
        raise IncurableError(
            f"{network.recipe.name} never acts: like a critic or an encoder, it gives neither "
            f"{ACTIONS} nor {LOGITS}. Choose a module that an agent plays."
        )
    if network.initial_state:  # DreamerV3's starts as integers, and goes on as floats
        pairs = zip(*map(nests.leaves, (network.initial_state, outputs[STATE_OUT])), strict=True)
        types = [b.dtype if b.dtype.kind == "f" != a.dtype.kind else a.dtype for a, b in pairs]
        network.learn(state_types=tuple(dtype.name for dtype in types))
    return outputs


def _find_rule(
    network: TorchNetwork, greedy: dict[str, Nest], exploring: dict[str, Nest], timestep: int | None
) -> Distribution | None:
    if isinstance(network.actor, PolicyModule):
        return network.actor.rule
    if acts_as_dqn(network.actor):
        return rules.epsilon_greedy(network.actor, timestep)
    if ACTIONS in greedy or ACTIONS in exploring or getattr(greedy[LOGITS], "ndim", 0) != 2:
        return None
    return rules.recognise(network.actor, greedy[LOGITS].shape[1])


def _study_own_code(network: TorchNetwork, examples: Examples) -> None:
    reference = require_pure(network, examples)
    inputs = examples(_MANY_ROWS)
    draws = not close(network.repeatably(inputs), network.repeatably(inputs, seed=1))
    inputs = examples(_ROWS)
    alone = [network.repeatably(nests.take(inputs, slice(i, i + 1))) for i in range(_ROWS)]
    mixes = not draws and not close(nests.concatenate(alone), network.repeatably(inputs))
    network.learn(draws_when_greedy=draws, mixes_agents=mixes, reference=reference)
    network.learn(mixes_rows=mixes or network.traits.mixes_rows)


def _gives_values(network: TorchNetwork, inputs: dict[str, Nest]) -> bool:
    if not isinstance(network.critic, ValueFunctionAPI):
        return False
    try:
        return bool(np.shape(network.run(inputs, None, want_value=True)[VALUE]) == (_ROWS,))
    except Exception:  # a central critic, say, needs inputs that acting does not have
        return False
