"""Let the old stack build its policies to act, whatever becomes of their training code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..failures import Refusal
from ..patching import replaced

# By category of Tune's registry. `ModelCatalog.register_<key>` fills each.
_CONFIG_KEYS = {
    "rllib_model": "custom_model",
    "rllib_action_dist": "custom_action_dist",
    "rllib_preprocessor": "custom_preprocessor",
}


@contextmanager
def building_to_act() -> Iterator[None]:
    from ray.rllib.policy.policy import Policy
    from ray.tune.registry import _global_registry

    initialize, look_up = Policy.__init__, _global_registry.get

    def initialize_to_act(policy: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(policy, *arguments, **keywords)
        _make_training_optional(policy)

    def registered(category: str, name: str) -> Any:
        key = _CONFIG_KEYS.get(category)
        if key and not _global_registry.contains(category, name):
            raise Refusal(
                f"its {key}, {name}, is not registered, and old-stack checkpoints do not hold that "
                f"code. A module of yours must call ModelCatalog.register_{key}({name!r}, ...) as "
                "it is imported"
            )
        return look_up(category, name)

    with replaced(Policy, __init__=initialize_to_act), replaced(_global_registry, get=registered):
        yield


def _make_training_optional(policy: Any) -> None:
    """A policy tries its loss on a dummy batch as it is built.

    That may create weights, and decides what the sampler collects, so it runs as far as it can.
    """
    from ray.rllib.policy.tf_policy import TFPolicy

    try_loss = policy._initialize_loss_from_dummy_batch

    def try_each_part(*arguments: Any, **keywords: Any) -> None:
        if keywords.get("stats_fn"):
            keywords["stats_fn"] = _optional(keywords["stats_fn"], lambda *_: None)
        for name in ("postprocess_trajectory", "loss", "_loss", "stats_fn"):
            if getattr(policy, name, None):
                vars(policy)[name] = _optional(getattr(policy, name), lambda first, *_, **__: first)
        try_loss(*arguments, **keywords)

    if isinstance(policy, TFPolicy):  # in a graph, each part needs the tensors of the one before
        try_each_part = _optional(try_loss, lambda *_, **__: _finish_graph(policy))
    elif callable(getattr(type(policy), "optimizer", None)):
        policy.optimizer = _optional(policy.optimizer, list)
    policy._initialize_loss_from_dummy_batch = try_each_part


def _optional(function: Any, otherwise: Callable[..., Any]) -> Any:
    @functools.wraps(function)  # RLlib asks whether `loss` is marked as overridden
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception:
            return otherwise(*arguments, **keywords)

    return call


def _finish_graph(policy: Any) -> None:
    """What TFPolicy does once it has a loss, and without which it cannot take weights."""
    import tensorflow

    try:
        from ray.experimental.tf_utils import TensorFlowVariables
    except ImportError:
        from ray.rllib.utils.tf_utils import TensorFlowVariables
    session = policy.get_session()
    policy._variables = TensorFlowVariables([], session, policy.variables())
    session.run(tensorflow.compat.v1.global_variables_initializer())
