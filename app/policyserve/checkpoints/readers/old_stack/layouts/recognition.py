"""Tell the older layouts apart."""

from policyserve.checkpoints.base import Checkpoint, SourceOptions
from policyserve.checkpoints.readers.old_stack.contents import SavedRun
from policyserve.checkpoints.readers.old_stack.early_modules import EarlyModuleCheckpoint
from policyserve.checkpoints.readers.old_stack.layouts import learner_folder
from policyserve.checkpoints.readers.old_stack.layouts.policy_folders import (
    holds_policies,
    read_policy_folders,
)
from policyserve.checkpoints.readers.old_stack.layouts.single_file import (
    find_single_file,
    read_single_file,
)
from policyserve.checkpoints.readers.old_stack.reader import OldStackCheckpoint
from policyserve.storage import Location


def open_legacy(folder: Location, options: SourceOptions) -> Checkpoint | None:
    run = _read_run(folder, options)
    if run is None:
        return None
    reader = OldStackCheckpoint if run.first().module is None else EarlyModuleCheckpoint
    return reader(folder, run, options)


def _read_run(folder: Location, options: SourceOptions) -> SavedRun | None:
    if folder.name in ("policies", "learner", "module_state") and not holds_policies(folder):
        root = folder.parent.parent if folder.name == "module_state" else folder.parent
        if run := _read_root(root, options):
            return run
    if (folder / learner_folder.METADATA).is_file():
        root = folder.parent.parent.parent
        if root / learner_folder.MODULES / folder.name != folder or not _is_root(root):
            return learner_folder.read_lone_module(folder, options)
        if holds_policies(root):  # there, the preprocessor and the filter are the policy's
            return read_policy_folders(root / "policies" / folder.name)
        return learner_folder.read_learner_folder(root, only=folder.name)
    return _read_root(folder, options)


def _read_root(folder: Location, options: SourceOptions) -> SavedRun | None:
    if holds_policies(folder):
        return read_policy_folders(folder)
    if (folder / learner_folder.MODULES).is_dir():
        return learner_folder.read_learner_folder(folder)
    file = find_single_file(folder)
    return read_single_file(file, options.training_config) if file else None


def _is_root(folder: Location) -> bool:
    return (folder / "algorithm_state.pkl").is_file()
