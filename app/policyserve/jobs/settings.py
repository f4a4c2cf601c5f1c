"""What a job is to do with its policies, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from policyserve.errors import InputError
from policyserve.jobs.spec import MOST_SCENARIOS, Format
from policyserve.process.installs import has
from policyserve.rollouts.measures import Measure
from policyserve.wire.observations import describe_value

DEFAULT_STEP_TIMEOUT_S = 30.0

_LONGEST_NAME = 64


@dataclass(frozen=True)
class Gate:
    """No part of a job's identity, so that finished episodes can be judged by another."""

    baseline: str
    max_regression: float

    @classmethod
    def of(cls, baseline: Any, max_regression: Any) -> "Gate | None":
        if baseline is None:
            if max_regression is not None:
                raise InputError("--max-regression needs --baseline, the name of one source.")
            return None
        margin = 0.0 if max_regression is None else max_regression
        is_number = isinstance(margin, int | float | np.number) and not isinstance(margin, bool)
        if not (is_number and math.isfinite(margin) and margin >= 0):
            raise InputError(
                "--max-regression: expected how far the mean return may fall, as a number from "
                f"0, received {describe_value(margin)}."
            )
        return cls(baseline, float(margin))

    def check_among(self, names: Sequence[str]) -> None:
        if self.baseline not in names:
            raise InputError(
                f"--baseline: expected one of the names {list(names)}, received "
                f"{self.baseline!r:.200}."
            )
        if len(names) < 2:
            raise InputError(f"--baseline {self.baseline}: there is no other source to judge.")


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    episodes: int
    seed: int = 0
    max_steps: int | None = None
    explore: bool = False
    record: Format | None = None
    envs_per_worker: int | None = None
    step_timeout_s: float = DEFAULT_STEP_TIMEOUT_S
    scenarios: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each lays over the env's config."""
    measures: Sequence[Measure] = ()
    cross_play: bool = False
    gate: Gate | None = None
    check: bool = True

    def __post_init__(self) -> None:
        check_whole("episodes", self.episodes, 1, 10**9)
        check_whole("seed", self.seed, 0, 2**63 - 1 - self.episodes)
        for name in ("max_steps", "envs_per_worker"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), 1, 2**62)
        for name in ("explore", "cross_play", "check"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name}: expected a bool, received {describe_value(value)}.")
        if not (isinstance(self.step_timeout_s, int | float) and self.step_timeout_s >= 0):
            received = describe_value(self.step_timeout_s)
            raise InputError(f"step_timeout: expected seconds, or 0 for none, received {received}.")
        if self.record not in (None, *get_args(Format)):
            raise InputError(
                f"format: expected one of {get_args(Format)}, received {self.record!r}."
            )
        _check_scenarios(self.scenarios)
        if self.record == "minari":
            if not has("minari"):
                raise InputError("The minari format needs Minari: pip install minari.")
            if len(self.scenarios) > 1:
                raise InputError("A Minari dataset holds one scenario. Record each by itself.")

    def check_sources(self, names: Sequence[str], opponents: bool) -> None:
        """What can be told from their names, before any is loaded."""
        if self.record and len(names) != 1:
            raise InputError(f"record: expected one policy, received {len(names)}.")
        if self.cross_play and opponents:
            raise InputError("--cross-play gives every side to the sources. Leave out --opponent.")
        if self.cross_play and len(names) < 2:
            raise InputError("--cross-play needs at least two sources.")
        if self.gate:
            self.gate.check_among(names)


def check_whole(name: str, value: Any, least: int, most: int) -> None:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        raise InputError(
            f"{name}: expected a whole number from {least} to {most}, received "
            f"{describe_value(value)}."
        )


def _check_scenarios(scenarios: Any) -> None:
    if not isinstance(scenarios, Mapping) or len(scenarios) > MOST_SCENARIOS:
        raise InputError(
            f"scenarios: expected a dict of up to {MOST_SCENARIOS} configs by name, received "
            f"{describe_value(scenarios)}."
        )
    for name, config in scenarios.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise InputError(
                f"scenarios: expected a name of 1 to {_LONGEST_NAME} printable characters, "
                f"received {describe_value(name)}."
            )
        if not isinstance(config, Mapping):
            raise InputError(
                f"The scenario {name!r}: expected a dict to lay over the env's config, received "
                f"{describe_value(config)}."
            )
