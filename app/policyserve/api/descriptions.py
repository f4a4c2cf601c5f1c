"""What a caller is told about a policy."""

from dataclasses import asdict
from typing import Any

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
        "reads_prev_action": function.reads_prev_action,
        "agent_ids": list(function.agents),
        "include": [name for name in INCLUDES if name in function.includes],
        "runtime": function.network.runtime,
        "device": function.network.device,
        "limits": asdict(limits),
        "example_request": example_request(function),
    } | {name: value for name, value in optional.items() if value}


def acts_alone(description: Description) -> bool:
    """False for a policy that takes only `act_agents`."""
    return "observation" in description["example_request"]


def example_request(function: PolicyFunction) -> dict[str, Any]:
    """A body that `act` accepts."""
    observation = nests.take(spaces.examples(function.observation_space, 1), 0)
    request = {"observation": _shortened(nests.to_plain(observation))}
    if function.memory is not None:
        request["state"] = None
    if function.lookback.rewards:
        request["prev_reward"] = 0.0
    if function.agents:
        request["agent_id"] = function.agents[0]
    return request


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    return round(value, 2) if isinstance(value, float) else value
