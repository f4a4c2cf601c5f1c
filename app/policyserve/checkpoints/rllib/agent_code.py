"""A multi-agent checkpoint's `policy_mapping_fn`, which is the user's code."""

import zlib
from types import SimpleNamespace
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from policyserve.checkpoints.rllib.process_state import hushed
from policyserve.checkpoints.rllib.saved import SavedCode
from policyserve.checkpoints.rllib.unpickling import require_present, unpickle
from policyserve.errors import CheckpointError, summarize

_EPISODES_KEPT = 4096


class SavedMapping:
    """An AgentMapping that pickles."""

    def __init__(self, saved: SavedCode, old_stack: bool = False) -> None:
        self._saved, self._old_stack = saved, old_stack
        with hushed():
            self._function = unpickle(saved)
        require_present(self._function)
        self._drawn: dict[str, tuple[dict[Any, Any], set[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._saved, self._old_stack)

    def __call__(self, agent: Any, episode_id: str) -> str:
        try:
            if self._old_stack:
                episode = SimpleNamespace(episode_id=zlib.crc32(episode_id.encode()))
                return str(self._function(agent, episode, worker=None))
            return self._ask(agent, episode_id)
        except Exception as error:
            raise CheckpointError(
                f"The policy_mapping_fn failed for the agent {agent!r} ({summarize(error)}). "
                "Name the modules with --agent AGENT=MODULE."
            ) from error

    def _ask(self, agent: Any, episode_id: str) -> str:
        """A mapping may draw the sides for its first agent, and keep them in `custom_data`."""
        episode = MultiAgentEpisode(id_=episode_id)
        data, asked = self._drawn.pop(episode_id, ({}, set()))
        if agent in asked:  # the episode is played anew
            data, asked = {}, set()
        episode.custom_data.update(data)
        module = str(self._function(agent, episode))
        if episode.custom_data:
            self._drawn[episode_id] = episode.custom_data, asked | {agent}
            if len(self._drawn) > _EPISODES_KEPT:
                self._drawn.pop(next(iter(self._drawn)), None)
        return module
