"""An RLlib episode that holds only its latest steps, and notices every read beyond them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

UNKNOWN_STEP = 10**6
"""Stands in for the step of a stateless policy, so that index 0 lies outside the window."""


class OutOfReach(Exception):
    """Not an IndexError, which RLlib would answer with padding."""


@dataclass
class Needs:
    """What a connector read. `refused` is kept in case the connector swallows the exception."""

    depth: dict[str, int] = field(default_factory=dict)
    step: bool = False
    agent: bool = False
    others: bool = False
    refused: str | None = None

    def refuse(self, what: str) -> NoReturn:
        self.refused = self.refused or what
        raise OutOfReach(what)


class Unavailable:
    """Refuses any use of something that does not travel with a request."""

    def __init__(self, needs: Needs, what: str) -> None:
        self._needs, self._what = needs, what

    def _refuse(self, *_: Any) -> NoReturn:
        self._needs.refuse(f"reads {self._what}")

    __getattr__ = __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = _refuse


class Window(list[Any]):
    """Looks like a list of `length` items. Holds the last few, of which `free` cost no memory."""

    def __init__(self, needs: Needs, what: str, latest: list[Any], length: int, free: int) -> None:
        super().__init__()
        self.latest, self._length = latest, length
        self._needs, self._what, self._free = needs, what, free

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def copy(self) -> list[Any]:
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        positions = range(self._length)[index]
        if isinstance(positions, range):
            return [self.latest[self._slot(position)] for position in positions]
        return self.latest[self._slot(positions)]

    def __setitem__(self, index: Any, value: Any) -> None:
        positions = range(self._length)[index]
        if isinstance(positions, range) and len(positions) == 1:
            positions, value = positions[0], value[0]
        if positions != self._length - 1 or self._what == "actions":
            self._needs.refuse(f"rewrites past {self._what}")
        self.latest[self._slot(positions)] = value

    def _slot(self, position: int) -> int:
        age = self._length - position
        if age > len(self.latest):
            self._needs.refuse(f"reads more than the last {len(self.latest)} {self._what}")
        depth = self._needs.depth
        depth[self._what] = max(depth.get(self._what, 0), age - self._free)
        return -age


class _Buffer(InfiniteLookbackBuffer):
    def __init__(self, episode: "WindowEpisode", window: Window, space: Any) -> None:
        super().__init__(window, 0, space)
        self._episode = episode

    def __len__(self) -> int:
        if not called_from(InfiniteLookbackBuffer.__module__):
            _ = self._episode.t
        return int(super().__len__())


class WindowEpisode(SingleAgentEpisode):
    def __init__(
        self,
        needs: Needs,
        windows: dict[str, Window],
        step: int | None,
        spaces: tuple[Any, Any],
        agent: Any,
        agent_is_known: bool,
        module_id: str | None,
    ) -> None:
        # The base class's __init__ would measure and validate the buffers, which counts as a read.
        self._needs, self._step = needs, step
        self._agent, self._agent_is_known = agent, agent_is_known
        self.id_, self.module_id, self.t_started = "episode", module_id, 0
        self.multi_agent_episode_id = None if agent is None else self.id_
        self.is_terminated = self.is_truncated = False
        self._observation_space, self._action_space = spaces
        self.observations = _Buffer(self, windows["observations"], spaces[0])
        self.actions = _Buffer(self, windows["actions"], spaces[1])
        self.rewards = _Buffer(self, windows["rewards"], None)
        self.infos = Unavailable(needs, "the env's infos")
        self.extra_model_outputs = Unavailable(needs, "the module's earlier outputs")
        self._custom_data = Unavailable(needs, "episode.custom_data")

    @property
    def t(self) -> int:
        self._needs.step = True
        if self._step is None:
            self._needs.refuse("reads the step number, which it did not when it was probed")
        return self._step

    @property
    def known_step(self) -> int | None:
        """Not a read by the connector."""
        return self._step

    @property
    def is_reset(self) -> bool:
        return True

    @property
    def agent_id(self) -> Any:
        # RLlib's helpers read it only to file items in the batch.
        if self._agent is not None and not called_from(ConnectorV2.__module__):
            self._needs.agent = True
            if not self._agent_is_known:
                self._needs.refuse("reads the agent's ID, which it did not when it was probed")
        return self._agent


def called_from(module: str) -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__") == module)
