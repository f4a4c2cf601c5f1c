"""`rewards`, from a decoded body into the decision log."""

from typing import TYPE_CHECKING, Any

from policyserve.api.limits import Limits
from policyserve.api.problems import unknown_field
from policyserve.api.v1.schemas import Reward
from policyserve.errors import InputError, NotFoundError, TooLargeError
from policyserve.policy.agents.served import TeamFunction
from policyserve.policy.function import PolicyFunction
from policyserve.wire.observations import mismatch, read_observation
from policyserve.wire.outcomes import plain_scalar, read_action, read_info, read_number
from policyserve.wire.step_keys import read_key

if TYPE_CHECKING:  # it needs pyarrow, which a server without a log can do without
    from policyserve.decisions.writer import DecisionLog

_FIELDS = Reward.model_fields
_REQUIRED = [name for name, field in _FIELDS.items() if field.is_required()]


class Rewards:
    """A reward is not checked against its decision, which another replica may have made."""

    def __init__(self, function: PolicyFunction, log: "DecisionLog | None", limits: Limits) -> None:
        self._function = function
        team = function.team if isinstance(function, TeamFunction) else None
        self._team = team if team and len(team.functions) > 1 else None
        self._log = log
        self._most = limits.max_observations

    def post(self, request: dict[Any, Any], request_id: str) -> dict[str, int]:
        """One reward, or a list of them as `rewards`. If one is wrong, none is taken."""
        if self._log is None:
            raise NotFoundError(
                "This policy keeps no decision log, so it takes no rewards. Serve it with --log "
                "URI, or with `log` among its args."
            )
        if request.keys() != {"rewards"}:
            rows = [self._read(request, "")]
        elif type(items := request["rewards"]) is not list:
            raise mismatch("rewards", "a list of objects with episode_id, step and reward", items)
        elif len(items) > self._most:
            raise TooLargeError(f"rewards: expected at most {self._most}, received {len(items)}.")
        else:
            rows = [self._read(item, f"rewards[{i}].") for i, item in enumerate(items)]
        accepted = len(rows) if self._log.rewards(request_id, rows) else 0
        return {"accepted": accepted, "dropped": len(rows) - accepted}

    def _read(self, item: Any, place: str) -> tuple[Any, ...]:
        if type(item) is not dict:
            raise mismatch(place[:-1], "an object with episode_id, step and reward", item)
        for name in item:
            if name not in _FIELDS:
                raise unknown_field(name, _FIELDS, within=place[:-1] or "body")
        for name in _REQUIRED:
            if item.get(name) is None:
                expected = "a finite number" if name == "reward" else f"the {name} that act had"
                raise InputError(f"{place}{name}: expected {expected}, received nothing.")
        key = read_key(item["episode_id"], item["step"], item.get("agent_id"), place.__add__)
        module, function = None, self._function
        if self._team:
            if key[2] is None:
                raise InputError(
                    f"{place}agent_id: expected the agent that earned it, received nothing. After "
                    "act_agents, send `rewards` with an item for each agent."
                )
            module = self._team.module_like(key[2], f"{place}agent_id")
            function = self._team.functions[module]
        reward = read_number(item["reward"], f"{place}reward")
        ending = {name: plain_scalar(item.get(name, False)) for name in ("terminated", "truncated")}
        for name, flag in ending.items():
            if type(flag) is not bool:
                raise mismatch(place + name, "true or false", flag)
        final = None
        if any(ending.values()):
            if item.get("observation") is None:
                raise InputError(
                    f"{place}observation: expected the episode's final observation, since it has "
                    "ended, received nothing."
                )
            space = function.observation_space
            final = read_observation(space, item["observation"], f"{place}observation")
        info, applied = read_info(item.get("info"), f"{place}info"), item.get("applied_action")
        if applied is not None:
            applied = read_action(function.action_space, applied, f"{place}applied_action")
        return *key, reward, *ending.values(), final, info, applied, module
