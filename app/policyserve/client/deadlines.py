"""What a control loop does when the server is late."""

import base64
import math
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymnasium.spaces import Dict

from policyserve import nests
from policyserve.client.agents import AgentSpaces, by_name
from policyserve.client.sockets import DEADLINE
from policyserve.errors import InputError, UnavailableError
from policyserve.spaces import Space
from policyserve.wire.observations import read_observations
from policyserve.wire.packing import pack, unpack

FALLBACK = "fallback"
"""The `version` of a step that the fallback gave."""
_CARRIES = f"{FALLBACK}:"


def carrying(state: Any, action: Any) -> str:
    """The state of a fallback step, from which the next call gets its `prev_action`.

    For `act_agents`, `action` has the `prev_actions` and the `prev_rewards` that the state missed.
    """
    return _CARRIES + base64.b64encode(pack({"state": state, "action": action})).decode()


def carried(state: Any) -> tuple[Any, Any]:
    """The state for the server, and the fallback's action or None."""
    if isinstance(state, str) and state.startswith(_CARRIES):
        # What cannot be read goes on as it is, and the server says what is wrong with it.
        with suppress(ValueError, LookupError, TypeError, InputError):
            held = unpack(base64.b64decode(state.removeprefix(_CARRIES), validate=True))
            return held["state"], held["action"]
    return state, None


class Deadline:
    def __init__(
        self, seconds: Any, fallback: Any, action_space: Space, agents: AgentSpaces
    ) -> None:
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise InputError(
                "deadline: expected the seconds that the server has to answer, a positive number, "
                f"received {seconds!r}."
            )
        self._seconds, self._fallback, self._space = seconds, fallback, action_space
        self._agents = agents
        if fallback is not None and not callable(fallback):
            self._check()

    async def within(self, answer: Awaitable[dict[str, Any]]) -> dict[str, Any]:
        """Empty if the answer is late and there is a fallback."""
        earlier = DEADLINE.set(time.monotonic() + self._seconds)
        try:
            return await answer
        except UnavailableError:
            if self._fallback is None:
                raise
            return {}
        finally:
            DEADLINE.reset(earlier)

    def actions(self, observations: Sequence[Any]) -> Any:
        """The fallback's actions, stacked."""
        rule = self._fallback if callable(self._fallback) else lambda _: self._fallback
        return _stacked(self._space, [rule(observation) for observation in observations])

    def agents_actions(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        """The fallback's action for each of those agents."""
        if callable(self._fallback):
            chosen = by_name("fallback", self._fallback(observations))
        elif self._is_by_agent():
            chosen = by_name("fallback", self._fallback)
        else:
            chosen = dict.fromkeys(map(str, observations), self._fallback)
        actions = {}
        for key in observations:
            if (agent := str(key)) not in chosen:
                raise InputError(
                    f"fallback: expected an action for each agent, received none for {agent!r}."
                )
            read = partial(_stacked, chosen=[chosen[agent]], field=f"fallback[{agent!r}]")
            actions[key] = nests.row_of(
                self._agents.read(agent, "action_space", "fallback", read), 0
            )
        return actions

    def _check(self) -> None:
        """A wrong one must not wait for an outage to be noticed."""
        if self._is_by_agent():
            self.agents_actions(dict.fromkeys([*self._fallback, *self._agents.listed]))
            return
        for module in self._agents.modules.values():
            try:
                _stacked(module["action_space"], [self._fallback])
            except InputError as error:
                hint = " Or give a dict, with an action for each agent." * self._agents.takes_agents
                raise InputError(f"{error}{hint}") from None

    def _is_by_agent(self) -> bool:
        """And not one action of a Dict space."""
        if not (self._agents.takes_agents and isinstance(self._fallback, Mapping)):
            return False
        spaces = (module["action_space"] for module in self._agents.modules.values())
        names = set(map(str, self._fallback))
        return not any(isinstance(it, Dict) and set(map(str, it.keys())) == names for it in spaces)


def _stacked(space: Space, chosen: list[Any], field: str = "fallback") -> Any:
    try:
        stacked, count = read_observations(space, chosen)
    except InputError:
        count = 0
    if not count or not all(nests.take(stacked, row) in space for row in range(count)):
        raise InputError(f"{field}: expected an action in {space}, received {chosen[0]!r:.80}.")
    return stacked
