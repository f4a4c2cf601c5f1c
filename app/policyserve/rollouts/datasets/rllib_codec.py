"""The packed form of RLlib's SingleAgentEpisode, which its offline reader takes.

It is written without RLlib, whose import would cost every worker seconds and hundreds of
megabytes. A test holds it to `SingleAgentEpisode.get_state()`.
"""

from typing import Any

import msgpack
import msgpack_numpy

from policyserve import nests
from policyserve.nests import Array, Nest, row_of

COLUMN = "item"


def encode_episode(
    *,
    episode_id: str,
    agent_id: str | None,
    module_id: str,
    observations: Nest,
    actions: Nest,
    rewards: Array,
    extras: dict[str, Nest],
    terminated: bool,
    truncated: bool,
    custom_data: dict[str, Any],
) -> bytes:
    length, alone = len(rewards), agent_id is None
    state = {
        "id_": episode_id if alone else f"{episode_id}-{agent_id}",
        "agent_id": agent_id,
        "module_id": None if alone else module_id,
        "multi_agent_episode_id": None if alone else episode_id,
        "observations": _buffer(_rows(observations)),
        "actions": _buffer(_rows(actions)),
        "rewards": _buffer(rewards.tolist()),
        "infos": _buffer([{}] * (length + 1)),
        "extra_model_outputs": {name: _buffer(_rows(v)) for name, v in extras.items()} or None,
        "is_terminated": terminated,
        "is_truncated": truncated,
        "t_started": 0,
        "t": length,
        "_observation_space": None,
        "_action_space": None,
        "_start_time": None,
        "_last_step_time": None,
        "custom_data": custom_data,
    }
    return msgpack.packb(state, default=msgpack_numpy.encode)  # type: ignore[no-any-return]


def _rows(nest: Nest) -> list[Any]:
    return [row_of(nest, row) for row in range(len(nests.leaves(nest)[0]))]


def _buffer(items: list[Any]) -> dict[str, Any]:
    """An InfiniteLookbackBuffer before `to_numpy()`, as RLlib's own recorder leaves it."""
    return {"data": items, "lookback": 0, "finalized": False, "space": None}
