"""The layout of Ray 2.1 and later: `algorithm_state` beside a `policies/<id>/` for each policy."""

from functools import cache, partial
from typing import Any

from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.checkpoints.layout import INFO_FILE, Layout, read_info
from policyserve.checkpoints.pickles.inert import attributes, holds_code, reading
from policyserve.checkpoints.pickles.state_files import find_state, read_json, read_state
from policyserve.checkpoints.readers.old_stack.contents import (
    SavedPolicy,
    SavedRun,
    class_name,
    policy_from_state,
)
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training.releases import release_of
from policyserve.errors import CheckpointError
from policyserve.storage import Location


def read_policy_folders(layout: Layout, _: SourceOptions) -> SavedRun:
    root, alone = layout.root, layout.root is None or layout.only is not None
    own = layout.modules / layout.only if layout.only else layout.given
    info = read_info(own)
    version = info.get("ray_version")
    state_file = find_state(root or own, "algorithm_state")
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
        folders = {layout.only or DEFAULT_MODULE: own}
    else:
        found = [folder.name for folder in layout.modules.folders()]
        with reading(own / INFO_FILE):
            names = sorted({*map(str, info.get("policy_ids") or ()), *found})
        folders = {name: layout.modules / name for name in names or [DEFAULT_MODULE]}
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
    version = version or read_json(folder / INFO_FILE).get("ray_version")
    state = read_state(file)
    with reading(file):
        spec = state["policy_spec"]
        config = attributes(spec["config"])
        return policy_from_state(state, spec, config, release_of(version), saved_filter)
