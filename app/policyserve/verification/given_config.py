"""A hand-written training config, for an RLlib that would take defaults for all that it lacks."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.checkpoints.layout import Kind, find_layout
from policyserve.checkpoints.pickles.inert import is_name
from policyserve.checkpoints.readers.old_stack import left_out
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.defaults import POLICY_GRADIENT
from policyserve.checkpoints.readers.old_stack.layouts.single_file import (
    read_single_file,
)
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.config_file import HandWritten, read_training_config
from policyserve.envs import merged_config
from policyserve.errors import CheckpointError
from policyserve.storage import Location


class GivenConfig:
    def __init__(self, folder: Location, options: SourceOptions) -> None:
        self._options, given = options, options.training_config
        self._config: dict[str, Any] = {}
        self._policies: dict[str, SavedPolicy] = {}
        if given and (layout := find_layout(folder)) and layout.kind is Kind.SINGLE_FILE:
            self._config = read_training_config(given)
            with suppress(CheckpointError):  # the owner's RLlib may still read it
                run = read_single_file(layout, options)
                self._policies = {name: read() for name, read in run.policies.items()}

    @contextmanager
    def for_rllib(self) -> Iterator[SourceOptions]:
        """With RLlib's own flat keys, and with what the checkpoint reveals of all its policies."""
        if not isinstance(self._config, HandWritten):
            yield self._options
            return
        config: dict[str, Any] = self._config
        told = [_revealed(policy) for policy in self._policies.values()]
        for key, value in (told[0] if told else {}).items():
            if all(each.get(key) == value for each in told):
                config = merged_config({key: value}, config)
        if any(policy.release < (2, 0) for policy in self._policies.values()):
            config = {
                key.replace("policy_model_config", "policy_model"): config[key] for key in config
            }
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "config.pkl")
            file.write_bytes(pickle.dumps(_without_names(config), protocol=4))
            yield replace(self._options, training_config=str(file))

    def require_stated(self, recording: Recording) -> None:
        """Only its actions may tell whether a policy has bounds to scale them to."""
        actions = {s.module_id: s.action for episode in recording.episodes for s in episode.steps}
        for name in sorted(self._policies.keys() & actions.keys()):
            kinds = {np.asarray(part).dtype.kind for part in nests.leaves(actions[name])}
            left_out.require_stated(
                self._policies[name],
                bounded_actions="f" in kinds,
                nested_actions=isinstance(actions[name], dict | tuple),
            )


def _revealed(policy: SavedPolicy) -> dict[str, Any]:
    """RLlib passes over a saved filter that its config does not call for."""
    if policy.stated is None:
        return {}
    told = {key: policy.config[key] for key in ("framework", "observation_filter")}
    if policy.algorithm != POLICY_GRADIENT:
        told["run"] = policy.algorithm
    if policy.config["model"].get("custom_model"):
        return told
    told["model"] = {"vf_share_layers": policy.config["model"]["vf_share_layers"]}
    sizes = left_out.revealed(policy.stated, str(policy.algorithm), policy.weights)
    return merged_config(told, sizes)


def _without_names(value: Any) -> Any:
    """The text of a class was read as a stand-in, and that of a space is no space."""
    if isinstance(value, list):
        return [_without_names(item) for item in value]
    if not isinstance(value, dict):
        return None if is_name(value) else value
    return {
        key: item if key == "env_config" else _without_names(item)
        for key, item in value.items()
        if not (is_name(item) or key in ("observation_space", "action_space"))
    }
