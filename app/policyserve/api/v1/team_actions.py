"""`act_agents`: a whole env step in one request."""

from collections.abc import Hashable, Sequence
from typing import Any

from policyserve import nests, spaces
from policyserve.api.limits import Limits
from policyserve.api.problems import unknown_field
from policyserve.api.v1.actions import refuse_token, whole_to_int
from policyserve.errors import InputError, PolicyServeError, TooLargeError
from policyserve.policy.agents.env_steps import TeamBatch
from policyserve.policy.agents.served import TeamFunction
from policyserve.policy.agents.team import Team
from policyserve.policy.agents.team_queries import draws_of, read_steps
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.wire.fields import ACT_AGENTS, Document

_FIELDS = ("observations", *(field.name for field in ACT_AGENTS))
_KNOWN = frozenset(_FIELDS)


class TeamActions:
    def __init__(self, function: PolicyFunction, limits: Limits) -> None:
        self._team = function.team if isinstance(function, TeamFunction) else None
        self._most = limits.max_observations

    def key(self, request: Document) -> Hashable:
        """Equal for requests that can be read together. They then have as many rows."""
        team, rows = self._team, request.get("observations")
        if team is None or team.joint or type(rows) is not dict:
            return id(request)
        if type(request.get("explore", False)) is not bool:
            return id(request)
        return len(rows), draws_of(team, request)

    def read(self, request: Document) -> Batch:
        return self._read([request])

    def read_many(self, requests: Sequence[Document]) -> Batch | None:
        try:
            return self._read(requests)
        except PolicyServeError:
            return None

    def write(self, batch: Batch, output: PolicyOutput, row: int) -> list[Document]:
        """An answer for each request."""
        assert isinstance(batch, TeamBatch)
        steps = output.actions[row : row + batch.size : batch.size // len(batch.steps)]
        return [
            {
                "actions": {str(agent): action for agent, action in step.actions.items()},
                "state": step.state,
                "version": step.version,
            }
            for step in steps
        ]

    def _read(self, requests: Sequence[Document]) -> Batch:
        if (team := self._team) is None:
            raise InputError(
                "act_agents: this policy is one module, so use act or act_batch. A multi-agent "
                "checkpoint that is served with no module_id takes act_agents."
            )
        for request in requests:
            if not _KNOWN.issuperset(request):
                raise unknown_field(next(it for it in request if it not in _KNOWN), _FIELDS, "")
            if "observations" not in request:
                raise InputError("observations: expected a dict by agent, received nothing.")
            if type(rows := request["observations"]) is dict and len(rows) > self._most:
                raise TooLargeError(
                    f"observations: expected at most {self._most} agents, received {len(rows)}."
                )
            if "seed" in request:
                request["seed"] = whole_to_int(request["seed"])
            if not team.stateful and request.get("state") is not None:
                refuse_token("state", request["state"], team.version)
        return read_steps(team, requests)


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
        "reads_prev_action": any(it.reads_prev_action for it in team.functions.values()),
        "agent_ids": list(team.listed),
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
