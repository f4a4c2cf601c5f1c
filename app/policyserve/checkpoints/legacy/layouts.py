"""Tell the older layouts apart."""

from policyserve.checkpoints.base import Checkpoint, SourceOptions
from policyserve.checkpoints.legacy.policy_folders import holds_policies, read_policy_folders
from policyserve.checkpoints.legacy.reader import OldStackCheckpoint
from policyserve.checkpoints.legacy.single_file import find_single_file, read_single_file
from policyserve.storage import Location


def open_legacy(folder: Location, options: SourceOptions) -> Checkpoint | None:
    if folder.name == "policies" and holds_policies(folder.parent):
        folder = folder.parent
    if holds_policies(folder):
        return OldStackCheckpoint(folder, read_policy_folders(folder), options)
    if file := find_single_file(folder):
        return OldStackCheckpoint(folder, read_single_file(file), options)
    return None
