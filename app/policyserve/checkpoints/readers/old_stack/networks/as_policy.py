"""Have the installed RLlib run an old-stack policy that no graph of ours reproduces."""

from contextlib import suppress
from dataclasses import replace

from gymnasium.spaces import Discrete

from policyserve.checkpoints.pickles.inert import attributes
from policyserve.checkpoints.plan import ModulePlan, TorchSource, has_mask
from policyserve.checkpoints.readers.old_stack.action_rules import (
    default_rule,
    epsilon_greedy,
    why_not_explore,
)
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy, class_name
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import algorithm_of
from policyserve.checkpoints.readers.old_stack.refusals import unknown_options
from policyserve.checkpoints.training.releases import MIRRORED
from policyserve.envs import EnvSpec
from policyserve.errors import UnsupportedError
from policyserve.policy.distributions import Distribution
from policyserve.spaces import Space

_OLDEST = (2, 4)
"""Since then, RLlib's torch models and policies have acted as the installed ones do."""
_ON_POLICY = ("PPO", "APPO", "IMPALA", "MARWIL")
_INSTALLED = (*_ON_POLICY, "DQN", "SAC", "CQL")
_MODEL_CONFIGS = ("model", "policy_model_config", "q_model_config")


def runs_as_policy(policy: SavedPolicy) -> bool:
    """Whether the installed RLlib can stand in for the one that trained it."""
    model = attributes(policy.config["model"])
    if policy.observation_space is None or policy.action_space is None:
        return False
    # A custom model may have options of its own. RLlib's would ignore one that it has dropped.
    has_dropped = unknown_options(model) and not model.get("custom_model")
    return (
        policy.release >= _OLDEST
        and policy.torch
        and (_has_own_class(policy) or algorithm_of(policy) in _INSTALLED)
        and not (model.get("custom_preprocessor") or has_dropped)
    )


def as_policy(plan: ModulePlan, policy: SavedPolicy, env: EnvSpec, *, run_code: bool) -> ModulePlan:
    model = attributes(policy.config["model"])
    own_code = [
        f"the custom {part} {class_name(named)}"
        for config in _MODEL_CONFIGS
        for key, part in (("custom_model", "model"), ("custom_action_dist", "distribution"))
        if (named := attributes(policy.config.get(config)).get(key))
    ]
    own_code += [f"the policy class {policy.policy_class}"] * _has_own_class(policy)
    usual = "the attention net" if model.get("use_attention") else f"RLlib's {policy.policy_class}"
    name = next(iter(own_code), usual)
    rule = None if model.get("custom_action_dist") else _rule(policy, plan.action_space)
    unproved = (
        f"Another Ray trained {name}, and the installed one runs it. To prove that they act alike, "
        "use `policyserve verify` with --python."
    )
    plan = replace(
        plan,
        network_name=f"{name} (torch)",
        rule=rule,
        masked=has_mask(plan.observation_space) and bool(own_code),
        cannot_explore=why_not_explore(policy, rule),
        unproved=[unproved] * (policy.release != MIRRORED),
        rllib_runs=tuple(dict.fromkeys(own_code or [name])),
        scripted=not policy.weights,
    )
    if not run_code:
        return plan
    from policyserve.checkpoints.readers.old_stack.networks.policy_inputs import rebuild

    known = not (own_code or policy.config.get("noisy"))
    recipe, before = rebuild(plan, policy, name, known=known)
    source = TorchSource(lambda: [recipe], env, policy.timestep, cpu_only=True)
    return replace(plan, input_transforms=before, network=source)


def _has_own_class(policy: SavedPolicy) -> bool:
    return not isinstance(policy.spec.get("policy_class"), str | None)


def _rule(policy: SavedPolicy, actions: Space) -> Distribution | None:
    algorithm = None if _has_own_class(policy) else algorithm_of(policy)
    if algorithm == "DQN" and isinstance(actions, Discrete):
        return epsilon_greedy(policy)
    if algorithm in _ON_POLICY:
        with suppress(UnsupportedError):
            return default_rule(actions, policy.release)[0]
    return None
