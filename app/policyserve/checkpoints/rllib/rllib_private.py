"""Every private API of RLlib that we touch. A test fails when a release changes one."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from ray.rllib.core.models.torch.heads import TorchFreeLogStdMLPHead
from ray.tune.registry import RLLIB_ACTION_DIST, RLLIB_MODEL, _global_registry

from policyserve.checkpoints.rllib.unpickling import require_present
from policyserve.errors import CheckpointError, Cure

_KINDS = {"custom_model": RLLIB_MODEL, "custom_action_dist": RLLIB_ACTION_DIST}


def freeze_filter(connector: Any) -> None:
    """A restored MeanStdFilter goes on learning, whatever `explore` is."""
    connector._update_stats = False


def parts_of(distribution: Any) -> list[Any]:
    """Of a TorchMultiDistribution, in sorted key order."""
    return list(distribution._flat_child_distributions)


@contextmanager
def batch_size_left_open(module: Any) -> Iterator[None]:
    """RLlib's free-log-std head calls `len()` on the batch, which would fix its size."""
    heads = [part for part in module.modules() if type(part) is TorchFreeLogStdMLPHead]
    heads = [head for head in heads if "_forward" not in vars(head)]  # this may be nested
    for head in heads:

        def broadcast(inputs: torch.Tensor, head: Any = head, **_: Any) -> torch.Tensor:
            mean, log_std = head.net(inputs), head.log_std
            if head.clip_log_std:
                limit = head.log_std_clip_param_const
                log_std = log_std.clamp(-limit, limit)
            return torch.cat([mean, log_std.expand_as(mean)], dim=1)

        head._forward = broadcast
    try:
        yield
    finally:
        for head in heads:
            del head._forward


def registered(config: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """What `ModelCatalog` has under the names in an old-stack config. It has no way to ask."""
    found = {}
    for part in ("model", "policy_model_config", "q_model_config"):
        for key, kind in _KINDS.items():
            name = (config.get(part) or {}).get(key)
            require_present(name)
            if not isinstance(name, str) or (key == "custom_model" and "." in name):
                continue  # a class, or the path of one
            if not _global_registry.contains(kind, name):
                raise CheckpointError(
                    f"its {key}, {name}, is not registered here, and old-stack checkpoints do not "
                    f"hold that code. Give the module that calls ModelCatalog.register_{key} "
                    "with --import.",
                    Cure.IMPORT,
                )
            found[kind, name] = _global_registry.get(kind, name)
    return found


def register(entries: Mapping[tuple[str, str], Any]) -> None:
    for (kind, name), value in entries.items():
        if not _global_registry.contains(kind, name):
            _global_registry.register(kind, name, value)


def policy_to_act(cls: Any, *arguments: Any) -> Any:
    """An old-stack Policy, even if its training code fails.

    A Policy tries its loss on a dummy batch as it is built. That may create weights, and decides
    which past steps the sampler keeps, so each part still runs as far as it can.
    """
    policy = cls.__new__(cls)

    def try_loss(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("stats_fn"):
            kwargs["stats_fn"] = _optional(kwargs["stats_fn"], lambda *_: None)
        for name in ("postprocess_trajectory", "loss", "_loss", "stats_fn"):
            if part := getattr(policy, name, None):
                vars(policy)[name] = _optional(part, lambda first, *_, **__: first)
        cls._initialize_loss_from_dummy_batch(policy, *args, **kwargs)

    vars(policy)["_initialize_loss_from_dummy_batch"] = try_loss
    if callable(getattr(cls, "optimizer", None)):
        policy.optimizer = _optional(policy.optimizer, list)
    policy.__init__(*arguments)
    return policy


def _optional(function: Any, otherwise: Callable[..., Any]) -> Any:
    @functools.wraps(function)  # RLlib asks whether `loss` is marked as overridden
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception:
            return otherwise(*args, **kwargs)

    return call
