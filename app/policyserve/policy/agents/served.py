"""A team as a server holds it: a PolicyFunction, so that it has the same queue and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve.policy.agents.team import Move, Team
from policyserve.policy.batch import Batch, Outcome
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Turn


@dataclass(slots=True)
class EnvStep(Batch):
    """One `act_agents` call, a row an agent."""

    move: Move | None = None

    @property
    def kind(self) -> Any:
        return id(self)  # agents may depend on each other, so two steps are never joined


@dataclass(slots=True)
class StepOutcome(Outcome):
    """Its `actions` is the whole AgentsStep."""

    shares: Sequence[Outcome] = ()


class TeamFunction(PolicyFunction):
    """It is also its first module. `act` can use that only if there is no other."""

    def __init__(self, team: Team) -> None:
        first, *others = team.functions.values()
        vars(self).update(vars(first))
        self.team = team
        self.notes = list(dict.fromkeys(n for f in team.functions.values() for n in f.notes))
        if others:
            self.version, self.former_version = team.version, None
            self.previous_version = team.previous_version
            self.needs_all_agents = (
                f"it is served with the other modules of its checkpoint, {list(team.functions)}, "
                "and no module_id picks one"
            )

    def __call__(self, batch: Batch, turn: Turn | None = None) -> Outcome:
        if not (isinstance(batch, EnvStep) and batch.move):
            return super().__call__(batch, turn)
        outcomes = self.team.act(batch.move)
        whole = StepOutcome(
            self.team.step_of(batch.move, outcomes), None, None, {}, shares=outcomes
        )
        if guarded := [it.interventions for it in outcomes if it.interventions is not None]:
            whole.interventions = np.concatenate(guarded)
        return whole

    def drift(self, batch: Batch, outcome: Outcome) -> int:
        if isinstance(batch, EnvStep) and batch.move and isinstance(outcome, StepOutcome):
            shares = zip(batch.move.acting, outcome.shares, strict=True)
            return sum(function.drift(rows, its_own) for (function, rows), its_own in shares)
        return super().drift(batch, outcome)
