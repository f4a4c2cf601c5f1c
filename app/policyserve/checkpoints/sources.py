"""From whatever a user holds (a path, a URI, Ray's Checkpoint or Result) to a Checkpoint."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from policyserve.checkpoints.base import Checkpoint
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.pickles.inert import reading
from policyserve.checkpoints.readers.bundle.reader import BundleCheckpoint, is_bundle
from policyserve.checkpoints.readers.new_stack.layout import find_layout
from policyserve.checkpoints.readers.new_stack.reader import CurrentCheckpoint
from policyserve.checkpoints.readers.old_stack.layouts.recognition import open_legacy
from policyserve.checkpoints.remedies import with_remedies
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.tune.ranking import Ranking, rank
from policyserve.checkpoints.tune.trials import find_trials
from policyserve.errors import CheckpointError, InputError
from policyserve.storage import Location
from policyserve.wire.observations import describe_value

logger = logging.getLogger("policyserve")

DEMO = "demo"
_DEMO_FOLDER = Path(__file__).parent.parent / "demo_policy"
# Any other file is no part of what its folder holds, and would stand for the wrong policy.
_PART_OF_ITS_FOLDER = re.compile(
    r"(rllib_checkpoint|metadata|manifest|result|experiment_state-.*)\.json|progress\.csv"
    r"|((algorithm|policy|module)_state|class_and_ctor_args|tuner)\.(pkl|pt|msgpack|msgpck)"
    r"|checkpoint-\d+(\.tune_metadata)?"
)


def open_checkpoint(source: Any, options: SourceOptions | None = None) -> Checkpoint:
    """A Tune folder gives its best checkpoint, and the choice is logged."""
    checkpoint, ranking = open_ranked(source, options)
    if ranking:
        logger.warning(ranking.describe_choice())  # Python shows nothing below this level
    return checkpoint


def best_checkpoints(source: Any, options: SourceOptions, count: int) -> list[Checkpoint]:
    """Up to `count` of a Tune folder's checkpoints, best first."""
    best, ranking = open_ranked(source, options)
    if ranking is None:
        raise InputError(
            f"top (--top): {best.location} is one checkpoint. Give a Tune experiment or trial."
        )
    logger.info(ranking.describe_choice(count))
    return [best, *(_open_candidate(c.location, options) for c in ranking.candidates[1:count])]


def open_ranked(
    source: Any, options: SourceOptions | None = None
) -> tuple[Checkpoint, Ranking | None]:
    """The checkpoint and, if the source is a Tune folder, the ranking that it heads."""
    options = options or SourceOptions()
    location = locate(source)
    import_modules(options.imports)
    if location.is_file():
        if not _PART_OF_ITS_FOLDER.fullmatch(location.name):
            raise CheckpointError(
                f"{location} is a file, and a checkpoint or bundle is a folder. Give that folder, "
                "after unpacking it if this is an archive."
            )
        location = location.parent
    if not location.is_dir():
        raise CheckpointError(f"{location} does not exist. Give the folder of a checkpoint.")
    if checkpoint := _open_folder(location, options):
        return checkpoint, None
    if not (trials := find_trials(location)):
        raise _not_a_checkpoint(location)
    ranking = rank(location, trials, options.metric, options.mode)
    return _open_candidate(ranking.candidates[0].location, options), ranking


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


def _open_folder(folder: Location, options: SourceOptions) -> Checkpoint | None:
    if is_bundle(folder):
        return BundleCheckpoint(folder, options)
    with with_remedies(folder, options), reading(folder):
        checkpoint = open_legacy(folder, options)
        if checkpoint is None and (layout := find_layout(folder)):
            checkpoint = CurrentCheckpoint(layout, options)
    if checkpoint is not None:
        checkpoint.options = options
        if options.training_config and not checkpoint.uses_given_config:
            logger.warning(
                "%s holds its config, so %s is not read.", folder, options.training_config
            )
    return checkpoint


def _open_candidate(location: Location, options: SourceOptions) -> Checkpoint:
    # A training function may have put the algorithm's checkpoint in a subfolder of Tune's.
    for folder in (location, *location.folders()):
        if checkpoint := _open_folder(folder, options):
            return checkpoint
    raise _not_a_checkpoint(location)


def _not_a_checkpoint(location: Location) -> CheckpointError:
    if (location / "rllib_checkpoint.json").is_file():
        return CheckpointError(
            f"{location} has no weights: none of learner_group/, learner/ or policies/ holds "
            "them. Copy the whole checkpoint folder again."
        )
    inside = ", ".join(f.name for f in (location.folders() + location.files())[:6]) or "nothing"
    return CheckpointError(
        f"{location} is not an RLlib checkpoint: it holds {inside}. Give the folder that has "
        "rllib_checkpoint.json in it, a Tune experiment or trial, or a bundle."
    )
