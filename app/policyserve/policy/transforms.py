"""RLlib's connectors as vectorised steps around the network.

`name` and the dataclass fields of a transform are hashed into the policy's version. Each has a
NumPy form, and beside it a method that ends in `_in_graph` and does the same to Symbols.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, TypeGuard

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from policyserve import nests, spaces
from policyserve.errors import ActionError, UnsupportedError
from policyserve.nests import Array, Nest
from policyserve.policy.graph.symbols import Condition, Symbol, join
from policyserve.policy.networks.network import FIRST_STEP, GREEDY_SEEDS, STATE_IN
from policyserve.policy.state.memory import History, Lookback
from policyserve.spaces import Simplex, Space

OBSERVATIONS = "obs"


@dataclass(slots=True)
class Turn:
    """One step of a batch of episodes, filled in as it passes through the policy.

    RLlib keeps the episode's observation apart from the network's input. Most connectors rewrite
    the first; a frame stack writes the second, which later connectors then no longer affect.
    """

    observations: Nest
    size: int
    history: History | None
    agents: Sequence[str] | None
    seeds: Array | None
    state: Nest = None
    """The network's recurrent state."""
    greedy_seeds: Array | None = None
    inputs: dict[str, Nest] = field(default_factory=dict)
    outputs: dict[str, Nest] = field(default_factory=dict)
    module_actions: Nest = None
    actions: Nest = None
    """What `env.step` gets, where that is not `module_actions`."""
    unfiltered: Nest = None
    """The observations as the filter got them, if there is one."""

    def network_inputs(self) -> dict[str, Nest]:
        self.inputs.setdefault(OBSERVATIONS, self.observations)
        if self.state:
            self.inputs[STATE_IN] = self.state
        if self.greedy_seeds is not None:
            self.inputs[GREEDY_SEEDS] = self.greedy_seeds
        return self.inputs


@dataclass(slots=True)
class GraphTurn(Turn):
    """The same step while a graph is written, with Symbols in the place of arrays."""

    requirements: list[Condition] = field(default_factory=list)
    """A row that fails one of these gets no action, as where the NumPy form raises."""

    def rows_of(self, constant: Array) -> Symbol:
        first: Symbol = next(filter(None, nests.leaves(self.observations)))
        return first.rows_of(constant)


class Transform(ABC):
    name: ClassVar[str]
    joint = False
    """Whether it reads other agents. Then it takes a whole env step, by `apply_together`."""

    @abstractmethod
    def apply(self, turn: Turn) -> None: ...

    def apply_in_graph(self, turn: GraphTurn) -> None:
        raise UnsupportedError(f"A graph holds no code, so it cannot hold {self.describe()}.")

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def is_filter(self) -> bool:
        """Whether it holds the mean and deviation that training measured."""
        return False

    @property
    def lookback(self) -> Lookback:
        return Lookback()

    @property
    def agents(self) -> tuple[str, ...]:
        """The agents that this transform tells apart; empty if it treats all alike."""
        return ()

    @property
    def unsquashes_to(self) -> Space | None:
        """The space to whose bounds it stretches the module's actions, if it does."""
        return None

    def output_space(self, space: Space) -> Space:
        """The observation space that the next transform sees."""
        return space

    def settings(self) -> dict[str, Any]:
        return {"name": self.name} | {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]


class RowMap(Transform):
    """A transform of the observations, or of the actions, that needs nothing else."""

    on_actions: ClassVar[bool] = False

    @abstractmethod
    def convert(self, values: Nest) -> Nest: ...

    def apply(self, turn: Turn) -> None:
        if self.on_actions:
            turn.actions = self.convert(turn.module_actions)
        else:
            turn.observations = self.convert(turn.observations)

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return super().apply_in_graph(turn)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        if self.on_actions:
            turn.actions = self.convert_in_graph(turn.module_actions, turn)
        else:
            turn.observations = self.convert_in_graph(turn.observations, turn)


class Filter(RowMap):
    @property
    def is_filter(self) -> bool:
        return True

    def apply(self, turn: Turn) -> None:
        turn.unfiltered, turn.observations = turn.observations, self.convert(turn.observations)


