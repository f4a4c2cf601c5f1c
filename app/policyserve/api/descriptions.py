"""What a caller is told about a policy."""

from dataclasses import asdict
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.api.limits import Limits
from policyserve.policy.function import PolicyFunction
from policyserve.wire.steps import INCLUDES

Description = dict[str, Any]


def describe(policy_id: str, function: PolicyFunction, limits: Limits) -> Description:
    """Plain JSON types only."""
    optional = {
        "earlier_versions": list(function.earlier_versions) or None,
        "guards": function.guards and function.guards.given,
    }
    return {
        "id": policy_id,
        "ready": True,
        "algorithm": function.algorithm,
        "version": function.version,
        "stateful": function.memory is not None,
        "observation_space": spaces.to_json(function.observation_space),
        "action_space": spaces.to_json(function.action_space),
        "needs_prev_reward": bool(function.lookback.rewards),
        "agent_ids": list(function.agents),
        "include": [name for name in INCLUDES if name in function.includes],
        "runtime": function.network.runtime,
        "device": function.network.device,
        "limits": asdict(limits),
        "example_request": example_request(function),
    } | {name: value for name, value in optional.items() if value}


def example_request(function: PolicyFunction) -> dict[str, Any]:
    """A body that `act` accepts."""
    observation = nests.take(spaces.examples(function.observation_space, 1), 0)
    request = {"observation": nests.to_plain(nests.map_leaves(_shortened, observation))}
    if function.memory is not None:
        request["state"] = None
    if function.lookback.rewards:
        request["prev_reward"] = 0.0
    if function.agents:
        request["agent_id"] = function.agents[0]
    return request


def _shortened(leaf: Any) -> Any:
    return leaf.astype(np.float64).round(2) if leaf.dtype.kind == "f" else leaf
