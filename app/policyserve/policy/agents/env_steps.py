"""What goes into a team, and what comes out."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from policyserve.policy.agents.agent_states import AgentState
from policyserve.policy.agents.mapping import EpisodeId
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.wire.splits import Split
from policyserve.wire.step_keys import StepKey
from policyserve.wire.tags import Tags


@dataclass(slots=True)
class EnvStep:
    """One checked call of `act_agents`, but for its observations."""

    size: int
    """Its rows in a TeamBatch: one for each observation, and at least one."""
    acting: list[tuple[Any, str, str]]
    """Of each agent that gets an action: its ID as the caller wrote it, as text, and its module."""
    states: dict[str, AgentState]
    episode: EpisodeId | None
    """For the token, if an agent may join later."""
    seed: int | None = None
    key: StepKey | None = None
    split: Split | None = None
    tags: Tags | None = None
    prev_actions: dict[str, Any] | None = None


@dataclass(slots=True)
class TeamBatch(Batch):
    """Env steps, with their agents' rows by module. Those follow `steps` and their `acting`."""

    steps: list[EnvStep] = field(default_factory=list)
    acting: dict[str, Batch] = field(default_factory=dict)
    done: dict[str, Batch] = field(default_factory=dict)
    """Last observations, which only joint modules read."""
    joins: Hashable = None
    """Equal for those that can be joined. None where agents depend on each other."""

    @property
    def kind(self) -> Any:
        return id(self) if self.joins is None else (TeamBatch, self.joins)

    @classmethod
    def _join(cls, batches: Sequence[Any]) -> "TeamBatch":
        assert all(batch.joins is not None for batch in batches)
        by_module = defaultdict(list)
        for batch in batches:
            for module, rows in batch.acting.items():
                by_module[module].append(rows)
        return cls(
            None,
            sum(batch.size for batch in batches),
            request_ids=[its_id for batch in batches for its_id in batch.request_ids or ()],
            steps=[step for batch in batches for step in batch.steps],
            acting={module: Batch.join(parts) for module, parts in by_module.items()},
            joins=batches[0].joins,
        )


@dataclass(slots=True)
class TeamOutput(PolicyOutput):
    """For each row, `actions` has the AgentsStep of its env step."""

    by_module: dict[str, PolicyOutput] = field(default_factory=dict)
