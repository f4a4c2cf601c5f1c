"""What goes into the policy function, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.nests import Array, Nest
from policyserve.wire.splits import Split
from policyserve.wire.step_keys import StepKey
from policyserve.wire.tags import Tags


@dataclass(slots=True)
class Batch:
    """Checked inputs, a row an episode. A field that the policy does not read may be None."""

    observations: Nest
    size: int
    memory: Array | None = None
    prev_rewards: Array | None = None
    agents: Sequence[str] | None = None
    seeds: Array | None = None
    """One uint64 a row to explore with; None acts greedily."""
    include: tuple[str, ...] = ()
    keys: Sequence[StepKey | None] | None = None
    request_ids: Sequence[str] | None = None
    """These two are for the decision log. Only a server that keeps one fills in the IDs."""
    greedy_seeds: Array | None = None
    """For a policy that draws random numbers even when it does not explore."""
    splits: Sequence[Split | None] | None = None
    """For the decision log: at the rows for which an alias chose this policy."""
    tags: Sequence[Tags | None] | None = None
    prev_actions: Sequence[Nest] | None = None
    """For each row None, or as a batch of one what was done in place of the last action."""

    @property
    def kind(self) -> tuple[bool, bool, tuple[str, ...]]:
        """Batches of one kind can be joined."""
        return self.seeds is not None, self.greedy_seeds is not None, self.include

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        return batches[0] if len(batches) == 1 else batches[0]._join(batches)

    @classmethod
    def _join(cls, batches: Sequence["Batch"]) -> "Batch":
        def column(name: str) -> Any:
            parts = [getattr(batch, name) for batch in batches]
            if parts[0] is None:
                return None
            if name == "memory":  # concatenating structured arrays compares their dtypes, slowly
                return np.frombuffer(b"".join(p.tobytes() for p in parts), parts[0].dtype)
            if name in ("agents", "request_ids"):
                return [item for part in parts for item in part]
            return nests.concatenate(parts)

        def sparse(name: str) -> Any:
            if not any(getattr(batch, name) for batch in batches):
                return None
            return [it for batch in batches for it in getattr(batch, name) or [None] * batch.size]

        return cls(
            column("observations"),
            sum(batch.size for batch in batches),
            column("memory"),
            column("prev_rewards"),
            column("agents"),
            column("seeds"),
            batches[0].include,
            sparse("keys"),
            column("request_ids"),
            column("greedy_seeds"),
            sparse("splits"),
            sparse("tags"),
            sparse("prev_actions"),
        )


@dataclass(slots=True)
class PolicyOutput:
    actions: Nest
    """Ready for `env.step`."""
    module_actions: Nest
    """Before unsquashing or clipping, as RLlib records them."""
    memory: Array | None
    included: dict[str, Nest]
    own_actions: Nest = None
    """What `actions` were before the guards. None if there are none."""
    interventions: Array | None = None
    """For each row, a bit for each kind of guard that changed its action."""
    unfiltered: Nest = None
    """The observations as the filter got them, if there is one."""
