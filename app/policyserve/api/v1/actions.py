"""`act` and `act_batch` from a decoded body to its answer, whichever protocol carried it."""

from collections.abc import Awaitable, Callable
from typing import Any

from policyserve.api.limits import Limits
from policyserve.api.problems import unknown_field
from policyserve.errors import InputError, StateVersionError, TooLargeError
from policyserve.policy.answers import step_at, steps_between
from policyserve.policy.batch import Batch, Outcome
from policyserve.policy.function import PolicyFunction
from policyserve.policy.queries import read_batch_query, read_query
from policyserve.policy.state.tokens import version_of

Compute = Callable[[Batch], Awaitable[tuple[Outcome, int]]]
"""Runs a checked batch, perhaps among others, and gives the row at which its part starts."""

_FIELDS = {
    "act": (
        "observation",
        "state",
        "prev_reward",
        "agent_id",
        "explore",
        "seed",
        "include",
        "episode_id",
        "step",
    ),
    "act_batch": (
        "observations",
        "states",
        "prev_rewards",
        "agent_ids",
        "explore",
        "seeds",
        "include",
        "episode_ids",
        "steps",
    ),
}
_ACT, _ACT_BATCH = map(frozenset, _FIELDS.values())


class Actions:
    def __init__(self, function: PolicyFunction, compute: Compute, limits: Limits) -> None:
        self._function = function
        self._compute = compute
        self._max_observations = limits.max_observations

    async def act(self, request: dict[Any, Any], request_id: str = "") -> dict[str, Any]:
        if "observation" not in request or not _ACT.issuperset(request):
            raise _wrong_fields("act", request)
        if "seed" in request:
            request["seed"] = _whole(request["seed"])
        if self._function.memory is None and request.get("state") is not None:
            self._refuse_token("state", request["state"])
        batch = read_query(self._function, **request)
        if request_id:
            batch.request_ids = [request_id]
        outcome, row = await self._compute(batch)
        step = step_at(outcome, row, self._function.version)
        answer = {"action": step.action, "state": step.state, "version": step.version}
        for name in batch.include:
            answer[name] = getattr(step, name)
        return answer

    async def act_batch(self, request: dict[Any, Any], request_id: str = "") -> dict[str, Any]:
        if "observations" not in request or not _ACT_BATCH.issuperset(request):
            raise _wrong_fields("act_batch", request)
        rows = request["observations"]
        if type(rows) is list or getattr(rows, "ndim", 0) > 0:  # before they are read one by one
            self._check_length(len(rows))
        if type(request.get("seeds")) is list:
            request["seeds"] = [_whole(seed) for seed in request["seeds"]]
        batch = read_batch_query(self._function, **request)
        self._check_length(batch.size)
        if request_id:
            batch.request_ids = [request_id] * batch.size
        if self._function.memory is None and type(request.get("states")) is list:
            for row, state in enumerate(request["states"]):
                if state is not None:
                    self._refuse_token(f"states[{row}]", state)
        outcome, row = await self._compute(batch)
        steps = steps_between(outcome, row, row + batch.size, self._function.version)
        answer = {"actions": steps.actions, "states": steps.states, "version": steps.version}
        for name in batch.include:
            answer[name] = getattr(steps, name)
        return answer

    def _refuse_token(self, field: str, state: Any) -> None:
        """Any other state is ignored. A token shows that this policy replaced a stateful one."""
        if version := version_of(state):
            raise StateVersionError(
                f"{field}: expected null, since policy version {self._function.version} keeps no "
                f"state, received a token of version {version}. Start a new episode with null."
            )

    def _check_length(self, count: int) -> None:
        if count > self._max_observations:
            raise TooLargeError(
                f"observations: expected at most {self._max_observations}, received {count}. "
                "Split the batch."
            )


def _whole(number: Any) -> Any:
    """Some languages write every number as 7.0. Past 2**53 digits may have been lost."""
    is_whole = type(number) is float and number.is_integer() and abs(number) < 2**53
    return int(number) if is_whole else number


def _wrong_fields(route: str, request: dict[Any, Any]) -> InputError:
    known = _FIELDS[route]
    [other] = _FIELDS.keys() - {route}
    for name in request:
        if name not in known:
            hint = ""
            if name == _FIELDS[other][0]:
                hint = f" Did you mean {known[0]!r}, or the route {other}?"
            elif name == "deterministic":
                hint = " Actions are greedy unless 'explore' is true."
            return unknown_field(name, known, hint)
    return InputError(f"{known[0]}: expected what the env gave, received nothing.")
