"""What an episode remembers between steps: a fixed-size record, held by the caller."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from policyserve import nests
from policyserve.errors import ActionError
from policyserve.nests import Array, Nest
from policyserve.policy.graph.symbols import Symbol, join


class Lookback(NamedTuple):
    """How much of the episode's past a transform reads."""

    observations: int = 0
    actions: int = 0
    rewards: int = 0
    step: bool = False

    def covering(self, other: "Lookback") -> "Lookback":
        return Lookback(*(max(pair) for pair in zip(self, other, strict=True)))  # type: ignore[arg-type]


@dataclass(slots=True)
class History:
    """Each window is (rows, steps, ...), oldest first, with zeros before the episode's start.

    As in RLlib's episodes, a past observation is what the last transform left of it. A window is
    None when nothing reads it, and on the trial step that finds out what shape it has.
    """

    step: Array
    observations: Nest = None
    actions: Nest = None
    rewards: Array | None = None


class MemoryLayout:
    """Lays history and recurrent state out as one structured array, a record an episode.

    State tokens hold these bytes, so the order of the fields must never change.
    """

    def __init__(
        self,
        lookback: Lookback,
        observations: Nest,
        actions: Nest,
        network_state: Nest,
        given: Nest = None,
    ) -> None:
        """`observations` and `actions` are batches of examples; the state is one episode's.

        `given` is an example of the action that the env gets, if guards must remember the last.
        """
        self._lookback = lookback
        self._templates = {
            "observations": _empty_window(observations, lookback.observations),
            "actions": _empty_window(actions, lookback.actions),
            "rewards": _empty_window(np.zeros(1), lookback.rewards),
            "network": network_state or None,
            "given": None if given is None else nests.map_leaves(np.zeros_like, given),
        }
        self._fields: dict[str, list[str]] = {}
        initial = {"step": np.zeros((), np.int64)}
        for part, template in self._templates.items():
            leaves = [] if template is None else nests.leaves(template)
            self._fields[part] = [f"{part}.{i}" for i in range(len(leaves))]
            initial.update(zip(self._fields[part], leaves, strict=True))
        self.dtype = np.dtype(
            [(name, leaf.dtype.newbyteorder("<"), leaf.shape) for name, leaf in initial.items()]
        )
        self._initial = np.zeros(1, self.dtype)
        for name, leaf in initial.items():
            self._initial[name] = leaf
        self.initial_record = self._initial.tobytes()

    def initial(self, count: int) -> Array:
        return np.repeat(self._initial, count)

    def recall(self, memory: Array, prev_rewards: Array | None) -> tuple[History, Nest]:
        """The history up to this step, and the network's state."""
        step = memory["step"].copy()
        rewards = self._read(memory, "rewards")
        if rewards is not None:
            assert prev_rewards is not None
            rewards = _pushed(rewards, np.where(step > 0, prev_rewards, 0.0))
        past = self._read(memory, "observations"), self._read(memory, "actions")
        return History(step, *past, rewards), self._read(memory, "network")

    def remember(
        self, history: History, observations: Nest, actions: Nest, network_state: Nest
    ) -> Array:
        memory = np.empty(len(history.step), self.dtype)
        memory["step"] = history.step + 1
        parts = {"rewards": history.rewards, "network": network_state}
        if self._lookback.observations:
            parts["observations"] = nests.map_leaves(_pushed, history.observations, observations)
        if self._lookback.actions:
            parts["actions"] = nests.map_leaves(_pushed, history.actions, actions)
        for part, nest in parts.items():
            if self._fields[part]:
                for name, leaf in zip(self._fields[part], nests.leaves(nest), strict=True):
                    memory[name] = leaf
        return memory

    def replace_last_actions(self, memory: Array, actions: Nest) -> None:
        """Where the actions that were taken are not this policy's."""
        for name, leaf in zip(self._fields["actions"], nests.leaves(actions), strict=False):
            memory[name][:, -1] = leaf

    def last_actions(self, memory: Array) -> Nest:
        """The module's own, if it reads them."""
        return nests.map_leaves(lambda window: window[:, -1], self._read(memory, "actions"))

    def last_given(self, memory: Nest) -> tuple[Nest, Array]:
        """The action that the env last got, and how many it has had."""
        return self._read(memory, "given"), memory["step"]

    def keep_given(self, memory: Nest, actions: Nest) -> None:
        for name, leaf in zip(self._fields.get("given", ()), nests.leaves(actions), strict=False):
            memory[name] = leaf

    @property
    def sizes(self) -> list[int]:
        """How many numbers each field has. A graph's state is all of them in one row."""
        return [self._initial[name].size for name in self.dtype.names or ()]

    def recall_in_graph(self, state: Symbol, reward: Symbol | None) -> tuple[History, Nest, Nest]:
        """As `recall`, and the action that the env last got. A state of zeros is the start."""
        memory: dict[str, Any] = {}
        for name, run in zip(self.dtype.names or (), state.split(self.sizes), strict=True):
            initial = self._initial[name][0]
            memory[name] = replace(run.reshape(*initial.shape), dtype=initial.dtype)
            if initial.any():
                memory[name] = (memory["step"] > 0).where(memory[name], initial)
        observations, actions, rewards, network, given = (
            nests.rebuild(self._templates[part], [memory[name] for name in names])
            if names
            else None
            for part, names in self._fields.items()
        )
        if rewards is not None:
            rewards = _pushed_in_graph(rewards, (memory["step"] > 0).where(reward, 0))
        return History(memory["step"], observations, actions, rewards), network, given

    def remember_in_graph(
        self, history: History, observations: Nest, actions: Nest, network_state: Nest, given: Nest
    ) -> Symbol:
        parts = {"rewards": history.rewards, "network": network_state, "given": given}
        for part, latest in (("observations", observations), ("actions", actions)):
            if self._fields[part]:
                parts[part] = nests.map_leaves(_pushed_in_graph, getattr(history, part), latest)
        kept = [history.step + 1, *(parts[part] for part, names in self._fields.items() if names)]
        return join([leaf.flatten() for leaf in nests.leaves(kept)])

    def _read(self, memory: Array, part: str) -> Nest:
        if not self._fields[part]:
            return None
        # Copies are contiguous and aligned, which the packed record's views are not.
        leaves = [memory[name].copy() for name in self._fields[part]]
        return nests.rebuild(self._templates[part], leaves)


def records_of(memory: Array) -> Iterator[bytes]:
    """Each row's bytes. Slicing a structured array is slow."""
    whole, size = memory.tobytes(), memory.itemsize
    return (whole[start : start + size] for start in range(0, len(whole), size))


def _empty_window(examples: Nest, length: int) -> Nest:
    if not length:
        return None
    return nests.map_leaves(lambda leaf: np.zeros((length, *leaf.shape[1:]), leaf.dtype), examples)


def _pushed(window: Array, latest: Array) -> Array:
    if latest.shape[1:] != window.shape[2:] or not np.can_cast(latest.dtype, window.dtype):
        raise ActionError(
            f"A connector gave {latest.dtype} of shape {latest.shape[1:]} after giving "
            f"{window.dtype} of shape {window.shape[2:]}. Make its output's type and shape fixed."
        )
    return np.concatenate([window[:, 1:], latest[:, None]], axis=1)


def _pushed_in_graph(window: Symbol, latest: Symbol) -> Nest:
    latest = latest.reshape(1, *latest.shape)
    return join([window.part(1), latest]) if window.shape[0] > 1 else latest
