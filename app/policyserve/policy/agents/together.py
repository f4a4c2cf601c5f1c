"""One env step through modules whose agents depend on each other."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from policyserve.errors import ActionError, PolicyServeError, summarize
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.transforms import Turn

ModuleBatch = tuple[PolicyFunction, Batch]
"""A module, and a row for each of its agents in this step of one episode."""


def act_together(
    acting: Sequence[ModuleBatch], done: Sequence[ModuleBatch] = ()
) -> list[PolicyOutput]:
    """`done` holds last observations. RLlib's connectors see those, and its networks do not."""
    turns = [(it, it.begin(it.after_prev_actions(batch))) for it, batch in (*acting, *done)]
    try:
        _transform(turns)
        _run_networks(turns[: len(acting)])
    except PolicyServeError:
        raise
    except Exception as error:
        raise ActionError(f"The policy failed on this step: {summarize(error)}") from error
    return [
        function(batch, turn) for (function, batch), (_, turn) in zip(acting, turns, strict=False)
    ]


def _transform(turns: Sequence[tuple[PolicyFunction, Turn]]) -> None:
    """Every module has the user's connectors in the same order, so all can wait at each one."""
    queues = [(iter(function.input_transforms), turn) for function, turn in turns]
    while True:
        waiting: list[tuple[Any, Turn]] = []
        for transforms, turn in queues:
            for transform in transforms:
                if hasattr(transform, "apply_together"):
                    waiting.append((transform, turn))
                    break
                transform.apply(turn)
        if not waiting:
            return
        if joint := [connector for connector, _ in waiting if connector.joint]:
            joint[0].apply_together(waiting)
        else:
            for connector, turn in waiting:
                connector.apply(turn)


def _run_networks(turns: Sequence[tuple[PolicyFunction, Turn]]) -> None:
    passes: dict[Any, list[tuple[Any, Turn]]] = defaultdict(list)
    for function, turn in turns:
        network = function.network
        if shared := getattr(network, "shared_pass", None):
            passes[shared].append((network, turn))
        else:
            turn.outputs = network.run(turn.network_inputs(), turn.seeds, False)
    for members in passes.values():
        leader, first = members[0]
        explore, seeds = first.seeds is not None, first.seeds
        for _, turn in members:
            seeds = turn.greedy_seeds if seeds is None else seeds
            turn.greedy_seeds = None
        step = [(network, turn.network_inputs()) for network, turn in members]
        seed = int((fresh_seeds(1) if seeds is None else seeds)[0])
        for (_, turn), outputs in zip(
            members, leader.run_together(step, seed, explore), strict=True
        ):
            turn.outputs = outputs
