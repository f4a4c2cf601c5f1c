"""One run of the helper in the owner's interpreter, and the two ways to read what it played."""

import logging
import sys
from dataclasses import replace
from typing import Any

from policyserve.checkpoints.base import Checkpoint
from policyserve.checkpoints.readers.bundle.reader import is_bundle
from policyserve.checkpoints.readers.traced.reader import HandedOverCheckpoint
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import locate, open_checkpoint
from policyserve.checkpoints.tune.ranking import rank
from policyserve.checkpoints.tune.trials import find_trials
from policyserve.errors import CheckpointError, InputError
from policyserve.storage import Location
from policyserve.verification.given_config import GivenConfig
from policyserve.verification.references import Wish, play_there

logger = logging.getLogger("policyserve")

_OF_A_CHECKPOINT = (
    *("rllib_checkpoint.json", "algorithm_state.", "policy_state.", "module_state."),
    *("class_and_ctor_args.", "rl_module_metadata.", "checkpoint-"),
)


class Visit:
    def __init__(self, python: Any, source: Any, options: SourceOptions, wish: Wish) -> None:
        self._options, self._folder = options, _find_folder(source, options)
        config = GivenConfig(self._folder, options)
        with config.for_rllib() as there:
            self.recording, self._answer = play_there(python, self._folder, there, wish)
        config.require_stated(self.recording)

    def read_here(self, *, imports: bool) -> Checkpoint:
        """With our own readers, which give the policy the version that `load` gives it."""
        imports = imports and not self._answer["imports_train"]
        options = self._options if imports else replace(self._options, imports=())
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # in the owner's folders
        try:
            return open_checkpoint(self._folder, options)
        finally:
            sys.dont_write_bytecode = before

    def handed_over(self) -> Checkpoint:
        checkpoint = HandedOverCheckpoint(self._folder, self._answer, self.recording)
        checkpoint.options = self._options
        return checkpoint


def _find_folder(source: Any, options: SourceOptions) -> Location:
    """Without opening the checkpoint, which our readers may be unable to do."""
    location = locate(source)
    if location.is_file() and location.name.startswith(_OF_A_CHECKPOINT):
        location = location.parent
    if not location.is_dir():
        raise CheckpointError(f"{location} is not a folder. Give the folder of a checkpoint.")
    if is_bundle(location):
        raise InputError(f"python (--python): {location} is a bundle, which needs no other Python.")
    if _is_checkpoint(location) or not (trials := find_trials(location)):
        return location
    ranking = rank(location, trials, options.metric, options.mode)
    logger.warning(ranking.describe_choice())
    best = ranking.candidates[0].location
    return next(filter(_is_checkpoint, (best, *best.folders())), best)


def _is_checkpoint(folder: Location) -> bool:
    return any(file.name.startswith(_OF_A_CHECKPOINT) for file in folder.files())
