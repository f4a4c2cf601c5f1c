"""`minari`: a folder an episode, in Minari's Parquet layout.

Minari's own writer takes a local folder and one process, so only its metadata comes from Minari.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium.spaces import Discrete

from policyserve import nests, spaces
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.rollouts.datasets.arrow import flat_lists, to_arrow
from policyserve.rollouts.datasets.trajectories import trajectories
from policyserve.rollouts.players.lineup import PolicyActor
from policyserve.rollouts.step_log import StepLog
from policyserve.spaces import Space

DATASET_ID = "rollout-v0"
LONGEST_EPISODE = 2**17 - 1
"""Minari reads an episode as one Arrow batch, and Arrow cuts a batch at 2**17 rows."""


def check_minari_can_hold(multi_agent: bool, max_steps: int) -> None:
    if multi_agent:
        raise InputError("Minari has no multi-agent datasets. Use --format columns or episodes.")
    if max_steps > LONGEST_EPISODE:
        raise InputError(
            f"Minari cannot read an episode of over {LONGEST_EPISODE} steps. Lower --max-steps, "
            "or use --format columns."
        )


def write_minari(log: StepLog, folder: Path, actor: PolicyActor) -> None:
    for trajectory in trajectories(log):
        columns = trajectory.columns
        actions = nests.map_leaves(_padded, columns.get("actions_for_env", columns["actions"]))
        table = pa.table(
            {
                "observations": _encode(actor.observation_space, trajectory.observations),
                "actions": _encode(actor.action_space, actions),
                "rewards": _padded(columns["rewards"]),
                "terminations": _padded(columns["terminateds"]),
                "truncations": _padded(columns["truncateds"]),
            }
        )
        episode = folder / str(trajectory.index)
        episode.mkdir(parents=True)
        pq.write_table(table, episode / "part-0.parquet", len(table), compression="zstd")
        about = {"id": trajectory.index, "total_steps": len(table) - 1, "seed": trajectory.seed}
        (episode / "metadata.json").write_text(json.dumps(about))


def describe_for_minari(actor: PolicyActor) -> dict[str, Any]:
    """The dataset's metadata, less its totals."""
    import minari
    from minari.serialization import serialize_space

    return {
        "dataset_id": DATASET_ID,
        "minari_version": minari.__version__,
        "data_format": "parquet",
        "jpeg_encoding": False,
        "algorithm_name": actor.algorithm,
        "observation_space": serialize_space(actor.observation_space),
        "action_space": serialize_space(actor.action_space),
    }


def _encode(space: Space, nest: Nest) -> pa.Array:
    return to_arrow(_encode_leaf, spaces.structure(space), nest)


def _encode_leaf(space: Space, leaf: Array) -> pa.Array:
    leaf = leaf.astype(space.dtype, copy=False)
    return pa.array(leaf) if isinstance(space, Discrete) else flat_lists(leaf)


def _padded(leaf: Array) -> Array:
    """To the length of the observations."""
    return np.concatenate([leaf, np.zeros_like(leaf[:1])])
