"""The layout of Ray 1.3 to 2.0: one `checkpoint-N` file, with the config in the folder above."""

import json
import re
from functools import cache, partial
from typing import Any

from policyserve.checkpoints.pickles.inert import (
    Inert,
    attributes,
    parse_inert,
    read_inert,
    reading,
)
from policyserve.checkpoints.rllib.new_stack.training import merged_config
from policyserve.checkpoints.rllib.old_stack.contents import (
    SavedPolicy,
    SavedRun,
    policy_from_state,
)
from policyserve.checkpoints.rllib.releases import Release, release_of
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.storage import Location

_NAME = re.compile(r"(checkpoint-\d+)(\.tune_metadata)?")
_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")
_OLDEST = (1, 3)


def find_single_file(folder: Location) -> Location | None:
    """Even if only its metadata is left, so that the error can name it."""
    names = (_NAME.fullmatch(file.name) for file in folder.files())
    return next((folder / name[1] for name in names if name), None)


def read_single_file(file: Location) -> SavedRun:
    saved = read_inert(file)
    version = _ray_version(file)
    with reading(file):
        release = release_of(version)
        if release < _OLDEST:
            raise UnsupportedError(
                f"{file} was written by Ray {version}, and we read Ray 1.3 and later. Restore it "
                "with Ray 1.3 and save it again."
            )
        if "worker" not in saved:
            raise UnsupportedError(
                f"{file} holds no RolloutWorker, so it is of ES, ARS or a Trainable that is not "
                "RLlib's. Load it with the Ray that wrote it."
            )
        worker = parse_inert(saved["worker"], str(file))
        config = attributes(worker.get("policy_config")) or _logged_config(file.parent)
        specs = worker.get("policy_specs") or _configured_specs(file.parent)
        read = partial(_read_policy, file, worker, config, specs, release)
        policies = {str(name): cache(partial(read, name)) for name in worker["state"]}
    return SavedRun(ray_version=version, policies=dict(sorted(policies.items())))


def _read_policy(
    file: Location,
    worker: dict[str, Any],
    config: dict[str, Any],
    specs: dict[str, Any],
    release: Release,
    name: str,
) -> SavedPolicy:
    with reading(file):
        state, spec = worker["state"][name], _spec_fields(specs.get(name))
        if "weights" not in state:  # as it was before Ray 1.5
            bare = {key: value for key, value in state.items() if key != "_optimizer_variables"}
            state = {"weights": bare.get("_state", bare)}
        own = merged_config(config, attributes(spec.get("config")))
        return policy_from_state(state, spec, own, release, worker["filters"][name])


def _spec_fields(spec: Any) -> dict[str, Any]:
    """A PolicySpec was a tuple, then a named tuple, then an object."""
    values = spec.args if isinstance(spec, Inert) else spec
    if isinstance(values, tuple | list) and len(values) == len(_SPEC_FIELDS):
        return dict(zip(_SPEC_FIELDS, values, strict=True))
    return attributes(spec)


def _ray_version(file: Location) -> str:
    names = (f"{file.name}.tune_metadata", ".tune_metadata")
    candidates = [file.parent / name for name in names]
    metadata = next((found for found in candidates if found.is_file()), candidates[0])
    with reading(metadata):
        return str(read_inert(metadata).get("ray_version", "0.0"))


def _logged_config(folder: Location) -> dict[str, Any]:
    """`params` has only what the user set, unless they passed a whole config. Results have all."""
    params = _params(folder)
    for place in (folder.parent, folder):
        if (log := place / "result.json").is_file():
            for line in log.read_bytes().splitlines():
                try:
                    config = dict(json.loads(line)["config"])
                except (ValueError, KeyError, TypeError):
                    continue
                # JSON has only the text of arrays and objects; the pickle has their values.
                return config | {key: params[key] for key in ("env_config",) if key in params}
    if {"normalize_actions", "observation_filter", "exploration_config"} <= params.keys():
        return params
    raise CheckpointError(
        f"{folder} is from Ray 1, which kept the config in the trial's folder. Copy that folder's "
        "result.json and params.pkl too, into this folder or the one above."
    )


def _configured_specs(folder: Location) -> dict[str, Any]:
    return dict((_params(folder).get("multiagent") or {}).get("policies") or {})


def _params(folder: Location) -> dict[str, Any]:
    files = (place / "params.pkl" for place in (folder.parent, folder))
    return next((attributes(read_inert(file)) for file in files if file.is_file()), {})
