"""`policyserve.verify`: proof, on the user's own checkpoint, that we act as RLlib does."""

import os
from dataclasses import replace
from typing import Any, Unpack

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.readers.bundle.manifest import damaged
from policyserve.checkpoints.recordings import Recording
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import locate, open_checkpoint
from policyserve.errors import (
    InputError,
    PolicyServeError,
    UnsupportedError,
)
from policyserve.policy.function import PolicyFunction
from policyserve.verification.comparison import Verification, compare
from policyserve.verification.file_proofs import is_onnx_file, verify_file
from policyserve.verification.proofs import FILE, read_proof
from policyserve.verification.references import RecordingOptions


@spelling_out_options
def verify(
    source: Any,
    *,
    python: str | os.PathLike[str] | None = None,
    episodes: int = 3,
    max_steps: int = 1000,
    seed: int = 0,
    module_id: str | None = None,
    device: str = "auto",
    runtime: str = "auto",
    **options: Unpack[SourceKeywords],
) -> Verification:
    """Let RLlib play greedy episodes, and compare our actions and our episodes with its own.

    Episode `i` starts with `env.reset(seed=seed + i)`. `python` is the interpreter whose RLlib
    plays, if not this one. A bundle or an exported ONNX file needs no RLlib: the steps of its
    proof are replayed.
    """
    for name, value, least in (
        ("episodes", episodes, 1),
        ("max_steps", max_steps, 1),
        ("seed", seed, 0),
    ):
        if not isinstance(value, int) or value < least:
            raise InputError(f"{name}: expected a whole number from {least}, received {value!r}.")
    chosen = SourceOptions.of(options)
    if is_onnx_file(file := locate(source)):
        return verify_file(file, device)
    wanted = RecordingOptions(
        seeds=list(range(seed, seed + episodes)),
        max_steps=max_steps,
        module_id=module_id,
        needs_env=chosen.env is not None,
    )

    notes: list[str] = []

    def build(checkpoint: Checkpoint, module_ids: list[str]) -> dict[str, PolicyFunction]:
        if checkpoint.options.guards:
            notes.append("Actions were compared before the guards, which RLlib does not have.")
        return {
            name: checkpoint.load(name, device=device, runtime=runtime)[1] for name in module_ids
        }

    if python is not None:
        from policyserve.verification.owners_run import OwnersRun

        run = OwnersRun(python, source, chosen, wanted)
        recording = run.recording
        try:
            functions = build(run.read_here(imports=True), recording.module_ids)
        except PolicyServeError:
            functions = build(run.read_traced(), recording.module_ids)
            notes.append(
                "This checkpoint does not load here by itself, so what was compared is the bundle "
                "that `export --python` makes of it."
            )
    else:
        checkpoint = open_checkpoint(source, chosen)
        # Where it is known which module will act, our own refusal of it comes first.
        is_known = module_id is not None or len(checkpoint.module_ids) == 1
        functions = build(checkpoint, [checkpoint.choose_module(module_id)] if is_known else [])
        if checkpoint.is_bundle:
            recording = _proof(checkpoint).only(functions or checkpoint.module_ids)
            functions = functions or build(checkpoint, recording.module_ids)
        else:
            from policyserve.verification.checkpoint_check import check_checkpoint

            result = check_checkpoint(
                checkpoint, wanted, lambda ids: functions or build(checkpoint, ids)
            )
            return replace(result, notes=(*result.notes, *dict.fromkeys(notes)))
    try:
        result = compare(recording, functions)
    except InputError as error:
        if python is None and checkpoint.is_bundle:
            why = f"its steps do not fit the policy: {str(error).rstrip('.')}"
            raise damaged(checkpoint.location / FILE, why) from error
        raise
    why = "A proof holds no episodes." if python is None else "The env ran in another Python."
    return replace(result, checked_reason=why, notes=(*result.notes, *dict.fromkeys(notes)))


def _proof(bundle: Checkpoint) -> Recording:
    if (proof := read_proof(bundle)) is None:
        raise UnsupportedError(
            f"There is no reference to compare {bundle.location} with: the bundle has no proof. "
            "Export its checkpoint again."
        )
    return proof
