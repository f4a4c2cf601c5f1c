"""`episodes`: Parquet with a row an episode, as RLlib reads it under `input_read_episodes`.

It is written without RLlib, whose import would cost every worker seconds and hundreds of
megabytes. A test holds each row to `SingleAgentEpisode.get_state()`.
"""

from pathlib import Path
from typing import Any

import msgpack
import msgpack_numpy
import pyarrow as pa
import pyarrow.parquet as pq

from policyserve import nests
from policyserve.nests import Nest, row_of
from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.datasets.trajectories import Trajectory, trajectories
from policyserve.rollouts.step_log import CHUNK_BYTES, StepLog

_SCHEMA = pa.schema([("item", pa.binary())], VERSION_STAMP)
_EXTRAS = ("action_logp", "actions_for_env", "action_probabilities", "q_values")


def write_episodes(log: StepLog, path: Path, module_id: str, dataset_id: str) -> None:
    """RLlib drops episodes whose ID it has seen, so `dataset_id` sets datasets apart."""
    held: list[bytes] = []
    size = 0
    with pq.ParquetWriter(
        path, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
    ) as writer:
        for trajectory in trajectories(log):
            if size >= CHUNK_BYTES:
                writer.write_table(pa.table([held], schema=_SCHEMA))
                held, size = [], 0
            held.append(_packed(trajectory, module_id, f"{dataset_id}-{trajectory.index}"))
            size += len(held[-1])
            del trajectory  # of an episode of images, each copy counts
        writer.write_table(pa.table([held], schema=_SCHEMA))


def _packed(trajectory: Trajectory, module_id: str, episode_id: str) -> bytes:
    columns, agent_id = trajectory.columns, trajectory.agent
    length, alone = len(columns["rewards"]), agent_id is None
    extras = {name: _buffer(_rows(columns[name])) for name in _EXTRAS if name in columns}
    state = {
        "id_": episode_id if alone else f"{episode_id}-{agent_id}",
        "agent_id": agent_id,
        "module_id": None if alone else module_id,
        "multi_agent_episode_id": None if alone else episode_id,
        "observations": _buffer(_rows(trajectory.observations)),
        "actions": _buffer(_rows(columns["actions"])),
        "rewards": _buffer(columns["rewards"].tolist()),
        "infos": _buffer([{}] * (length + 1)),
        "extra_model_outputs": extras or None,
        "is_terminated": bool(columns["terminateds"][-1]),
        "is_truncated": bool(columns["truncateds"][-1]),
        "t_started": 0,
        "t": length,
        "_observation_space": None,
        "_action_space": None,
        "_start_time": None,
        "_last_step_time": None,
        "custom_data": {"eps_id": trajectory.index, "seed": trajectory.seed},
    }
    return msgpack.packb(state, default=msgpack_numpy.encode)  # type: ignore[no-any-return]


def _rows(nest: Nest) -> list[Any]:
    return [row_of(nest, row) for row in range(len(nests.leaves(nest)[0]))]


def _buffer(items: list[Any]) -> dict[str, Any]:
    """An InfiniteLookbackBuffer before `to_numpy()`, as RLlib's own recorder leaves it."""
    return {"data": items, "lookback": 0, "finalized": False, "space": None}
