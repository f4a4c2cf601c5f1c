"""What a control loop does when the server is late."""

import math
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from policyserve import nests
from policyserve.client.sockets import DEADLINE
from policyserve.errors import InputError, UnavailableError
from policyserve.spaces import Space
from policyserve.wire.observations import read_observations

FALLBACK = "fallback"
"""The `version` of a step that the fallback gave."""


class Deadline:
    def __init__(self, seconds: Any, fallback: Any, action_space: Space) -> None:
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise InputError(
                "deadline: expected the seconds that the server has to answer, a positive number, "
                f"received {seconds!r}."
            )
        self._seconds, self._fallback, self._space = seconds, fallback, action_space
        if fallback is not None and not callable(fallback):
            self.actions([None])  # a wrong one must not wait for an outage to be noticed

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
        chosen = [rule(observation) for observation in observations]
        try:
            stacked, count = read_observations(self._space, chosen)
        except InputError:
            count = 0
        if not count or not all(nests.take(stacked, row) in self._space for row in range(count)):
            raise InputError(
                f"fallback: expected an action in {self._space}, received {chosen[0]!r:.80}."
            )
        return stacked
