"""What a team remembers of each agent between env steps, and the token that carries it."""

from dataclasses import dataclass
from typing import Any

from policyserve.errors import InputError
from policyserve.policy.state import tokens
from policyserve.wire.budgets import Budget
from policyserve.wire.packing import pack, unpack

_BUDGET = Budget(depth=4, values=2**18, loose_values=2**18, longest=2**16)


@dataclass(slots=True)
class Place:
    module: str
    memory: bytes | None = None
    """None until the agent has acted, and for a module that keeps no state."""
    reward: float = 0.0
    """Earned since its last action."""


def to_token(version: str, places: dict[str, Place]) -> str:
    rows = {agent: (p.module, p.memory, p.reward) for agent, p in places.items()}
    return tokens.encode(version, pack(rows))


def from_token(token: Any, version: str, sizes: dict[str, int]) -> dict[str, Place]:
    """`sizes` gives the bytes of each module's memory."""
    record = tokens.decode(token, version, None, "state")
    try:
        rows = unpack(record, budget=_BUDGET)  # a caller can forge a token
        places = {agent: Place(*row) for agent, row in rows.items()}
        if all(_fits(place, sizes[place.module]) for place in places.values()):
            return places
    except (AttributeError, InputError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "state: expected the state of the previous act_agents, received a token of another kind. "
        "Pass on the last answer's exactly as it came."
    )


def _fits(place: Place, size: int) -> bool:
    whole = place.memory is None or (isinstance(place.memory, bytes) and len(place.memory) == size)
    return whole and isinstance(place.reward, float)
