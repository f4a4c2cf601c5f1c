"""A team as a server holds it: a PolicyFunction, so that it has the same queue and limits."""

from policyserve.policy.agents.env_steps import TeamBatch, TeamOutput
from policyserve.policy.agents.team import Team
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.transforms import Turn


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
        return self.team(batch) if isinstance(batch, TeamBatch) else super().__call__(batch, turn)

    def drift(self, batch: Batch, output: PolicyOutput) -> int:
        if isinstance(batch, TeamBatch) and isinstance(output, TeamOutput):
            return sum(
                self.team.functions[module].drift(rows, output.by_module[module])
                for module, rows in batch.acting.items()
            )
        return super().drift(batch, output)
