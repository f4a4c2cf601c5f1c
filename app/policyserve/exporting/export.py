"""`policyserve.export`: write a policy in one of three formats, once it has repeated a proof."""

import logging
import os
from dataclasses import replace
from typing import Any, Unpack

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.errors import InputError
from policyserve.exporting.c.drafting import PROOF_BYTES, draft_c
from policyserve.exporting.onnx.drafting import FileDraft, draft_file
from policyserve.exporting.proving import Proved, prove_here, prove_there
from policyserve.exporting.writing import refuse_in_the_way, write_files, write_folder
from policyserve.process.installs import require_extra
from policyserve.storage import Location
from policyserve.verification import proofs
from policyserve.verification.file_proofs import SUFFIX, proof_of
from policyserve.verification.owners_run import OwnersRun
from policyserve.verification.references import RecordingOptions

logger = logging.getLogger("policyserve")

FORMATS = ("bundle", "onnx", "c")
OPSETS, DEFAULT_OPSET = range(15, 24), 18
_SEEDS, _MAX_STEPS = [0, 1, 2], 200
_SLOW_C_BYTES = 4 * 10**6


@spelling_out_options
def export(
    source: Any,
    *,
    out: str | os.PathLike[str],
    format: str = "bundle",
    python: str | os.PathLike[str] | None = None,
    module_id: str | None = None,
    agent_id: str | int | None = None,
    opset: int | None = None,
    **options: Unpack[SourceKeywords],
) -> str:
    """Write a policy to the path or URI `out`, and return where it is. Nothing is overwritten.

    `format` is `bundle` (a folder), `onnx` (one file that holds the whole policy) or `c` (a folder
    of C99). The last two hold one module, for `agent_id` if its agents are treated apart.
    `python` is the interpreter of the environment that trained the checkpoint, for one that cannot
    be read here. `env` and `env_config` become a bundle's own.
    """
    place, chosen = _check(out, format, agent_id, opset), SourceOptions.of(options)
    agent = None if agent_id is None else str(agent_id)
    wanted = RecordingOptions(
        seeds=_SEEDS,
        max_steps=_MAX_STEPS,
        module_id=module_id,
        every_module=True,
        needs_env=python is not None and chosen.env is not None,
    )
    if python is None:
        checkpoint = open_checkpoint(source, chosen)
        wanted = replace(wanted, module_id=module_id or _module_of(checkpoint, agent))
        proved = prove_here(checkpoint, wanted)
    else:
        proved = prove_there(OwnersRun(python, source, chosen, wanted))
    draft, recording, result = proved
    notes = [*draft.notes, *(draft.unproved if python is None else ())]
    if format == "bundle":
        files = {proofs.FILE: proofs.proof_bytes(recording), **draft.files}
        write_folder(place, files, varying=[proofs.FILE])
        for name, why in recording.idle.items():
            logger.warning("%s is left out, since it does not act in RLlib: %s.", name, why)
        notes = [*draft.env_notes, *notes]
    elif format == "onnx":
        file = _one_file(proved, agent, opset or DEFAULT_OPSET, proofs.OBSERVATION_BYTES)
        beside = proof_of(place).name
        files = {beside: file.proof.model_dump_json().encode(), place.name: file.to_bytes()}
        write_files(place.parent, files, "a new file", varying=[beside] * place.is_file())
        result, notes = file.result, [*notes, *file.notes]
    else:
        file = _one_file(proved, agent, DEFAULT_OPSET, PROOF_BYTES)
        if (size := file.model.ByteSize()) > _SLOW_C_BYTES:
            logger.info("Writing and compiling %d MB as C may take minutes.", size // 10**6)
        code = draft_c(file)
        write_folder(place, code.files, varying=["selftest.c"])
        logger.info(code.needs)
        result, notes = file.result, [*notes, *code.notes]
    for note in (*notes, *result.notes):
        logger.warning(note)
    logger.info("It reproduces all %s actions of %s.", f"{result.actions:,}", result.reference)
    return str(place)


def _check(out: Any, format: Any, agent_id: Any, opset: Any) -> Location:
    """All that can be refused before the long work."""
    if format not in FORMATS:
        raise InputError(
            f"format (--format): expected one of {list(FORMATS)}, received {format!r}."
        )
    if opset is not None and format != "onnx":
        raise InputError("opset (--opset): it is for --format onnx only.")
    if opset is not None and not (isinstance(opset, int) and opset in OPSETS):
        raise InputError(
            f"opset (--opset): expected {OPSETS[0]} to {OPSETS[-1]}, received {opset!r}."
        )
    if agent_id is not None and format == "bundle":
        raise InputError("agent_id (--agent-id): a bundle holds every agent, so leave it out.")
    if not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out (--out): expected a path or a URI, received {out!r}.")
    place = Location.parse(out)
    is_named_onnx = place.name.lower().endswith(SUFFIX)
    if format == "onnx":
        if not is_named_onnx:
            raise InputError(f"out (--out): expected a name such as policy.onnx, received {out}.")
        refuse_in_the_way(filter(Location.is_dir, [place, proof_of(place)]), "a new file")
    else:
        refuse_in_the_way([place] if place.is_file() else place.folders(), "a new or empty folder")
    if format == "c":
        require_extra("emx_onnx_cgen", "--format c", "c")
    elif format == "bundle" and is_named_onnx:
        logger.warning(
            "%s will be a bundle's folder. For one file, give --format onnx.", place.name
        )
    return place


def _module_of(checkpoint: Checkpoint, agent: str | None) -> str | None:
    return None if agent is None else (checkpoint.agents.fixed() or {}).get(agent)


def _one_file(proved: Proved, agent: str | None, opset: int, proof_bytes: int) -> FileDraft:
    draft, recording, _ = proved
    modules = list(draft.functions)
    if agent is not None and len(modules) > 1:
        if not (its_modules := recording.only(modules, agent).module_ids):
            seen = sorted({str(step.agent) for it in recording.episodes for step in it.steps})
            raise InputError(
                f"agent_id (--agent-id): no module played for {agent!r}, only for {seen}. Name one "
                f"of those, or give --module-id, one of {modules}."
            )
        modules = its_modules
    if len(modules) > 1:
        raise InputError(
            f"module_id (--module-id): expected one of {modules}, received nothing. This format "
            "holds one module."
        )
    function = draft.functions[modules[0]]
    played = {step.agent for episode in recording.episodes for step in episode.steps} - {None}
    known = list(function.agents) or sorted({*map(str, played), *draft.agents_of(modules[0])})
    if function.agents and agent is None:
        if len(known) > 1:
            raise InputError(
                f"agent_id (--agent-id): expected one of {known}, received nothing. These agents "
                f"share {modules[0]}, but each has its own statistics or bounds."
            )
        agent = known[0]
    if known and agent not in (None, *known):
        raise InputError(f"agent_id (--agent-id): expected one of {known}, received {agent!r}.")
    agent = agent if function.agents else None
    if not (steps := recording.only(modules, agent)).episodes:
        steps = proofs.own_steps({modules[0]: function}).only(modules, agent)
    guarded = function.guarded(draft.guards or {})
    return draft_file(guarded, proofs.shortened(steps, proof_bytes), agent, opset)
