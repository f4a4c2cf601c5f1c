"""Find out how much of an episode the user's connectors read."""

from collections.abc import Sequence

import numpy as np

from policyserve.checkpoints.rllib.connectors.user_connector import LONGEST_HISTORY, UserConnector
from policyserve.policy.function import PolicyFunction


def settle_connectors(function: PolicyFunction, connectors: Sequence[UserConnector]) -> None:
    """Play made-up episodes that outlast the longest history, then keep only what was read."""
    first = function.example_batch(max(2, len(function.agents)))
    memory = first.memory
    for step in range(LONGEST_HISTORY + 3):
        batch = function.example_batch(first.size, seed=step)
        batch.memory, batch.agents = memory, first.agents
        if step % 4 == 3 and not function.cannot_explore:
            batch.seeds = np.arange(first.size, dtype=np.uint64)
        memory = function(batch).memory
    for connector in connectors:
        connector.settle()