@dataclass(frozen=True, eq=False)
class Normalize(Filter):
    name = "normalize"
    mean: Array
    scale: Array
    clip: float | None

    def convert(self, values: Array) -> Array:
        normalized = (values - self.mean) / self.scale
        if self.clip:
            normalized = normalized.clip(-self.clip, self.clip)
        return np.asarray(normalized, values.dtype)  # RLlib casts back, even to integers

    def convert_in_graph(self, values: Symbol, turn: GraphTurn) -> Symbol:
        # Where the mean dwarfs the deviation, what float32 drops of the mean matters.
        rounded = np.asarray(self.mean, values.held_as)
        centred, rest = values - rounded.astype(float), self.mean - rounded
        if (np.abs(rest) > 1e-7 * self.scale).any():
            centred -= rest
        normalized = centred / self.scale
        if self.clip:
            normalized = normalized.clip(-self.clip, self.clip)
        return normalized.astype(values.dtype)

    def describe(self) -> str:
        clip = f", clipped to ±{self.clip:g}" if self.clip else ""
        return f"normalize with the trained mean and deviation{clip}"


@dataclass(frozen=True, eq=False)
class NormalizeParts(Filter):
    """A filter on a Dict or Tuple: one for each part in sorted key order, None if discrete."""

    name = "normalize_parts"
    parts: tuple[Normalize | None, ...]

    def convert(self, values: Nest) -> Nest:
        pairs = zip(self.parts, nests.leaves(values), strict=True)
        return nests.rebuild(values, [part.convert(leaf) if part else leaf for part, leaf in pairs])

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        pairs = zip(self.parts, nests.leaves(values), strict=True)
        leaves = [part.convert_in_graph(leaf, turn) if part else leaf for part, leaf in pairs]
        return nests.rebuild(values, leaves)

    def describe(self) -> str:
        return "normalize each Box with its trained mean and deviation"


@dataclass(frozen=True, eq=False)
class Flatten(RowMap):
    """Joins all parts in sorted key order, with discrete ones as one-hot vectors."""

    name = "flatten"
    space: Space
    drop: tuple[str, ...] = ()

    def convert(self, values: Nest) -> Array:
        leaves = nests.leaves(self._kept(values))
        columns = []
        for leaf, part in zip(leaves, self._parts, strict=True):
            leaf = leaf.reshape(len(leaf), -1)
            if sizes := _choices(part):
                columns += [one_hot(leaf[:, i], size) for i, size in enumerate(sizes)]
            else:
                columns.append(leaf)
        return np.concatenate(columns, axis=1, dtype=np.float32, casting="unsafe")

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Symbol:
        columns = []
        for leaf, part in zip(nests.leaves(self._kept(values)), self._parts, strict=True):
            sizes = _choices(part)
            columns.append(one_hots_in_graph(leaf, sizes, turn) if sizes else leaf.flatten())
        return join(columns).astype(np.float32)

    def describe(self) -> str:
        without = f", without {', '.join(self.drop)}" if self.drop else ""
        return f"flatten in sorted key order, discrete parts one-hot{without}"

    def output_space(self, space: Space) -> Space:
        size = sum(sum(_choices(part)) or int(np.prod(part.shape or ())) for part in self._parts)
        return Box(-np.inf, np.inf, (size,), np.float32)

    @cached_property
    def _parts(self) -> list[Space]:
        return nests.leaves(self._kept(spaces.structure(self.space)))

    def _kept(self, nest: Nest) -> Nest:
        if self.drop and isinstance(nest, dict):
            return {key: part for key, part in nest.items() if key not in self.drop}
        return nest


@dataclass(frozen=True, eq=False)
class StackFrames(Transform):
    name = "stack_frames"
    count: int

    @property
    def lookback(self) -> Lookback:
        return Lookback(observations=self.count - 1)

    def apply(self, turn: Turn) -> None:
        latest, past = turn.observations, turn.history.observations if turn.history else None
        frames = [
            np.zeros_like(latest) if past is None else past[:, -age]
            for age in range(self.count - 1, 0, -1)
        ]
        turn.inputs[OBSERVATIONS] = np.concatenate([*frames, latest], axis=-1)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        assert turn.history is not None
        frames = [turn.history.observations.take(-age) for age in range(self.count - 1, 0, -1)]
        turn.inputs[OBSERVATIONS] = join([*frames, turn.observations], axis=-1)

    def describe(self) -> str:
        return f"stack the last {self.count} frames, zeros before the start"

    def output_space(self, space: Space) -> Space:
        if not isinstance(space, Box):
            return space
        low, high = (np.repeat(bound, self.count, axis=-1) for bound in (space.low, space.high))
        return Box(low, high, dtype=low.dtype.type)


