"""The proof beside an exported ONNX file: steps as flat JSON lists. A stored format."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from policyserve.errors import CheckpointError, UnsupportedError, summarize
from policyserve.nests import Array
from policyserve.policy.networks.onnx_network import Session, choose_device
from policyserve.storage import Location
from policyserve.verification.comparison import (
    TOLERANCE,
    Disagreement,
    Verification,
    action_difference,
)

SUFFIX = ".onnx"
STATE, NEXT_STATE, REWARD = "state", "next_state", "prev_reward"
FORMAT_VERSION = 1


class TensorForm(BaseModel):
    type: str
    shape: list[int]
    """Less the batch axis."""


class ProofEpisode(BaseModel):
    seed: int
    steps: list[dict[str, list[int | float]]] = Field(min_length=1)
    """Each has the inputs and the actions by name."""


class FileProof(BaseModel):
    format: Literal["policyserve file proof"] = "policyserve file proof"
    format_version: int = FORMAT_VERSION
    version: str
    played_by: str
    notes: list[str]
    tolerance: float = TOLERANCE
    inputs: dict[str, TensorForm]
    state_size: int
    actions: dict[str, TensorForm] = Field(min_length=1)
    episodes: list[ProofEpisode] = Field(min_length=1)

    def feeds(self, step: dict[str, Any]) -> dict[str, Array]:
        return {
            name: np.array(step[name], form.type).reshape(1, *form.shape)
            for name, form in self.inputs.items()
        }


def is_onnx_file(location: Location) -> bool:
    return location.name.lower().endswith(SUFFIX) and location.is_file()


def proof_of(file: Location) -> Location:
    return file.parent / f"{file.name[: -len(SUFFIX)]}.proof.json"


def outputs_of(session: Session, proof: FileProof) -> Iterator[dict[str, Array]]:
    """For each step of the proof in turn."""
    for episode in proof.episodes:
        state = np.zeros((1, proof.state_size), np.float32)
        for step in episode.steps:
            fed = proof.feeds(step) | ({STATE: state} if proof.state_size else {})
            outputs = dict(zip(session.outputs, session.run(fed), strict=True))
            state = outputs.get(NEXT_STATE, state)
            yield outputs


def replay_proof(session: Session, proof: FileProof, name: str) -> Verification:
    agreed, largest, disagreement = 0, 0.0, None
    steps = [(e.seed, *numbered) for e in proof.episodes for numbered in enumerate(e.steps)]
    for (seed, number, step), outputs in zip(steps, outputs_of(session, proof), strict=True):
        ours = {action: outputs[action].ravel() for action in proof.actions}
        theirs = {action: np.array(step[action], it.dtype) for action, it in ours.items()}
        if not (difference := action_difference(ours, theirs)) <= TOLERANCE:
            observation = {key: step[key] for key in proof.inputs}
            disagreement = Disagreement(
                seed=seed,
                step=number,
                agent_id=None,
                module_id=name,
                observation=observation,
                ours=ours,
                rllib=theirs,
            )
            break
        agreed, largest = agreed + 1, max(largest, difference)
    return Verification(
        episodes=len(proof.episodes),
        actions=agreed,
        largest_difference=largest,
        runtimes={name: "onnx"},
        disagreement=disagreement,
        reference=proof.played_by,
        notes=tuple(proof.notes),
        checked_reason="A proof holds no episodes.",
    )


def verify_file(file: Location, device: str) -> Verification:
    proof, model, chosen = _read(file), file.read_bytes(), choose_device(device)[0]
    try:
        return replay_proof(Session(model, chosen, 1), proof, file.name)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise CheckpointError(
            f"{file} cannot replay {proof_of(file).name} ({summarize(error)}). One of them is "
            "damaged, or they are of two policies. Export it again."
        ) from error


def _read(file: Location) -> FileProof:
    beside = proof_of(file)
    if (data := beside.read_if_there()) is None:
        raise UnsupportedError(
            f"There is no reference to compare {file} with: {beside.name} is not beside it. "
            "`export --format onnx` writes both. For a graph inside a bundle, give the folder."
        )
    try:
        if _Versioned.model_validate_json(data).format_version > FORMAT_VERSION:
            raise UnsupportedError(f"{beside} is of a later format. Upgrade policyserve.")
        return FileProof.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CheckpointError(
            f"{beside} is damaged ({where or 'JSON'}: {first['msg']}). Export it again."
        ) from error


class _Versioned(BaseModel):
    format_version: int
