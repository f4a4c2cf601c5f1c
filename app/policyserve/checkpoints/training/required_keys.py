"""Refuse a hand-written training config that leaves out a key on which the actions depend."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.checkpoints.training.config_file import HandWritten
from policyserve.errors import CheckpointError, Cure
from policyserve.spaces import Space

_OF_A_MODULE = {
    "normalize_actions": True,
    "clip_actions": False,
    "_env_to_module_connector": None,
    "_module_to_env_connector": None,
}
_ABSENT = object()


def require_keys(
    stated: Mapping[str, Any], keys: Iterable[str], defaults: Mapping[str, Any]
) -> None:
    """`keys` are dotted paths."""
    lines = [
        f"\n  {_as_typed(key)} (RLlib's default is {json.dumps(_at(defaults, key, None))})"
        for key in keys
        if _at(stated, key, _ABSENT) is _ABSENT
    ]
    if lines:
        raise CheckpointError(
            "The training config leaves out what changes the actions, and what the checkpoint does "
            "not reveal. Give Tune's params.json with --training-config, or add each of these with "
            "the value that training used, even if that was the default:" + "".join(lines),
            Cure.TRAINING_CONFIG,
        )


def require_module_keys(config: Mapping[str, Any], actions: Space) -> None:
    """For an RLModule without its connectors. It holds its own model config."""
    if isinstance(config, HandWritten):
        keys = scaling_keys(_OF_A_MODULE | config) * has_bounds(actions)
        connectors = [key for key in _OF_A_MODULE if key.endswith("connector")]
        require_keys(config, keys + connectors, _OF_A_MODULE)


def scaling_keys(config: Mapping[str, Any], *, clips_first: bool = False) -> list[str]:
    """Unsquashing clips too, so `clip_actions` matters beside it only if that came first."""
    clip_matters = clips_first or not config["normalize_actions"]
    return ["normalize_actions"] + ["clip_actions"] * clip_matters


def has_bounds(actions: Space) -> bool:
    boxes = [part for part in nests.leaves(spaces.structure(actions)) if isinstance(part, Box)]
    return any((box.bounded_below | box.bounded_above).any() for box in boxes)


def _at(config: Any, path: str, otherwise: Any) -> Any:
    for key in path.split("."):
        if not (isinstance(config, Mapping) and key in config):
            return otherwise
        config = config[key]
    return config


def _as_typed(key: str) -> str:
    return key.lstrip("_") if key.endswith("connector") else key