@dataclass(frozen=True, eq=False)
class AddPrevious(Transform):
    """Puts the last actions and rewards beside the observation, under RLlib's keys."""

    name = "add_previous"
    action_space: Space
    actions: int
    rewards: int

    @property
    def lookback(self) -> Lookback:
        return Lookback(actions=self.actions, rewards=self.rewards)

    def apply(self, turn: Turn) -> None:
        extended = {"_orig_obs": turn.observations}
        if self.actions:
            extended["prev_n_actions"] = self._previous_actions(turn)
        if self.rewards:
            past = turn.history.rewards if turn.history else None
            extended["prev_n_rewards"] = (
                np.zeros((turn.size, self.rewards)) if past is None else past[:, -self.rewards :]
            )
        turn.observations = extended

    def apply_in_graph(self, turn: GraphTurn) -> None:
        history: Any = turn.history
        extended = {"_orig_obs": turn.observations}
        if self.actions:
            past = history.actions.part(-self.actions)
            if isinstance(self.action_space, Discrete):
                happened = history.step >= np.arange(self.actions, 0, -1).repeat(self._width)
                past = happened.where(
                    one_hots_in_graph(past, [self._width] * self.actions, turn), 0
                )
            extended["prev_n_actions"] = past.flatten().astype(np.float32)
        if self.rewards:
            extended["prev_n_rewards"] = history.rewards.part(-self.rewards)
        turn.observations = extended

    def describe(self) -> str:
        return f"add the previous {self.actions} action(s) and {self.rewards} reward(s)"

    def output_space(self, space: Space) -> Space:
        parts = {"_orig_obs": space}
        if self.actions:
            parts["prev_n_actions"] = Box(0, 1, (self.actions * self._width,), np.float32)
        if self.rewards:
            parts["prev_n_rewards"] = Box(-np.inf, np.inf, (self.rewards,), np.float32)
        return Dict(parts)

    @property
    def size(self) -> int:
        """How many numbers it adds."""
        return self.actions * self._width + self.rewards

    @property
    def _width(self) -> int:
        return sum(_choices(self.action_space)) or int(np.prod(self.action_space.shape or ()))

    def _previous_actions(self, turn: Turn) -> Array:
        if turn.history is None or turn.history.actions is None:
            return np.zeros((turn.size, self.actions * self._width), np.float32)
        past = turn.history.actions[:, -self.actions :]
        if isinstance(self.action_space, Discrete):
            # Before the start RLlib gives all zeros, which is not the one-hot of action 0.
            happened = np.arange(self.actions, 0, -1) <= turn.history.step[:, None]
            past = one_hot(past, self._width) * happened[..., None]
        return np.asarray(past.reshape(turn.size, -1), np.float32)


@dataclass(frozen=True, eq=False)
class FixInput(Transform):
    """Hands the network the observation as it is now, whatever later transforms do to it."""

    name = "fix_input"

    def apply(self, turn: Turn) -> None:
        turn.inputs.setdefault(OBSERVATIONS, turn.observations)

    apply_in_graph = apply

    def describe(self) -> str:
        return "take the observation as the network's input"


@dataclass(frozen=True, eq=False)
class MarkFirstStep(Transform):
    """DreamerV3's world model starts anew where it sees this."""

    name = "mark_first_step"

    @property
    def lookback(self) -> Lookback:
        return Lookback(step=True)

    def apply(self, turn: Turn) -> None:
        assert turn.history is not None
        turn.inputs[FIRST_STEP] = (turn.history.step == 0).astype(np.float32)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        history: Any = turn.history
        turn.inputs[FIRST_STEP] = history.step.equals(0).numbers()

    def describe(self) -> str:
        return "mark the episode's first step"


