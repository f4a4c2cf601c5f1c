"""Make the ONNX file and its proof, and check one against the other before anything is written."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import onnx

from policyserve import nests, spaces
from policyserve.checkpoints.onnx.check import find_difference, is_close
from policyserve.checkpoints.recordings import Recording
from policyserve.errors import CheckpointError, UnsupportedError, summarize
from policyserve.exporting.onnx.network import for_one_row, plain_network
from policyserve.exporting.onnx.proof_steps import expected_steps, file_proof
from policyserve.exporting.onnx.whole_policy import NO_ACTION, whole_policy
from policyserve.nests import Array
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.networks.onnx_network import OnnxNetwork, Session
from policyserve.verification.comparison import Verification
from policyserve.verification.file_proofs import (
    FORMAT_VERSION,
    STATE,
    FileProof,
    outputs_of,
    replay_proof,
)

_CONTRACT = (
    "Takes the env's raw observation, and gives its greedy action. If there is a `state`, zeros "
    "start an episode, and after that it is the last `next_state`. For input that is refused, "
    f"every float action is NaN, every integer action is {NO_ACTION}, and `next_state` is `state`."
)


@dataclass(frozen=True)
class FileDraft:
    model: onnx.ModelProto
    proof: FileProof
    result: Verification
    notes: list[str]

    def to_bytes(self) -> bytes:
        return bytes(self.model.SerializeToString())


def draft_file(
    function: PolicyFunction, recording: Recording, agent: str | None, opset: int
) -> FileDraft:
    """`function` has its guards, and `recording` only the steps that this file is to repeat."""
    assert isinstance(function.network, OnnxNetwork)
    network, one_row = plain_network(function.network.graphs.act, opset)
    episodes = expected_steps(recording, function)
    logits = np.concatenate([step[LOGITS] for _, steps in episodes for step in steps])
    for held_as in (np.float32, np.float64):
        model = whole_policy(function, network, held_as, agent)
        proof = file_proof(model, episodes, recording, function.version)
        session = _open(model, opset)
        # Equal choices among a few actions would hide much, so the network's output counts too.
        found = np.concatenate([outputs[LOGITS] for outputs in outputs_of(session, proof)])
        if is_close(found, logits).all() and replay_proof(session, proof, "the file"):
            break
    del model.graph.output[-1]
    _describe(for_one_row(model) if one_row else model, function, agent)
    session = _open(model, opset)
    result = replay_proof(session, proof, "the file")
    if first := result.disagreement:
        raise CheckpointError(
            f"The file would not act as {result.reference} does, so it was not written. At step "
            f"{first.step} of seed {first.seed}, it gives {nests.to_plain(first.ours)} in place of "
            f"{nests.to_plain(first.rllib)}. Export a bundle."
        )
    if not one_row and (unlike := find_difference(lambda rows: _batched(session, proof, rows))):
        raise CheckpointError(
            f"The file's {unlike[0]} would be wrong for a batch of {unlike[1]}, so it was not "
            "written. Export a bundle."
        )
    notes = {
        "Its network takes one row at a time, so the file's batch size is 1.": one_row,
        "float32 would change its actions, so its transforms use float64.": held_as is np.float64,
    }
    return FileDraft(model, proof, result, [note for note, holds in notes.items() if holds])


def _open(model: onnx.ModelProto, opset: int) -> Session:
    try:
        onnx.checker.check_model(model, full_check=True)
        return Session(model.SerializeToString(), "cpu", 1)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise UnsupportedError(
            f"This policy cannot be one graph of opset {opset} ({summarize(error)}). Give a higher "
            "--opset, or export a bundle."
        ) from error


def _batched(session: Session, proof: FileProof, rows: int) -> Iterator[tuple[str, Array, Array]]:
    """Each output for first steps that are run together, and for the same run one by one."""
    episodes = proof.episodes
    singly = [proof.feeds(episodes[row % len(episodes)].steps[0]) for row in range(rows)]
    if proof.state_size:
        singly = [fed | {STATE: np.zeros((1, proof.state_size), np.float32)} for fed in singly]
    alone = nests.concatenate([session.run(fed) for fed in singly])
    return zip(session.outputs, session.run(nests.concatenate(singly)), alone, strict=True)


def _describe(model: onnx.ModelProto, function: PolicyFunction, agent: str | None) -> None:
    model.producer_name, model.producer_version = "policyserve", metadata.version("policyserve")
    model.doc_string = _CONTRACT
    facts = {
        "format_version": str(FORMAT_VERSION),
        "version": function.version,
        "observation_space": json.dumps(spaces.to_json(function.observation_space)),
        "action_space": json.dumps(spaces.to_json(function.action_space)),
        "guards": json.dumps(function.guards.given if function.guards else None),
    }
    onnx.helper.set_model_props(model, facts | ({} if agent is None else {"agent_id": agent}))
