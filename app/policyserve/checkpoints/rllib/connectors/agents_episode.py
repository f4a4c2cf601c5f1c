"""What a connector sees of a multi-agent episode: one agent, or all that observe at this step."""

from collections.abc import Iterator, Mapping
from functools import partialmethod
from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2

from policyserve import nests, spaces
from policyserve.checkpoints.rllib.connectors.episode_window import (
    Needs,
    Unavailable,
    WindowEpisode,
    called_from,
)

_OTHERS = "the other agents of its episode"


class OneAgent(Unavailable):
    """Serves RLlib's iterator over an episode's agents, and notes any other use."""

    def __init__(self, needs: Needs, episode: WindowEpisode) -> None:
        super().__init__(needs, _OTHERS)
        self._episode = episode

    def __getattr__(self, name: str) -> Any:
        if not called_from(ConnectorV2.__module__):
            self._needs.others = True
            self._refuse()
        only = {None: self._episode}
        return (lambda: only) if name == "get_agents_that_stepped" else only


class AllAgents:
    """RLlib counts back by env steps. That is each agent's own past only while all take part."""

    id_ = "episode"
    is_done = is_terminated = is_truncated = False

    def __init__(self, needs: Needs, episodes: dict[Any, WindowEpisode], everyone: int) -> None:
        self._needs, self._episodes = needs, episodes
        self._in_step = (
            len(episodes) == everyone and len({e.known_step for e in episodes.values()}) == 1
        )
        self.agent_episodes = _Present(self, episodes)

    def __getattr__(self, name: str) -> Any:
        self._needs.refuse(f"reads {name} of its multi-agent episode")

    def get_agents_that_stepped(self) -> list[Any]:
        return list(self._episodes)

    def module_for(self, agent_id: Any) -> Any:
        return self.agent_episodes[agent_id].module_id

    @property
    def agent_ids(self) -> set[Any]:
        return set(self.agent_episodes)

    @property
    def env_t(self) -> int:
        self.require_everyone()
        return next(iter(self._episodes.values())).t

    def __len__(self) -> int:
        return self.env_t

    def require_everyone(self) -> None:
        if not self._in_step:
            self._needs.refuse("reads earlier steps of agents that do not all act at every step")

    def _get(self, what: str, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        fill = options.pop("fill", None)
        if type(indices) is not int or options:
            self._needs.refuse(f"reads the {what} of all agents by more than one index and fill")
        if (what, indices) != ("observations", -1) or fill is not None:
            self.require_everyone()
        named = [agent_ids] if isinstance(agent_ids, str | int) else agent_ids or self._episodes
        return {
            agent: getattr(episode, f"get_{what}")(indices, fill=fill)
            for agent, episode in self._episodes.items()
            if agent in named
        }

    get_observations = partialmethod(_get, "observations")
    get_actions = partialmethod(_get, "actions")
    get_rewards = partialmethod(_get, "rewards")


class _Present(Mapping[Any, WindowEpisode]):
    def __init__(self, whole: AllAgents, episodes: dict[Any, WindowEpisode]) -> None:
        self._whole, self._episodes = whole, episodes

    def __getitem__(self, agent: Any) -> WindowEpisode:
        if agent not in self._episodes:
            self._whole.require_everyone()
        return self._episodes[agent]

    def __iter__(self) -> Iterator[Any]:
        self._whole.require_everyone()
        return iter(self._episodes)

    def __len__(self) -> int:
        return len(list(iter(self)))


def made_up_past(connector: Any, agent: Any) -> dict[str, Any]:
    """One item of each kind, for an agent that stands beside the one that is probed."""

    def example(by_agent: Any) -> Any:
        return nests.take(spaces.examples(spaces.adopted(by_agent[agent]), 1), 0)

    return {
        "current": example(connector.input_observation_space),
        "observations": example(connector.observation_space),
        "actions": example(connector.input_action_space),
        "rewards": 0.0,
    }
