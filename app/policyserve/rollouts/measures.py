"""The user's own measures: numbers in each step's `info`, boiled down to one an episode."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from policyserve.errors import InputError
from policyserve.nests import Array
from policyserve.wire.observations import describe_value

REDUCTIONS = ("sum", "mean", "last", "max")

_ABSENT = object()
_MOST_LISTED = 60
_MOST_MEASURES = 32


class Measure(NamedTuple):
    name: str
    """Its key, unless an earlier measure has that name."""
    key: str
    reduction: str


def read_measures(given: Any, limited: Sequence[str] = ()) -> list[Measure]:
    """From `KEY[:REDUCTION]`, a list of those, or a dict of reductions by key.

    `limited` are those that limits name, which are measured whether or not they are given.
    """
    if isinstance(given, Mapping):
        given = [f"{key}:{reduction}" for key, reduction in given.items()]
    texts = [given] if isinstance(given, str) else [] if given is None else given
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise InputError(f"info: expected a list of keys, received {describe_value(given)}.")
    if len(texts) > _MOST_MEASURES:
        raise InputError(f"info: expected up to {_MOST_MEASURES} keys, received {len(texts)}.")
    measures: dict[tuple[str, str], Measure] = {}
    for place, text in enumerate([*texts, *limited]):
        if place >= len(texts) and measure_named(text, measures.values()):
            continue
        key, reduction = text.rsplit(":", 1) if ":" in text else (text, "sum")
        if not (key and key.isprintable() and reduction in REDUCTIONS):
            option = "info" if place < len(texts) else "--limit"
            raise InputError(
                f"{option}: expected KEY or KEY:{'|'.join(REDUCTIONS)}, received {text!r:.200}."
            )
        name = f"{key}:{reduction}" if any(key == k for k, _ in measures) else key
        measures.setdefault((key, reduction), Measure(name, key, reduction))
    return list(measures.values())


def measure_named(text: str, measures: Iterable[Measure]) -> Measure | None:
    """By its name, or as `KEY:REDUCTION`."""
    return next((it for it in measures if text in (it.name, f"{it.key}:{it.reduction}")), None)


class InfoKeys:
    """The keys that a job's first episodes gave, and those of its measures that they did not."""

    def __init__(self, measures: Sequence[Measure]) -> None:
        self.missing = {measure.key for measure in measures}
        self.seen: set[str] = set()
        self.episodes = 0

    def check_found(self) -> None:
        if self.missing:
            listed = sorted(self.seen)[:_MOST_LISTED]
            found = f"The keys that appeared are {listed}" if listed else "Every info was empty"
            raise InputError(
                f"The measure {', '.join(sorted(self.missing))} never appears: no step's info had "
                f"that key, in the first {self.episodes} episodes. {found}. If it marks a "
                "rare event, have the env give it at every step, as 0 when nothing happened."
            )


@dataclass(slots=True)
class _Running:
    total: float = 0.0
    count: int = 0
    last: float = 0.0
    most: float = -math.inf


class Tally:
    """For episodes played side by side, which it tells apart by their seeds."""

    def __init__(
        self,
        measures: Sequence[Measure],
        counts: Callable[[Any], bool] | None,
        seen: InfoKeys | None = None,
    ) -> None:
        """`counts` says which agents' infos count; it is None where the env has one agent."""
        self._measures, self._counts, self._seen = measures, counts, seen
        self._keys = list(dict.fromkeys(measure.key for measure in measures))
        self._running: dict[tuple[int, str], dict[Any, _Running]] = defaultdict(dict)

    def add(self, infos: Sequence[Any], seeds: Array, steps: Array) -> None:
        for info, seed, step in zip(infos, seeds.tolist(), steps.tolist(), strict=True):
            for owner, part in self._parts(info):
                if self._seen is not None and self._seen.missing:
                    self._seen.seen.update(_keys_of(part))
                for key in self._keys:
                    if (value := _look_up(part, key)) is not _ABSENT:
                        number = _number(value, key, seed, step)
                        it = self._running[seed, key].setdefault(owner, _Running())
                        it.total, it.count = it.total + number, it.count + 1
                        it.last, it.most = number, max(it.most, number)

    def take(self, seed: int) -> dict[str, float | None]:
        """Of an episode that has ended. None for a key that it never gave."""
        found = {key: list(self._running.pop((seed, key), {}).values()) for key in self._keys}
        if self._seen is not None:
            self._seen.missing -= {key for key in found if found[key]}
        return {m.name: _reduce(m.reduction, found[m.key]) for m in self._measures}

    def _parts(self, info: Any) -> Iterator[tuple[Any, Mapping[Any, Any]]]:
        if not isinstance(info, Mapping):
            return
        if self._counts is None:
            yield None, info
            return
        # Beside each agent's own, RLlib has `__common__`, and some envs put plain values here.
        yield None, {key: value for key, value in info.items() if not isinstance(value, Mapping)}
        for agent, part in info.items():
            if isinstance(part, Mapping) and (agent == "__common__" or self._counts(agent)):
                yield agent, part


def _reduce(reduction: str, agents: list[_Running]) -> float | None:
    if not agents:
        return None
    if reduction == "last":
        return sum(it.last for it in agents) / len(agents)
    if reduction == "max":
        return max(it.most for it in agents)
    total = sum(it.total for it in agents)
    return total if reduction == "sum" else total / sum(it.count for it in agents)


def _look_up(info: Any, key: str) -> Any:
    """`a.b` is the key of that name, or else `b` in the dict under `a`."""
    if key in info:
        return info[key]
    head, dot, rest = key.partition(".")
    return _look_up(info[head], rest) if dot and isinstance(info.get(head), Mapping) else _ABSENT


def _keys_of(info: Mapping[Any, Any], depth: int = 3) -> Iterator[str]:
    for key, value in info.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{key}.{inner}" for inner in _keys_of(value, depth - 1))
        else:
            yield str(key)


def _number(value: Any, key: str, seed: int, step: int) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        plain = value if isinstance(value, int | float) else np.asarray(value).item()
        if math.isfinite(plain):
            return float(plain)
    raise InputError(
        f"--info {key}: expected a finite number, received {describe_value(value)} in the episode "
        f"with seed {seed}, at step {step}."
    )
