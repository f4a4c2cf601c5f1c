"""Notice requests that name an agent which another module of the checkpoint plays."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from starlette.types import Scope

from policyserve.api import problems

_LOG_PERIOD_S = 60


class WrongAgentWatch:
    """They are answered, since playing another side may be meant. Each agent logs once a minute."""

    def __init__(self, other_agents: Iterable[str], count: Callable[[int], None]) -> None:
        self._logged_at = dict.fromkeys(other_agents, -math.inf)
        self._count = count

    def __call__(self, request: dict[Any, Any], scope: Scope) -> None:
        """`request` has passed its checks."""
        named = request.get("agent_ids")
        if named is None:
            named = [request.get("agent_id")]
        for agent, rows in Counter(str(it) for it in named if it is not None).items():
            if agent in self._logged_at:
                self._count(rows)
                if monotonic() - self._logged_at[agent] > _LOG_PERIOD_S:
                    self._logged_at[agent] = monotonic()
                    problems.warn("wrong_agent", scope, agent_id=agent)
