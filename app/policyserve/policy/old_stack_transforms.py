"""Transforms that only RLlib's old API stack, or its first RLModules, have."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.nests import Array, Nest
from policyserve.policy.graph.symbols import Symbol, join
from policyserve.policy.state.memory import History, Lookback
from policyserve.policy.transforms import (
    OBSERVATIONS,
    Clip,
    Flatten,
    GraphTurn,
    Normalize,
    RowMap,
    Transform,
    Turn,
    Unsquash,
)
from policyserve.spaces import Space

PREVIOUS_ACTION = "prev_actions"
PREVIOUS_REWARD = "prev_rewards"


@dataclass(frozen=True, eq=False)
class Reorder(RowMap):
    name = "reorder"
    columns: Array

    def convert(self, values: Array) -> Array:
        return values[:, self.columns]

    def convert_in_graph(self, values: Symbol, turn: GraphTurn) -> Symbol:
        return values.take(self.columns)

    def describe(self) -> str:
        return "put the parts in the order of the space's keys"


@dataclass(frozen=True, eq=False)
class SwapParts(RowMap):
    """Puts each part of a Dict where RLlib put it in training, which was under another key."""

    name = "swap_parts"
    sources: Any
    """For a Dict, each place's (key, sources inside it). For a Tuple, those of each part."""

    def convert(self, values: Nest) -> Nest:
        return _swapped(values, self.sources)

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return self.convert(values)

    def describe(self) -> str:
        return "swap the parts into the order in which the env gave them to RLlib"


def _swapped(values: Nest, sources: Any) -> Nest:
    if sources is None:
        return values
    if isinstance(values, dict):
        return {place: _swapped(values[key], inner) for place, (key, inner) in sources.items()}
    if isinstance(values, tuple):
        return tuple(map(_swapped, values, sources))
    return nests.as_objects([[_swapped(item, sources) for item in row] for row in values])


@dataclass(frozen=True, eq=False)
class CountFromZero(RowMap):
    """For discrete parts that have a `start`, ahead of their one-hot form."""

    name = "count_from_zero"
    space: Space

    def convert(self, values: Nest) -> Nest:
        return nests.map_leaves(
            lambda leaf, part: leaf - part.start if hasattr(part, "start") else leaf,
            values,
            spaces.structure(self.space),
        )

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return self.convert(values)

    def describe(self) -> str:
        return "count each discrete part from its start"


@dataclass(frozen=True, eq=False)
class DropFractions(Transform):
    """Where RLlib cast to an integer type on the way to the network."""

    name = "drop_fractions"
    dtype: str
    first_step_only: bool = False

    @property
    def lookback(self) -> Lookback:
        return Lookback(step=self.first_step_only)

    def apply(self, turn: Turn) -> None:
        values = turn.observations
        whole = values.astype(self.dtype).astype(values.dtype)
        if self.first_step_only:
            assert turn.history is not None
            later = turn.history.step > 0
            whole[later] = values[later]
        turn.observations = whole

    def apply_in_graph(self, turn: GraphTurn) -> None:
        history: Any = turn.history
        values = turn.observations
        whole = values.astype(self.dtype).astype(values.dtype)
        turn.observations = (
            (history.step > 0).where(values, whole) if self.first_step_only else whole
        )

    def describe(self) -> str:
        return f"cast to {self.dtype}" + " at an episode's first step" * self.first_step_only


@dataclass(frozen=True, eq=False)
class CentreBytes(RowMap):
    """RLlib takes any part of exactly 128 numbers for an Atari's RAM."""

    name = "centre_bytes"
    columns: Array

    def convert(self, values: Array) -> Array:
        centred = values.astype(np.float32)
        centred[:, self.columns] = (centred[:, self.columns] - 128) / 128
        return centred

    def convert_in_graph(self, values: Symbol, turn: GraphTurn) -> Symbol:
        centres = np.zeros(values.shape, np.float32)
        centres[self.columns] = 128
        return (values.astype(np.float32) - centres) / centres.clip(min=1)

    def describe(self) -> str:
        return "map each part of 128 numbers from [0, 256] to [-1, 1], as Atari RAM"


@dataclass(frozen=True, eq=False)
class NormalizeAsFloat(Normalize):
    """The filter before Ray 1.10, which did not cast its result back to the observation's type."""

    name = "normalize_as_float"

    def convert(self, values: Array) -> Array:
        return super().convert(values.astype(np.float64)).astype(np.float32)

    def convert_in_graph(self, values: Symbol, turn: GraphTurn) -> Symbol:
        return super().convert_in_graph(values.astype(np.float64), turn).astype(np.float32)


@dataclass(frozen=True, eq=False)
class AsFloat(Transform):
    """Before Ray 2.38 the default RLModules cast their input themselves."""

    name = "as_float"

    def apply(self, turn: Turn) -> None:
        fed: Nest = turn.inputs.get(OBSERVATIONS, turn.observations)
        turn.inputs[OBSERVATIONS] = fed.astype(np.float32)

    apply_in_graph = apply

    def describe(self) -> str:
        return "cast to float32"


@dataclass(frozen=True, eq=False)
class FeedPreviousAction(Transform):
    """Before the first step the action counts as 0, whose one-hot form is not all zeros."""

    name = "feed_previous_action"
    space: Space

    @property
    def lookback(self) -> Lookback:
        return Lookback(actions=1)

    def apply(self, turn: Turn) -> None:
        if turn.history is None or turn.history.actions is None:
            previous = nests.map_leaves(
                lambda part: np.zeros((turn.size, *part.shape), part.dtype),
                spaces.structure(self.space),
            )
        else:
            previous = nests.map_leaves(lambda window: window[:, -1], turn.history.actions)
        turn.inputs[PREVIOUS_ACTION] = self._flatten.convert(previous)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        assert turn.history is not None
        previous = nests.map_leaves(lambda window: window.take(-1), turn.history.actions)
        turn.inputs[PREVIOUS_ACTION] = self._flatten.convert_in_graph(previous, turn)

    def describe(self) -> str:
        return "feed the previous action to the LSTM, starting from action 0"

    @cached_property
    def _flatten(self) -> Flatten:
        return Flatten(self.space)


