"""`act_agents`: a whole env step in one request."""

from typing import Any

from policyserve import nests, spaces
from policyserve.api.limits import Limits
from policyserve.api.problems import unknown_field
from policyserve.api.v1.actions import whole_to_int
from policyserve.errors import InputError, TooLargeError, UnsupportedError
from policyserve.policy.agents.served import TeamBatch, TeamFunction
from policyserve.policy.agents.team import Team
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.wire.fields import ACT_AGENTS, Document

_FIELDS = ("observations", *(field.name for field in ACT_AGENTS))


class TeamActions:
    def __init__(self, function: PolicyFunction, limits: Limits, *, logged: bool) -> None:
        self._team = function.team if isinstance(function, TeamFunction) else None
        self._most, self._logged = limits.max_observations, logged

    def read(self, request: Document) -> Batch:
        if self._team is None:
            raise InputError(
                "act_agents: this policy is one module, so use act or act_batch. A multi-agent "
                "checkpoint that is served with no module_id takes act_agents."
            )
        if self._logged:
            raise UnsupportedError(
                "act_agents: this policy keeps a decision log, which holds only the decisions of "
                "act and act_batch. Use those, with agent_id."
            )
        for name in request.keys() - _FIELDS:
            raise unknown_field(name, _FIELDS, "")
        if "observations" not in request:
            raise InputError("observations: expected a dict by agent, received nothing.")
        if isinstance(rows := request["observations"], dict) and len(rows) > self._most:
            raise TooLargeError(
                f"observations: expected at most {self._most} agents, received {len(rows)}."
            )
        if "seed" in request:
            request["seed"] = whole_to_int(request["seed"])
        query = self._team.read(request)
        return TeamBatch(None, len(query.keys), query=query)

    def write(self, batch: Batch, output: PolicyOutput, row: int) -> list[Document]:
        step = output.actions
        actions = {str(agent): action for agent, action in step.actions.items()}
        return [{"actions": actions, "state": step.state, "version": step.version}]


def describe_team(function: PolicyFunction) -> dict[str, Any]:
    """What replaces or adds to a policy's description."""
    if not isinstance(function, TeamFunction):
        return {}
    team = function.team
    modules = {
        name: {
            "observation_space": spaces.to_json(own.observation_space),
            "action_space": spaces.to_json(own.action_space),
        }
        for name, own in team.functions.items()
    }
    described: dict[str, Any] = {"modules": modules, "agents": team.fixed}
    if not function.needs_all_agents:
        return described
    for kind in ("observation_space", "action_space"):
        described[kind] = {"type": "Dict", "spaces": {m: own[kind] for m, own in modules.items()}}
    return described | {
        "stateful": team.stateful,
        "needs_prev_reward": team.needs_prev_rewards,
        "agent_ids": list(map(str, team.agent_ids)),
        "include": [],
        "example_request": _example(team),
    }


def _example(team: Team) -> dict[str, Any]:
    def observation(function: PolicyFunction) -> Any:
        return nests.to_plain(nests.take(function.example_batch(1).observations, 0))

    first = next(iter(team.functions))
    modules = {str(a): team.fixed.get(str(a), first) for a in team.agent_ids} or team.fixed
    request = {"observations": {a: observation(team.functions[m]) for a, m in modules.items()}}
    needs = {"state": team.stateful, "prev_rewards": team.needs_prev_rewards}
    return request | {name: None for name, needed in needs.items() if needed}
