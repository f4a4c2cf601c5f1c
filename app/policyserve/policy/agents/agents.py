"""A multi-agent policy as users hold it."""

from collections.abc import Collection, Mapping
from typing import Any

from policyserve.policy.agents.team import Team
from policyserve.wire.steps import OMITTED, AgentsStep, Omitted


class Agents:
    """Every module that plays, from `policyserve.load_agents`. It holds no episode, and pickles."""

    def __init__(self, team: Team) -> None:
        self._team = team

    def act_agents(
        self,
        observations: Mapping[Any, Any],
        *,
        state: str | Omitted | None = OMITTED,
        prev_rewards: Mapping[Any, float] | None = None,
        done: Collection[Any] = (),
        explore: bool = False,
        seed: int | None = None,
    ) -> AgentsStep:
        """The actions for one env step's observations, ready for `env.step`.

        Args:
            state: None starts an episode; after that, the last answer's `state`. Required if
                `stateful`.
            prev_rewards: The last step's rewards. Those of agents that wait for their turn are
                added up in the state.
            done: The agents whose observation is their last. They get no action.
            explore: Sample as in training. The default is RLlib's greedy action.
            seed: Fixes this step's draws, so vary it from step to step.
        """
        move = self._team.read(
            observations,
            state=state,
            prev_rewards=prev_rewards,
            done=done,
            explore=explore,
            seed=seed,
        )
        return self._team(move)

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
