"""Draft a source's bundle, and have it repeat a reference's steps. Every format starts here."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from policyserve import nests
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.teams import acting_modules
from policyserve.errors import CheckpointError, EnvError, PolicyServeError, UnsupportedError
from policyserve.exporting.bundle import Draft, draft_bundle
from policyserve.policy.function import PolicyFunction
from policyserve.verification import proofs
from policyserve.verification.comparison import Verification, compare
from policyserve.verification.findings import explain_failure
from policyserve.verification.owners_run import OwnersRun
from policyserve.verification.references import RecordingOptions, has_release, play_here

logger = logging.getLogger("policyserve")


class Proved(NamedTuple):
    draft: Draft
    recording: Recording
    result: Verification


class _Disagrees(CheckpointError):
    pass


def prove_here(checkpoint: Checkpoint, wanted: RecordingOptions) -> Proved:
    module_ids: Collection[str] = checkpoint.module_ids
    if wanted.module_id is not None:
        module_ids = [checkpoint.choose_module(wanted.module_id)]
    if checkpoint.has_callbacks and checkpoint.options.env is None and has_release(checkpoint):
        checkpoint = _noting_callbacks(checkpoint, wanted)
    # Of several modules some may never act, and only the reference tells which.
    draft = draft_bundle(checkpoint, module_ids) if len(module_ids) == 1 else None
    recording = None
    if checkpoint.is_bundle:
        proof = proofs.read_proof(checkpoint)
        recording = proof and proof.only(module_ids)
    else:
        try:
            recording = play_here(checkpoint, wanted)
        except (CheckpointError, EnvError) as error:
            if has_release(checkpoint):
                logger.warning(str(error))
    if draft is None:
        acting = recording.module_ids if recording else acting_modules(checkpoint)
        module_ids = _without_scripts(checkpoint, acting)
        draft = draft_bundle(checkpoint, module_ids)
        recording = recording and recording.only(module_ids)
    return _proved(draft, recording or proofs.own_steps(draft.sources))


def _noting_callbacks(checkpoint: Checkpoint, wanted: RecordingOptions) -> Checkpoint:
    """Nothing can check a bundle's score later, so it has to say if its env lacks a task."""
    from policyserve.verification.checkpoint_check import check_checkpoint

    def build(module_ids: list[str]) -> dict[str, PolicyFunction]:
        return {name: checkpoint.load(name, device="cpu")[1] for name in module_ids}

    try:
        found = check_checkpoint(checkpoint, replace(wanted, every_module=False), build)
    except PolicyServeError:  # the export itself will say what is wrong
        return checkpoint
    if found.callback_change and found.disagreement:
        raise _Disagrees(f"Nothing was written. {explain_failure(found)}")
    if set_by := found.task_set_by or (found.callback_change and "a callback"):
        env = replace(checkpoint.env, rules=replace(checkpoint.env.rules, task_set_by=set_by))
        return replace(checkpoint, chosen_env=env)
    return checkpoint


def _without_scripts(checkpoint: Checkpoint, module_ids: Collection[str]) -> list[str]:
    """An opponent that learnt nothing, and that no graph can hold, must not hold up the rest."""
    kept = list(module_ids)
    scripted = [name for name in kept if checkpoint.plan(name).scripted]
    for name in scripted if len(scripted) < len(kept) else ():
        try:
            draft_bundle(checkpoint, [name])
        except UnsupportedError as error:
            kept.remove(name)
            logger.warning("%s has no weights, and is left out. %s", name, error.reason)
    return kept


def prove_there(run: OwnersRun) -> Proved:
    recording = run.recording
    try:
        return _proved(draft_bundle(run.read_here(imports=False), recording.module_ids), recording)
    except _Disagrees:
        logger.warning(
            "Read by policyserve alone, this checkpoint does not act as it does in its own RLlib. "
            "Serve the bundle, and not the checkpoint."
        )
    except PolicyServeError:
        pass  # which is what --python is for
    return _proved(draft_bundle(run.read_traced(), recording.module_ids), recording)


def _proved(draft: Draft, recording: Recording) -> Proved:
    result = compare(recording, draft.functions)
    if first := result.disagreement:
        raise _Disagrees(
            f"The export would not act as {result.reference} does, so it was not written. At step "
            f"{first.step} of seed {first.seed}, {first.module_id} gives "
            f"{nests.to_plain(first.ours)} in place of {nests.to_plain(first.rllib)}. Something "
            "outside its network changes the action, or the network keeps a memory of its own."
        )
    return Proved(draft, recording, result)
