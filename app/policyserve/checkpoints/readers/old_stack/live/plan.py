"""What can be told of such a policy without Ray, and without running any of its code."""

from contextlib import suppress
from dataclasses import dataclass, replace

from gymnasium.spaces import Discrete

from policyserve import spaces
from policyserve.checkpoints.pickles.inert import attributes
from policyserve.checkpoints.readers.old_stack import pipeline
from policyserve.checkpoints.readers.old_stack.action_rules import default_rule, epsilon_greedy
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy, class_name
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import algorithm_of
from policyserve.checkpoints.readers.old_stack.refusals import check_config, unknown_options
from policyserve.checkpoints.rllib.env_samples import Sampler
from policyserve.checkpoints.rllib.given_types import as_given
from policyserve.errors import UnsupportedError
from policyserve.policy.distributions import Distribution
from policyserve.policy.transforms import Transform
from policyserve.spaces import Space

_OLDEST = (2, 4)
"""Since then, RLlib's torch models and policies have acted as the installed ones do."""
_ON_POLICY = ("PPO", "APPO", "IMPALA", "MARWIL")
_INSTALLED = (*_ON_POLICY, "DQN", "SAC", "CQL")
_MODEL_CONFIGS = ("model", "policy_model_config", "q_model_config")


@dataclass(frozen=True)
class Plan:
    policy: SavedPolicy
    name: str
    own_code: tuple[str, ...]
    """The parts that are the user's."""
    observing: pipeline.Observing
    action_space: Space
    action_transforms: list[Transform]
    rule: Distribution | None

    @property
    def known(self) -> bool:
        return not self.own_code and not self.policy.config.get("noisy")


def plan_for(policy: SavedPolicy, sampler: Sampler) -> Plan | None:
    """None if the installed RLlib cannot stand in for the one that trained it."""
    observations, actions = policy.observation_space, policy.action_space
    if observations is None or actions is None or policy.release < _OLDEST or policy.module:
        return None
    own_class = not isinstance(policy.spec.get("policy_class"), str | None)
    model = attributes(policy.config["model"])
    if not (policy.torch and (own_class or algorithm_of(policy) in _INSTALLED)):
        return None
    # A custom model may have options of its own. RLlib's would ignore one that it has dropped.
    if model.get("custom_preprocessor") or (
        unknown_options(model) and not model.get("custom_model")
    ):
        return None
    check_config(policy.config)
    own_code = [
        f"the custom {part} {class_name(named)}"
        for config in _MODEL_CONFIGS
        for key, part in (("custom_model", "model"), ("custom_action_dist", "distribution"))
        if (named := attributes(policy.config.get(config)).get(key))
    ]
    own_code += [f"the policy class {policy.policy_class}"] * own_class
    usual = "the attention net" if model.get("use_attention") else f"RLlib's {policy.policy_class}"
    return Plan(
        policy,
        next(iter(own_code), usual),
        tuple(dict.fromkeys(own_code)),
        _observing(policy, observations, sampler),
        actions,
        pipeline.action_transforms(policy, actions),
        None if model.get("custom_action_dist") else _rule(policy, actions, own_class),
    )


def _observing(policy: SavedPolicy, space: Space, sampler: Sampler) -> pipeline.Observing:
    if not spaces.is_ragged(space):
        return pipeline.observing(policy, space, sampler, keep_nests=True)
    pipeline.check_connectors(policy)
    if policy.config["observation_filter"] != "NoFilter" or not pipeline.is_preprocessed(policy):
        raise UnsupportedError("its lists of observations are filtered, or not preprocessed.")
    given = as_given(space, sampler, {})
    return replace(pipeline.arranging(policy, space, sampler), space=given.space)


def _rule(policy: SavedPolicy, actions: Space, own_class: bool) -> Distribution | None:
    algorithm = algorithm_of(policy)
    if algorithm == "DQN" and isinstance(actions, Discrete) and not own_class:
        return epsilon_greedy(policy)
    if algorithm in _ON_POLICY and not own_class:
        with suppress(UnsupportedError):
            return default_rule(actions, policy.release)[0]
    return None