@dataclass(frozen=True, eq=False)
class _BoxActionMap(RowMap):
    on_actions = True
    space: Space

    @abstractmethod
    def _convert_box(self, values: Any, box: Box) -> Any:
        """Of an array or a Symbol."""

    def convert(self, values: Nest) -> Nest:
        if is_scaled(self.space):
            return self._convert_box(values, self.space)
        return nests.map_leaves(
            lambda leaf, part: self._convert_box(leaf, part) if is_scaled(part) else leaf,
            values,
            spaces.structure(self.space),
        )

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return self.convert(values)


@dataclass(frozen=True, eq=False)
class Unsquash(_BoxActionMap):
    name = "unsquash"

    @property
    def unsquashes_to(self) -> Space:
        return self.space

    def _convert_box(self, values: Any, box: Box) -> Any:
        if not (nests.all_true(box.bounded_below) and nests.all_true(box.bounded_above)):
            return values
        if box.low.dtype.kind in "iu":
            return box.low + values
        if box.dtype not in (np.float32, np.float64):
            return values
        stretched = box.low + (values + 1.0) * (box.high - box.low) / 2.0
        return stretched.clip(box.low, box.high)

    def describe(self) -> str:
        return "unsquash actions from [-1, 1] to their bounds, and clip there"


@dataclass(frozen=True, eq=False)
class Clip(_BoxActionMap):
    name = "clip"

    def _convert_box(self, values: Any, box: Box) -> Any:
        return values.clip(box.low, box.high)

    def describe(self) -> str:
        return "clip actions to their bounds"


@dataclass(frozen=True, eq=False)
class PerAgent(Transform):
    """For agents that share a network but have their own statistics or action bounds."""

    name = "per_agent"
    by_agent: dict[str, RowMap]

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self.by_agent)

    @property
    def is_filter(self) -> bool:
        return self._first.is_filter

    def apply(self, turn: Turn) -> None:
        assert turn.agents is not None
        on_actions = self._first.on_actions
        values = turn.module_actions if on_actions else turn.observations
        if self.is_filter:
            turn.unfiltered = values
        agents = np.array(turn.agents)
        groups = {agent: np.flatnonzero(agents == agent) for agent in dict.fromkeys(turn.agents)}
        parts = [self.by_agent[a].convert(nests.take(values, rows)) for a, rows in groups.items()]
        order = np.argsort(np.concatenate(list(groups.values())))
        converted = nests.take(nests.concatenate(parts), order)
        setattr(turn, "actions" if on_actions else "observations", converted)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        assert turn.agents is not None
        self.by_agent[turn.agents[0]].apply_in_graph(turn)

    def describe(self) -> str:
        return f"{self._first.describe()}, for each of {', '.join(self.by_agent)}"

    def output_space(self, space: Space) -> Space:
        return self._first.output_space(space)

    @property
    def _first(self) -> RowMap:
        return next(iter(self.by_agent.values()))


def is_scaled(space: Space) -> TypeGuard[Box]:
    """Whether RLlib unsquashes or clips the actions of this simple space."""
    return isinstance(space, Box) and not isinstance(space, Simplex)


def one_hot(indices: Array, size: int) -> Array:
    """A negative index counts from the end, as it does in RLlib."""
    if indices.max() >= size or indices.min() < -size:
        raise ActionError(f"RLlib cannot one-hot encode {indices.max()} among {size} choices.")
    return np.asarray(indices[..., None] % size == np.arange(size), np.float32)


def one_hots_in_graph(indices: Symbol, sizes: list[int], turn: GraphTurn) -> Symbol:
    """`one_hot` of each of a row's numbers, joined."""
    indices, counts = indices.flatten(), np.array(sizes)
    turn.requirements.append(indices.within(-counts, counts - 1))
    indices = (indices < 0).where(indices + counts, indices)
    if len(sizes) > 1:
        indices = indices.take(np.arange(len(sizes)).repeat(sizes))
    return indices.equals(np.concatenate([np.arange(size) for size in sizes])).numbers()


def _choices(space: Space) -> list[int]:
    if isinstance(space, Discrete):
        return [int(space.n)]
    return space.nvec.ravel().tolist() if isinstance(space, MultiDiscrete) else []
