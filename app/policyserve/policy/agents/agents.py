"""A multi-agent policy as users hold it."""

from policyserve.policy.agents.team import Team
from policyserve.policy.agents.team_queries import read_steps
from policyserve.wire.fields import BaseAgents, Document
from policyserve.wire.steps import AgentsStep


class Agents(BaseAgents):
    """Every module that plays, from `policyserve.load_agents`. It holds no episode, and pickles."""

    def __init__(self, team: Team) -> None:
        self._team = team

    def _act_agents(self, arguments: Document) -> AgentsStep:
        step: AgentsStep = self._team(read_steps(self._team, [arguments])).actions[0]
        return step

    @property
    def version(self) -> str:
        """A hash of its modules' versions. With one module, it is that module's."""
        return self._team.version

    @property
    def stateful(self) -> bool:
        """Whether a module remembers its episode, or the mapping varies between episodes."""
        return self._team.stateful

    def __repr__(self) -> str:
        return f"<Agents {self.version}, modules {', '.join(self._team.functions)}>"
