"""A team as a server holds it: a PolicyFunction, so that it has the same queue and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyserve.policy.agents.team import Team, TeamQuery
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Turn


@dataclass(slots=True)
class TeamBatch(Batch):
    """One `act_agents` call, a row an agent."""

    query: TeamQuery | None = None

    @property
    def kind(self) -> Any:
        return id(self)  # agents may depend on each other, so two steps are never joined


@dataclass(slots=True)
class TeamOutput(PolicyOutput):
    """Its `actions` is the whole AgentsStep."""

    by_module: Sequence[PolicyOutput] = ()


class TeamFunction(PolicyFunction):
    """It is also its first module. `act` can use that only if there is no other."""

    def __init__(self, team: Team) -> None:
        first, *others = team.functions.values()
        vars(self).update(vars(first))
        self.team = team
        self.notes = list(dict.fromkeys(n for f in team.functions.values() for n in f.notes))
        if others:
            self.version, self.earlier_versions = team.version, team.earlier_versions
            self.needs_all_agents = (
                f"it is served with the other modules of its checkpoint, {list(team.functions)}, "
                "and no module_id picks one"
            )

    def __call__(self, batch: Batch, turn: Turn | None = None) -> PolicyOutput:
        if not (isinstance(batch, TeamBatch) and batch.query):
            return super().__call__(batch, turn)
        outputs = self.team.act(batch.query)
        whole = TeamOutput(
            self.team.step_of(batch.query, outputs), None, None, {}, by_module=outputs
        )
        if guarded := [it.interventions for it in outputs if it.interventions is not None]:
            whole.interventions = np.concatenate(guarded)
        return whole

    def drift(self, batch: Batch, output: PolicyOutput) -> int:
        if isinstance(batch, TeamBatch) and batch.query and isinstance(output, TeamOutput):
            by_module = zip(batch.query.acting, output.by_module, strict=True)
            return sum(function.drift(rows, its_own) for (function, rows), its_own in by_module)
        return super().drift(batch, output)
