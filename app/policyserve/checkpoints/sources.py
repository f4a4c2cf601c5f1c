"""From whatever a user holds (a path, a URI, Ray's Checkpoint or Result) to a Checkpoint."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.cures import with_commands
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.layout import (
    INFO_FILE,
    Kind,
    Layout,
    find_layout,
    stands_for_its_folder,
)
from policyserve.checkpoints.pickles.inert import reading
from policyserve.checkpoints.readers.bundle.reader import find_bundle, read_bundle
from policyserve.checkpoints.readers.new_stack.reader import read_new_stack
from policyserve.checkpoints.readers.old_stack.reader import read_old_stack
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.tune.ranking import Ranking, rank
from policyserve.checkpoints.tune.trials import find_trials
from policyserve.errors import CheckpointError, InputError
from policyserve.storage import Location
from policyserve.wire.observations import describe_value

logger = logging.getLogger("policyserve")

DEMO = "demo"
_DEMO_FOLDER = Path(__file__).parent.parent / "demo_policy"


def _read_rllib(layout: Layout, options: SourceOptions) -> Checkpoint:
    read = read_new_stack if layout.kind is Kind.LEARNER_GROUP else read_old_stack
    return read(layout, options)


_READERS: list[tuple[Callable[[Location], Any], Callable[[Any, SourceOptions], Checkpoint]]] = [
    (find_bundle, read_bundle),
    (find_layout, _read_rllib),
]
"""For each kind of source, what recognises its folder, and what reads what was found there."""


class Found(NamedTuple):
    folder: Location
    read: Callable[[SourceOptions], Checkpoint]
    ranking: Ranking | None = None
    """Where the source is a Tune folder, the ranking that this checkpoint heads."""

    def open(self, options: SourceOptions) -> Checkpoint:
        import_modules(options.imports)
        with with_commands(self.folder, options), reading(self.folder):
            checkpoint = self.read(options)
        if options.training_config and not (checkpoint.uses_given_config or checkpoint.is_bundle):
            logger.warning(
                "%s holds its config, so %s is not read.", self.folder, options.training_config
            )
        return checkpoint


def open_checkpoint(source: Any, options: SourceOptions | None = None) -> Checkpoint:
    options = options or SourceOptions()
    return find_best(source, options).open(options)


def best_checkpoints(source: Any, options: SourceOptions, count: int) -> list[Checkpoint]:
    """Up to `count` of a Tune folder's checkpoints, best first."""
    best = find_source(source, options)
    if best.ranking is None:
        raise InputError(
            f"top (--top): {best.folder} is one checkpoint. Give a Tune experiment or trial."
        )
    logger.info(best.ranking.describe_choice(count))
    others = (_find_candidate(it.location) for it in best.ranking.candidates[1:count])
    return [found.open(options) for found in (best, *others)]


def find_best(source: Any, options: SourceOptions) -> Found:
    """A Tune folder gives its best checkpoint, and the choice is logged."""
    found = find_source(source, options)
    if found.ranking:
        logger.warning(found.ranking.describe_choice())  # Python shows nothing below this level
    return found


def find_source(source: Any, options: SourceOptions) -> Found:
    """Without reading the checkpoint, which may open only in its owner's Python."""
    location = locate(source)
    if location.is_file():
        if location.name.lower().endswith(".onnx"):
            raise CheckpointError(
                f"{location} is a file that only `policyserve verify` takes. Give the checkpoint "
                "or the bundle that it came from."
            )
        if not stands_for_its_folder(location):
            raise CheckpointError(
                f"{location} is a file, and a checkpoint or bundle is a folder. Give that folder, "
                "after unpacking it if this is an archive."
            )
        location = location.parent
    if not location.is_dir():
        raise CheckpointError(f"{location} does not exist. Give the folder of a checkpoint.")
    if found := _recognise(location):
        return found
    if not (trials := find_trials(location)):
        raise _not_a_checkpoint(location)
    ranking = rank(location, trials, options.metric, options.mode)
    return _find_candidate(ranking.candidates[0].location)._replace(ranking=ranking)


def locate(source: Any) -> Location:
    if isinstance(source, Location):
        return source
    if isinstance(source, str) and source == DEMO and not os.path.exists(source):
        return Location.parse(_DEMO_FOLDER)
    if hasattr(source, "checkpoint") and hasattr(source, "metrics"):  # a Result
        if source.checkpoint is None:
            raise CheckpointError(
                "This Result has no checkpoint. Train with "
                "CheckpointConfig(checkpoint_at_end=True)."
            )
        return locate(source.checkpoint)
    if hasattr(source, "filesystem") and hasattr(source, "path"):  # a Checkpoint
        return Location.on(source.filesystem, source.path)
    # Only now: a Checkpoint has a `__fspath__` that raises.
    if isinstance(source, str | os.PathLike) and os.fspath(source):
        return Location.parse(source)
    raise InputError(
        "source: expected a path, a URI, or Ray's Checkpoint or Result, received "
        f"{describe_value(source)}."
    )


def _recognise(folder: Location) -> Found | None:
    for find, read in _READERS:
        if (found := find(folder)) is not None:
            return Found(folder, partial(read, found))
    return None


def _find_candidate(location: Location) -> Found:
    # A training function may have put the algorithm's checkpoint in a subfolder of Tune's.
    for folder in (location, *location.folders()):
        if found := _recognise(folder):
            return found
    raise _not_a_checkpoint(location)


def _not_a_checkpoint(location: Location) -> CheckpointError:
    if (location / INFO_FILE).is_file():
        return CheckpointError(
            f"{location} has no weights: none of learner_group/, learner/ or policies/ holds "
            "them. Copy the whole checkpoint folder again."
        )
    inside = ", ".join(f.name for f in (location.folders() + location.files())[:6]) or "nothing"
    return CheckpointError(
        f"{location} is not an RLlib checkpoint: it holds {inside}. Give the folder that has "
        "rllib_checkpoint.json in it, a Tune experiment or trial, or a bundle."
    )
