"""The layout of Ray 2.1 and later: `algorithm_state` beside a `policies/<id>/` for each policy."""

from functools import cache, partial
from typing import Any

from policyserve.checkpoints.base import DEFAULT_MODULE
from policyserve.checkpoints.pickles.inert import attributes, reading
from policyserve.checkpoints.pickles.state_files import find_state, read_json, read_state
from policyserve.checkpoints.readers.new_stack.saved_modules import holds_code
from policyserve.checkpoints.readers.old_stack.contents import (
    SavedPolicy,
    SavedRun,
    class_name,
    policy_from_state,
)
from policyserve.checkpoints.rllib.releases import release_of
from policyserve.errors import CheckpointError
from policyserve.storage import Location

_INFO = "rllib_checkpoint.json"


def holds_policies(folder: Location) -> bool:
    """An algorithm's folder, even one that lost its policies, or the folder of one policy."""
    if (folder / "policies").is_dir() or find_state(folder, "policy_state"):
        return True
    info = read_json(folder / _INFO) if (folder / _INFO).is_file() else {}
    return info.get("type") == "Policy" or bool(info.get("policy_ids"))


def read_policy_folders(given: Location) -> SavedRun:
    info = read_json(given / _INFO) if (given / _INFO).is_file() else {}
    version = info.get("ray_version")
    alone = info.get("type") == "Policy" or find_state(given, "policy_state") is not None
    root = given.parent.parent if alone and given.parent.name == "policies" else given
    state_file = find_state(root, "algorithm_state")
    with reading(state_file):
        state = read_state(state_file) if state_file else {}
        worker = state.get("worker") or {}
        filters = dict(worker.get("filters") or {})
        mapping = worker.get("policy_mapping_fn")
        played = {*map(str, worker.get("policy_ids") or ())}
        algorithm = class_name(state["algorithm_class"]) if "algorithm_class" in state else None

    def read(folder: Location, policy_id: str) -> SavedPolicy:
        return _read_policy(folder, version, filters.get(policy_id))

    if alone:
        folders = {given.name if root != given else DEFAULT_MODULE: given}
    else:
        found = [folder.name for folder in (given / "policies").folders()]
        with reading(given / _INFO):
            names = sorted({*map(str, info.get("policy_ids") or ()), *found})
        folders = {name: given / "policies" / name for name in names or [DEFAULT_MODULE]}
    return SavedRun(
        ray_version=version and str(version),
        algorithm=algorithm,
        policies={name: cache(partial(read, folder, name)) for name, folder in folders.items()},
        unsaved=() if alone else tuple(sorted(played - folders.keys())),
        partial=alone and len(played) != 1,
        mapping=mapping if holds_code(mapping) else None,
    )


def _read_policy(folder: Location, version: Any, saved_filter: Any) -> SavedPolicy:
    file = find_state(folder, "policy_state")
    if file is None:
        raise CheckpointError(
            f"{folder / 'policy_state.pkl'} is missing. Copy the whole checkpoint folder again."
        )
    version = version or read_json(folder / _INFO).get("ray_version")
    state = read_state(file)
    with reading(file):
        spec = state["policy_spec"]
        config = attributes(spec["config"])
        return policy_from_state(state, spec, config, release_of(version), saved_filter)