def _clipped(rewards: Any, sign: bool, limit: float | None) -> Any:
    """An array or a Symbol, after RLlib's `clip_rewards`."""
    if sign:
        return rewards.apply("Sign") if isinstance(rewards, Symbol) else np.sign(rewards)
    return rewards.clip(-limit, limit) if limit else rewards


@dataclass(frozen=True, eq=False)
class FeedPreviousReward(Transform):
    name = "feed_previous_reward"
    sign: bool = False
    limit: float | None = None

    @property
    def lookback(self) -> Lookback:
        return Lookback(rewards=1)

    def apply(self, turn: Turn) -> None:
        past = turn.history.rewards if turn.history else None
        rewards = np.zeros((turn.size, 1)) if past is None else past[:, -1:]
        turn.inputs[PREVIOUS_REWARD] = _clipped(rewards, self.sign, self.limit).astype(np.float32)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        history: Any = turn.history
        rewards = _clipped(history.rewards.part(-1), self.sign, self.limit)
        turn.inputs[PREVIOUS_REWARD] = rewards.astype(np.float32)

    def describe(self) -> str:
        clipped = f", clipped to ±{self.limit:g}," if self.limit else ""
        what = "the previous reward's sign" if self.sign else f"the previous reward{clipped}"
        return f"feed {what} to the LSTM"


@dataclass(frozen=True, eq=False)
class FeedPast(Transform):
    """A model's view requirement: one input, made of the steps that lie `ages` back.

    Before the start, observations repeat the first one, and actions and rewards are 0.
    """

    name = "feed_past"
    key: str
    source: str
    """`obs`, `actions` or `rewards`."""
    ages: tuple[int, ...]
    blank: Array
    """Zeros, with the type and shape that the input has for one episode."""
    sign: bool = False
    limit: float | None = None

    @property
    def lookback(self) -> Lookback:
        field = "observations" if self.source == OBSERVATIONS else self.source
        return Lookback(**{field: max(self.ages)})  # type: ignore[arg-type]

    def apply(self, turn: Turn) -> None:
        values, ages = self._window(turn), np.array(self.ages)
        if values is None:
            turn.inputs[self.key] = np.repeat(self.blank[None], turn.size, axis=0)
            return
        if self.source == OBSERVATIONS:
            ages = np.minimum(ages, turn.history.step[:, None] if turn.history else 0) + 1
        values = _clipped(values[np.arange(turn.size)[:, None], -ages], self.sign, self.limit)
        turn.inputs[self.key] = values.reshape(-1, *self.blank.shape).astype(self.blank.dtype)

    def apply_in_graph(self, turn: GraphTurn) -> None:
        history: Any = turn.history
        ages = np.array(self.ages)
        if self.source == OBSERVATIONS:
            window = turn.observations.reshape(1, turn.observations.size)
            if past := history.observations:
                window = join([past.reshape(past.shape[0], window.size), window])
            is_first = history.step.equals(np.arange(window.shape[0])[::-1, None])
            first = is_first.where(window, 0).reduce("ReduceSum")
            values = (history.step >= ages[:, None]).where(window.take(-1 - ages), first)
        elif (windows := getattr(history, self.source)) is None:
            values = turn.rows_of(self.blank)
        else:
            leaves = nests.leaves(windows)
            steps = leaves[0].shape[0]
            values = join([it.reshape(steps, it.size // steps) for it in leaves], 1).take(-ages)
        values = _clipped(values, self.sign, self.limit)
        turn.inputs[self.key] = values.reshape(*self.blank.shape).astype(self.blank.dtype)

    def _window(self, turn: Turn) -> Array | None:
        history = turn.history or History(np.zeros(turn.size))
        if self.source == "rewards":
            return history.rewards
        if self.source == OBSERVATIONS:
            past = [] if history.observations is None else [history.observations]
            return np.concatenate([*past, turn.observations[:, None]], axis=1)
        if history.actions is None:
            return None
        leaves = nests.leaves(history.actions)
        return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=2)

    def describe(self) -> str:
        return f"feed the {self.source} of up to {max(self.ages)} step(s) ago as {self.key}"


@dataclass(frozen=True, eq=False)
class UnsquashThenClip(RowMap):
    """Unlike `Unsquash` alone, it also clips a Box that is bounded on one side only."""

    name = "unsquash_then_clip"
    on_actions = True
    space: Space

    @property
    def unsquashes_to(self) -> Space:
        return self.space

    def convert(self, values: Nest) -> Nest:
        return Clip(self.space).convert(Unsquash(self.space).convert(values))

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return self.convert(values)

    def describe(self) -> str:
        return "unsquash actions from [-1, 1] to their bounds, then clip all to their bounds"


@dataclass(frozen=True, eq=False)
class ClipThenUnsquash(RowMap):
    """Before Ray 1.5 an env wrapper unsquashed, after the sampler had clipped."""

    name = "clip_then_unsquash"
    on_actions = True
    space: Space

    @property
    def unsquashes_to(self) -> Space:
        return self.space

    def convert(self, values: Nest) -> Nest:
        return Unsquash(self.space).convert(Clip(self.space).convert(values))

    def convert_in_graph(self, values: Nest, turn: GraphTurn) -> Nest:
        return self.convert(values)

    def describe(self) -> str:
        return "clip actions to their bounds, then unsquash them from [-1, 1] to those bounds"
