"""From whatever a user holds (a path, a URI, Ray's Checkpoint or Result) to a Checkpoint."""

import os
from typing import Any

from policyserve.checkpoints.base import Checkpoint, SourceOptions
from policyserve.checkpoints.current.layout import find_layout
from policyserve.checkpoints.current.reader import CurrentCheckpoint
from policyserve.errors import CheckpointError, InputError
from policyserve.observations import describe_value
from policyserve.storage import Location


def open_checkpoint(source: Any, options: SourceOptions | None = None) -> Checkpoint:
    location = locate(source)
    if location.is_file():
        location = location.parent
    if not location.is_dir():
        raise CheckpointError(f"{location} does not exist. Give the folder of a checkpoint.")
    if layout := find_layout(location):
        return CurrentCheckpoint(layout, options or SourceOptions())
    inside = ", ".join(f.name for f in (location.folders() + location.files())[:6]) or "nothing"
    raise CheckpointError(
        f"{location} is not an RLlib checkpoint: it holds {inside}. Give the folder that has "
        "rllib_checkpoint.json in it."
    )


def locate(source: Any) -> Location:
    if isinstance(source, Location):
        return source
    if isinstance(source, str | os.PathLike) and os.fspath(source):
        return Location.parse(source)
    if hasattr(source, "checkpoint") and hasattr(source, "metrics"):  # a Result
        if source.checkpoint is None:
            raise CheckpointError(
                "This Result has no checkpoint. Train with "
                "CheckpointConfig(checkpoint_at_end=True)."
            )
        return locate(source.checkpoint)
    if hasattr(source, "filesystem") and hasattr(source, "path"):  # a Checkpoint
        return Location.on(source.filesystem, source.path)
    raise InputError(
        "source: expected a path, a URI, or Ray's Checkpoint or Result, received "
        f"{describe_value(source)}."
    )
