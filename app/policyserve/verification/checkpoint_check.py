"""The check outside a job, as `verify` and `export` make it. It takes the full install."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.recordings import Recording
from policyserve.errors import (
    CheckpointError,
    EnvError,
    PolicyServeError,
)
from policyserve.policy.function import PolicyFunction
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.check import NAMED_ENV, Check
from policyserve.verification.check_process import CheckProcess
from policyserve.verification.comparison import Verification
from policyserve.verification.references import RecordingOptions, reference_for, require_release


def check_checkpoint(
    checkpoint: Checkpoint,
    wanted: RecordingOptions,
    build: Callable[[list[str]], dict[str, PolicyFunction]],
) -> Verification:
    """In this process, and then in another if there are callbacks to keep in bounds."""
    options, lineups, maker = checkpoint.options, [], None
    require_release(checkpoint, wanted.module_id)
    with suppress(EnvError):
        maker = checkpoint.env.maker()

    def lineup_for(recording: Recording) -> Lineup:
        mapping = None
        with suppress(CheckpointError):
            mapping = checkpoint.agents.mapping() if len(checkpoint.module_ids) > 1 else None
        lineups.append(Lineup(build(recording.module_ids), mapping))
        return lineups[0]

    with reference_for(checkpoint.location, options, wanted) as reference:
        named = NAMED_ENV if options.env is not None else None
        check = Check(
            reference=reference, maker=maker, max_steps=wanted.max_steps + 1, actions_only=named
        )
        result = check.run(lineup_for)
        if not (result and checkpoint.has_callbacks) or named:
            return result
        task = import_modules(options.imports), replace(check, with_callbacks=True), lineups[0]
        (found,) = CheckProcess([task]).run()
    return result.without_callbacks(str(found)) if isinstance(found, PolicyServeError) else found
