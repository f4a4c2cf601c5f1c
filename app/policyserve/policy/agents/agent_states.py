"""What a team remembers of each agent between env steps, and the token that carries it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from policyserve import nests
from policyserve.errors import InputError
from policyserve.nests import Nest
from policyserve.policy.agents.mapping import EpisodeId
from policyserve.policy.state import tokens
from policyserve.spaces import Space
from policyserve.wire.budgets import Budget
from policyserve.wire.outcomes import read_action
from policyserve.wire.packing import pack, unpack

_BUDGET = Budget(depth=4, values=2**18, loose_values=2**18, longest=2**16)
_ACTION_BUDGET = Budget(depth=32, values=2**18, loose_values=2**18, longest=2**16)
_EPISODE = 0
"""The key of the episode's ID. Those of agents are strings."""


@dataclass(slots=True)
class AgentState:
    module: str
    memory: bytes | None = None
    """None until the agent has acted, and for a module that keeps no state."""
    reward: float = 0.0
    """Earned since its last action."""
    prev_action: bytes | None = None
    """Packed: what was done in place of that action."""

    def keep_prev_action(self, action: Nest) -> None:
        self.prev_action = pack(nests.row_of(action, 0))

    def read_prev_action(self, space: Space) -> Nest:
        """As a batch of one row, or None."""
        if self.prev_action is None:
            return None
        return read_action(space, unpack(self.prev_action, budget=_ACTION_BUDGET), "state")

    def row(self) -> tuple[Any, ...]:
        """Earlier releases read only the first three."""
        row = self.module, self.memory, self.reward
        return row if self.prev_action is None else (*row, self.prev_action)


def to_token(version: str, states: dict[str, AgentState], episode: EpisodeId | None) -> str:
    """`episode` is kept where an agent may join later, and must then get the side that is left."""
    rows: dict[Any, Any] = {agent: state.row() for agent, state in states.items()}
    if episode is not None:
        rows[_EPISODE] = bytes.fromhex(episode)
    return tokens.encode(version, pack(rows))


def from_token(
    token: Any, versions: Sequence[str], sizes: dict[str, int]
) -> tuple[dict[str, AgentState], EpisodeId | None]:
    """`sizes` gives the bytes of each module's memory."""
    record = tokens.decode(token, versions, None, "state")
    try:
        rows = unpack(record, budget=_BUDGET)  # a caller can forge a token
        episode = rows.pop(_EPISODE, b"").hex()
        states = {agent: AgentState(*row) for agent, row in rows.items()}
        if all(_fits(state, sizes[state.module]) for state in states.values()):
            return states, EpisodeId(episode) if episode else None
    except (AttributeError, InputError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "state: expected the state of the previous act_agents, received a token of another kind. "
        "Pass on the last answer's exactly as it came."
    )


def _fits(state: AgentState, size: int) -> bool:
    whole = state.memory is None or (isinstance(state.memory, bytes) and len(state.memory) == size)
    return whole and isinstance(state.reward, float) and isinstance(state.prev_action, bytes | None)
