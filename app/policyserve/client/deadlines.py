"""What a control loop does when the server is late."""

import base64
import math
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

from policyserve import nests
from policyserve.client.sockets import DEADLINE
from policyserve.errors import InputError, UnavailableError
from policyserve.spaces import Space
from policyserve.wire.observations import read_observations
from policyserve.wire.packing import pack, unpack

FALLBACK = "fallback"
"""The `version` of a step that the fallback gave."""
_CARRIES = f"{FALLBACK}:"


def carrying(state: Any, action: Any) -> str:
    """The state of a fallback step, from which the next call gets its `prev_action`."""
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
