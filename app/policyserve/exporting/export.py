"""`policyserve.export`: write a bundle, once it has reproduced a reference's steps."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Unpack

from policyserve import nests
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.readers.bundle import manifest
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.checkpoints.teams import acting_modules
from policyserve.errors import (
    CheckpointError,
    EnvError,
    InputError,
    PolicyServeError,
    UnsupportedError,
)
from policyserve.exporting.bundle import Draft, draft_bundle
from policyserve.policy.function import PolicyFunction
from policyserve.storage import Location
from policyserve.verification import proofs
from policyserve.verification.comparison import Verification, compare
from policyserve.verification.findings import explain_failure
from policyserve.verification.owners_run import OwnersRun
from policyserve.verification.references import RecordingOptions, has_release, play_here

logger = logging.getLogger("policyserve")

_SEEDS, _MAX_STEPS = [0, 1, 2], 200


class _Disagrees(CheckpointError):
    pass


@spelling_out_options
def export(
    source: Any,
    *,
    out: str | os.PathLike[str],
    python: str | os.PathLike[str] | None = None,
    module_id: str | None = None,
    **options: Unpack[SourceKeywords],
) -> str:
    """Write a bundle to the folder or URI `out`, and return where it is.

    Nothing is overwritten. `python` is the interpreter of the environment that trained the
    checkpoint, for one that cannot be read here. `env` and `env_config` become the bundle's own.
    """
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out (--out): expected a folder or a URI, received {out!r}.")
    folder, chosen = Location.parse(out), SourceOptions.of(options)
    _refuse_in_the_way([folder] if folder.is_file() else folder.folders())  # before the long work
    wanted = RecordingOptions(
        seeds=_SEEDS,
        max_steps=_MAX_STEPS,
        module_id=module_id,
        every_module=True,
        needs_env=python is not None and chosen.env is not None,
    )
    if python is None:
        draft, recording, result = _from_here(open_checkpoint(source, chosen), wanted)
    else:
        draft, recording, result = _from_there(OwnersRun(python, source, chosen, wanted))
    _write(folder, draft.files, proofs.proof_bytes(recording))
    for name, why in recording.idle.items():
        logger.warning("%s is left out, since it does not act in RLlib: %s.", name, why)
    for note in (*draft.notes, *(draft.unproved if python is None else ()), *result.notes):
        logger.warning(note)
    logger.info("It reproduces all %s actions of %s.", f"{result.actions:,}", result.reference)
    return str(folder)


def _from_here(
    checkpoint: Checkpoint, wanted: RecordingOptions
) -> tuple[Draft, Recording, Verification]:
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
        raise _Disagrees(f"The bundle was not written. {explain_failure(found)}")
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


def _from_there(run: OwnersRun) -> tuple[Draft, Recording, Verification]:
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


def _proved(draft: Draft, recording: Recording) -> tuple[Draft, Recording, Verification]:
    result = compare(recording, draft.functions)
    if first := result.disagreement:
        raise _Disagrees(
            f"The bundle would not act as {result.reference} does, so it was not written. At step "
            f"{first.step} of seed {first.seed}, {first.module_id} gives "
            f"{nests.to_plain(first.ours)} in place of {nests.to_plain(first.rllib)}. Something "
            "outside its network changes the action, or the network keeps a memory of its own."
        )
    return draft, recording, result


def _write(folder: Location, files: dict[str, bytes], proof: bytes) -> None:
    """The same export may be repeated, which also finishes one that was interrupted."""
    found = folder.files()
    names = {file.name for file in found}
    # An env that ignores its seed gives another proof each time, and the first one still holds.
    keeps_proof = {manifest.FILE, proofs.FILE} <= names
    in_the_way = [
        file
        for file in found
        if file.name != proofs.FILE
        and (file.name not in files or file.read_bytes() != files[file.name])
    ]
    _refuse_in_the_way(in_the_way)
    # The manifest stays last, since it is what makes the folder a bundle.
    for name, data in (files if keeps_proof else {proofs.FILE: proof} | files).items():
        (folder / name).write_bytes(data)


def _refuse_in_the_way(found: list[Location]) -> None:
    if found:
        raise InputError(
            f"out (--out): expected a new or empty folder, but {found[0]} is in the way. "
            "Nothing was written."
        )
