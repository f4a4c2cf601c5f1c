"""The layout of Ray 1.0 to 2.0: one `checkpoint-N` file, with the config in the folder above."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from policyserve.checkpoints.layout import Layout
from policyserve.checkpoints.pickles.inert import (
    Inert,
    attributes,
    parse_inert,
    read_inert,
    reading,
    short_name,
)
from policyserve.checkpoints.readers.old_stack import defaults
from policyserve.checkpoints.readers.old_stack.contents import (
    SavedPolicy,
    SavedRun,
    class_name,
    policy_from_state,
)
from policyserve.checkpoints.readers.old_stack.graphs.algorithms import ALGORITHMS, told_algorithm
from policyserve.checkpoints.readers.old_stack.layouts.trial_config import trial_config
from policyserve.checkpoints.readers.old_stack.left_out import revealed
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.config_file import (
    HandWritten,
    as_config,
    read_training_config,
)
from policyserve.checkpoints.training.releases import Release, release_of
from policyserve.envs import merged_config
from policyserve.errors import IncurableError, UnsupportedError
from policyserve.storage import Location

_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")
_OLDEST = (1, 0)


def read_single_file(layout: Layout, options: SourceOptions) -> SavedRun:
    file, training_config = layout.modules, options.training_config
    saved, metadata = read_inert(file), _read_metadata(file)
    with reading(file):
        if "worker" not in saved:
            raise UnsupportedError(
                f"{file} holds no RolloutWorker, so it is of ES, ARS or a Trainable that is not "
                "RLlib's. Load it with the Ray that wrote it."
            )
        worker = parse_inert(saved["worker"], str(file))
        config = as_config(worker.get("policy_config"))
        uses_given = training_config is not None and not config
        config = config or _outside_config(file, metadata, training_config)
        version = metadata.get("ray_version", "0") if metadata else config.get("ray_version")
        if not version or "dev" in version:  # which a nightly build kept for many releases
            version = config.get("ray_version", version)
        contents = _Contents(file, worker, config, _releases(file, version, worker))
        policies = {str(name): cache(partial(contents.policy, name)) for name in worker["state"]}
    return SavedRun(
        ray_version=version, policies=dict(sorted(policies.items())), uses_given_config=uses_given
    )


def _outside_config(file: Location, metadata: dict[str, Any], given: str | None) -> dict[str, Any]:
    """What a person wrote amends the trial's own config, if that is there."""
    config = read_training_config(given) if given else {}
    if config and not isinstance(config, HandWritten):
        return config
    of_trial = trial_config(file.parent, metadata)
    if given and of_trial == config:  # the given file itself lies there
        return config
    return merged_config(of_trial, config) if of_trial else config


@dataclass(frozen=True)
class _Contents:
    file: Location
    worker: dict[str, Any]
    config: dict[str, Any]
    releases: list[Release]

    def policy(self, name: str) -> SavedPolicy:
        with reading(self.file):
            newest, *others = (self._as_written_by(release, name) for release in self.releases)
        return replace(newest, other_readings=others, lacks_config=not self.config)

    def _as_written_by(self, release: Release, name: str) -> SavedPolicy:
        state, saved_filter = self.worker["state"][name], self.worker["filters"][name]
        if "weights" not in state:  # as it was before Ray 1.5
            state = {"weights": _bare_weights(state)}
        spec = self._spec(name)
        config = merged_config(self.config, as_config(spec.get("config")) or {})
        if short_name(saved_filter) != "NoFilter":
            config["observation_filter"] = short_name(saved_filter)
        for key in ("observation_space", "action_space"):
            spec[key] = config.get(key) if spec.get(key) is None else spec[key]
        algorithm = self._algorithm(spec, config, state["weights"])
        stated = config if isinstance(self.config, HandWritten) else None
        if stated is not None:
            config = merged_config(revealed(stated, algorithm, state["weights"]), stated)
        config = defaults.completed(config, algorithm, release, state["weights"])
        policy = policy_from_state(state, spec, config, release, saved_filter)
        return replace(policy, algorithm=algorithm, stated=stated)

    def _spec(self, name: str) -> dict[str, Any]:
        """A PolicySpec was a tuple, then a named tuple, then an object."""
        configured = attributes(self.config.get("multiagent")).get("policies")
        spec = attributes(self.worker.get("policy_specs") or configured).get(name)
        values = spec.args if isinstance(spec, Inert) else spec
        if isinstance(values, tuple | list) and len(values) == len(_SPEC_FIELDS):
            return dict(zip(_SPEC_FIELDS, values, strict=True))
        return dict(attributes(spec))

    def _algorithm(self, spec: dict[str, Any], config: dict[str, Any], weights: Any) -> str:
        """No file of Ray 1 must name it. Tune begins a trial's folder with it."""
        if spec.get("policy_class") is None and "run" in config:
            return defaults.named_algorithm(config["run"])
        policy_class = spec.get("policy_class") and class_name(spec["policy_class"])
        if told := told_algorithm(policy_class, config):
            return told
        of_folder = defaults.named_algorithm(self.file.parent.parent.name.partition("_")[0])
        return of_folder if of_folder in ALGORITHMS else defaults.algorithm_of_weights(weights)


def _bare_weights(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    bare = {key: value for key, value in state.items() if key != "_optimizer_variables"}
    return bare.get("_state", bare)


def _read_metadata(file: Location) -> dict[str, Any]:
    """Empty if it is not there. It is a hidden file in Ray 2.0, and often left behind."""
    for name in (f"{file.name}.tune_metadata", ".tune_metadata"):
        if (metadata := file.parent / name).is_file():
            with reading(metadata):
                return dict(read_inert(metadata))
    return {}


def _releases(file: Location, version: str | None, worker: dict[str, Any]) -> list[Release]:
    """Newest first. Without a version, one from each span in which RLlib's networks were alike."""
    if version and "dev" not in version:
        if version[0] == "0" or release_of(version) < _OLDEST:
            raise IncurableError(
                f"{file} was written by a Ray older than 1.0. Restore it with Ray 1.0 or later "
                "and save it again."
            )
        return [release_of(version)]
    if "policy_config" in worker:
        return [(2, 0)]
    if "policy_specs" in worker:
        return [(1, 13), (1, 10), (1, 7), (1, 6)]
    if any("weights" in state for state in worker["state"].values() if isinstance(state, dict)):
        return [(1, 5)]
    return [(1, 4), (1, 3), (1, 2), _OLDEST]
