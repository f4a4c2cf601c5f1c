"""Turn a reference's steps into the proof of one ONNX file."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx

from policyserve import nests
from policyserve.checkpoints.recordings import Played, Recording
from policyserve.errors import InputError, OutsideSpaceError
from policyserve.nests import Array
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.queries import read_query
from policyserve.verification.comparison import TOLERANCE, action_difference, is_close_call
from policyserve.verification.file_proofs import (
    NEXT_STATE,
    REWARD,
    STATE,
    FileProof,
    ProofEpisode,
    TensorForm,
)
from policyserve.verification.proofs import LEAST_STEPS

Steps = list[dict[str, Array]]
"""One agent's episode: by tensor name its inputs, its actions and the network's output."""


def expected_steps(recording: Recording, function: PolicyFunction) -> list[tuple[int, Steps]]:
    """With each episode's seed. The actions are the reference's, except where a guard steps in."""
    episodes = []
    for episode in recording.episodes:
        by_agent = sorted(episode.steps, key=lambda step: str(step.agent))
        for _, played in groupby(by_agent, lambda step: str(step.agent)):
            if steps := list(_follow(list(played), function)):
                episodes.append((episode.seed, steps))
    if not episodes:
        raise InputError(
            "guards.strict: they refuse the first observation of every episode, so nothing could "
            "be proved. The env leaves its own observation space. Export without `strict`."
        )
    return episodes


def _follow(played: Sequence[Played], function: PolicyFunction) -> Iterator[dict[str, Array]]:
    """Up to a step that strict guards refuse, or that another runtime's rounding may decide."""
    memory = function.memory.initial(1) if function.memory else None
    include = ["probabilities"] if "probabilities" in function.includes else []
    for number, step in enumerate(played):
        request = {"observation": step.observation, "agent_id": step.agent, "include": include}
        try:
            batch = read_query(function, request | {"state": None, REWARD: step.prev_reward})
        except OutsideSpaceError:
            return
        batch.memory = memory
        turn = function.begin(batch)
        outcome = function(batch, turn)
        memory, actions = outcome.memory, outcome.actions
        own = actions if outcome.own_actions is None else outcome.own_actions
        if action_difference(nests.take(own, 0), step.action) > TOLERANCE:
            return  # a tie that the comparison excused
        if number >= LEAST_STEPS and is_close_call(outcome.included.get("probabilities", ())):
            return
        if outcome.interventions is None or not outcome.interventions.any():
            actions = step.action
        yield {
            **nests.named_leaves(batch.observations, "observation"),
            **nests.named_leaves(actions, "action"),
            REWARD: np.array(step.prev_reward),
            LOGITS: turn.outputs[LOGITS],
        }


def file_proof(
    model: onnx.ModelProto, episodes: list[tuple[int, Steps]], recording: Recording, version: str
) -> FileProof:
    inputs, actions = _forms(model.graph.input), _forms(model.graph.output)
    state = inputs.pop(STATE, None)
    actions = {name: form for name, form in actions.items() if name not in (NEXT_STATE, LOGITS)}
    forms = inputs | actions

    def flat(step: dict[str, Array]) -> dict[str, Any]:
        return {name: _numbers(np.asarray(step[name], form.type)) for name, form in forms.items()}

    return FileProof(
        version=version,
        played_by=recording.played_by,
        notes=recording.notes(),
        inputs=inputs,
        state_size=state.shape[0] if state else 0,
        actions=actions,
        episodes=[
            ProofEpisode(seed=seed, steps=list(map(flat, steps))) for seed, steps in episodes
        ],
    )


def _numbers(array: Array) -> list[Any]:
    if array.dtype == np.float32:  # with the fewest digits that give the same float32 back
        array = array.astype(str).astype(float)
    numbers: list[Any] = (array.astype(int) if array.dtype == bool else array).ravel().tolist()
    return numbers


def _forms(tensors: Any) -> dict[str, TensorForm]:
    return {
        each.name: TensorForm(
            type=onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name,
            shape=[size.dim_value for size in each.type.tensor_type.shape.dim[1:]],
        )
        for each in tensors
    }
