"""`episodes`: Parquet with a row an episode, as RLlib reads it under `input_read_episodes`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.datasets.rllib_codec import COLUMN, encode_episode
from policyserve.rollouts.datasets.trajectories import trajectories
from policyserve.rollouts.step_log import CHUNK_BYTES, StepLog

_SCHEMA = pa.schema([(COLUMN, pa.binary())], VERSION_STAMP)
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
            columns = trajectory.columns
            item = encode_episode(
                episode_id=f"{dataset_id}-{trajectory.index}",
                agent_id=trajectory.agent,
                module_id=module_id,
                observations=trajectory.observations,
                actions=columns["actions"],
                rewards=columns["rewards"],
                extras={name: columns[name] for name in _EXTRAS if name in columns},
                terminated=bool(columns["terminateds"][-1]),
                truncated=bool(columns["truncateds"][-1]),
                custom_data={"eps_id": trajectory.index, "seed": trajectory.seed},
            )
            held.append(item)
            size += len(item)
            del trajectory  # of an episode of images, each copy counts
        writer.write_table(pa.table([held], schema=_SCHEMA))
