"""Whole episodes, one at a time, for the formats whose unit is an episode."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from policyserve import nests
from policyserve.nests import Nest
from policyserve.rollouts.step_log import StepLog, joined, same_trajectory


@dataclass(frozen=True)
class Trajectory:
    """One agent's part in one episode."""

    index: int
    seed: int | None
    """Episodes from a decision log have none."""
    agent: str | None
    observations: Nest
    """One more than there are steps."""
    columns: dict[str, Nest]


def trajectories(log: StepLog) -> Iterator[Trajectory]:
    for _, pieces in groupby(log.pieces(), same_trajectory):
        records = joined(list(pieces))
        columns, agents = log.columns(records), log.agents_of(records[:1])
        del records  # of an episode of images, each copy counts
        final = nests.take(columns.pop("new_obs"), slice(-1, None))
        observations = nests.concatenate([columns.pop("obs"), final])
        index, seed = (
            int(columns["eps_id"][0]),
            int(columns["seed"][0]) if "seed" in columns else None,
        )
        yield Trajectory(index, seed, agents[0] if agents else None, observations, columns)
