"""One run of the helper in the owner's interpreter, and the two ways to read what it played."""

import sys
from dataclasses import replace
from typing import Any

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.readers.bundle.reader import find_bundle
from policyserve.checkpoints.readers.traced.reader import read_traced
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import find_best
from policyserve.errors import InputError
from policyserve.verification.comparison import compare
from policyserve.verification.given_config import GivenConfig
from policyserve.verification.references import RecordingOptions, play_there


class OwnersRun:
    def __init__(
        self, python: Any, source: Any, options: SourceOptions, wanted: RecordingOptions
    ) -> None:
        self._options, self._found = options, find_best(source, options)
        if find_bundle(folder := self._found.folder):
            raise InputError(
                f"python (--python): {folder} is a bundle, which needs no other Python."
            )
        config = GivenConfig(folder, options)
        with config.for_rllib() as there:
            self.recording, self._answer = play_there(python, folder, there, wanted)
        config.require_stated(self.recording)

    def read_here(self, *, imports: bool) -> Checkpoint:
        """With our own readers, which give the policy the version that `load` gives it."""
        imports = imports and not self._answer["imports_train"]
        options = self._options if imports else replace(self._options, imports=())
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # in the owner's folders
        try:
            return self._found.open(options)
        finally:
            sys.dont_write_bytecode = before

    def read_traced(self) -> Checkpoint:
        return read_traced(self._found.folder, self._options, self._answer, self.recording, compare)
