"""What the two API stacks have in common: a run is read, restored and played."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..envs.callbacks import Callbacks
from ..envs.recorder import EnvRecorder
from ..failures import Refusal

UNRESTORED = -24576.0
"""RLlib skips weights that it does not find, so all get this value before it restores them."""
_WORKERS = ("num_env_runners", "num_rollout_workers", "num_workers")
_VECTORS = ("num_envs_per_env_runner", "num_envs_per_worker")
_MAPPING_TRIALS = 200
_KEPT_CALLS = 150


class Run(ABC):
    format: str
    algorithm: str
    module_ids: list[str]
    """Those whose weights were saved."""
    multi_agent: bool
    env: Any
    env_config: Any
    mapping: Callable[..., Any] | None
    sums_rewards: bool
    has_vector_index: bool
    calls: dict[str, Calls]
    settings: dict[str, Any]
    """Those of its config."""
    env_was_named = False
    callbacks: Callbacks | None = None
    """Set to have the checkpoint's own run."""

    @abstractmethod
    def saved_spaces(self) -> dict[Any, tuple[Any, Any]]:
        """By agent, for when there is no env."""

    def learn_from(self, env: Any) -> None:  # noqa: B027
        """Learn from the env what the checkpoint does not tell."""

    @abstractmethod
    def restore(self, env: Any, recorder: EnvRecorder, *, spaces_only: bool) -> None: ...

    @abstractmethod
    def sample(self) -> None:
        """Play at least one greedy episode."""

    @abstractmethod
    def returns(self) -> list[float]:
        """What RLlib reports of the last sample's episodes, if it adds up raw rewards."""

    def sub_envs(self) -> list[dict[str, int]]:
        """What the EnvContext of each one that sampled in training said."""
        workers, vectors = (
            next((self.settings[name] for name in names if name in self.settings), None) or 0
            for names in (_WORKERS, _VECTORS)
        )
        vectors = vectors if self.has_vector_index else 1
        return [
            {"worker_index": worker, "vector_index": vector, "num_workers": workers}
            for worker in (range(1, workers + 1) if workers else [0])
            for vector in range(vectors or 1)
        ]

    @abstractmethod
    def agents_of(self, module_id: str | None) -> dict[Any, Any]:
        """The observation spaces of agents that the module can act for, or of all known agents."""

    def modules_of(self, agent: Any) -> set[str]:
        """Every module that the mapping gives the agent. Empty if it needs a real episode."""
        ids = np.random.RandomState(0).randint(2**31, size=_MAPPING_TRIALS).tolist()
        episodes = [SimpleNamespace(id_=f"{n:032x}", episode_id=n) for n in ids]
        mapping: Any = self.mapping
        calls: list[Callable[[Any], str]] = [
            lambda episode: mapping(agent, episode, worker=None),
            lambda episode: mapping(agent, episode),
            lambda _: mapping(agent),
        ]
        for call in calls:
            try:
                return {call(episode) for episode in episodes}
            except Exception:
                continue
        return set()


class Calls:
    """Some of a network's calls, spread over all of them. The first is of an episode's start."""

    def __init__(self) -> None:
        self.kept: list[tuple[Any, Any]] = []
        self._seen, self._every = 0, 1

    def wanted(self) -> bool:
        self._seen += 1
        if len(self.kept) >= 2 * _KEPT_CALLS:
            self.kept, self._every = self.kept[::2], self._every * 2
        return (self._seen - 1) % self._every == 0


def unrestored(module_id: str) -> Refusal:
    return Refusal(
        f"the saved weights of {module_id} do not cover the network that its config "
        "builds. Check the config, and that your model's code is as it was in training"
    )


def freeze(observation_filter: Any) -> None:
    """A filter goes on learning from whatever it is shown, greedy or not."""
    cls = type(observation_filter)

    def call(self: Any, x: Any, update: bool = False) -> Any:
        return cls.__call__(self, x, update=False)

    observation_filter.__class__ = type(
        cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__}
    )
