"""What a job is to do with its policies, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

import numpy as np

from policyserve.errors import InputError
from policyserve.jobs.limits import Limit, read_limits
from policyserve.process.installs import has
from policyserve.rollouts.measures import Measure, read_measures
from policyserve.wire.job_options import OPTIONS, Format, LocalOptions
from policyserve.wire.observations import describe_value

MOST_SCENARIOS = 64

_LONGEST_NAME = 64


@dataclass(frozen=True)
class Gate:
    """No part of a job's identity, so that finished episodes can be judged by another."""

    baseline: str | None
    max_regression: float
    limits: tuple[Limit, ...]

    @classmethod
    def of(cls, baseline: Any, max_regression: Any, limits: tuple[Limit, ...]) -> "Gate | None":
        if baseline is None:
            if max_regression is not None:
                raise InputError("--max-regression needs --baseline, the name of one source.")
            return cls(None, 0.0, limits) if limits else None
        margin = 0.0 if max_regression is None else max_regression
        is_number = isinstance(margin, int | float | np.number) and not isinstance(margin, bool)
        if not (is_number and math.isfinite(margin) and margin >= 0):
            raise InputError(
                "--max-regression: expected how far the mean return may fall, as a number from "
                f"0, received {describe_value(margin)}."
            )
        return cls(baseline, float(margin), limits)

    def check_among(self, names: Sequence[str]) -> None:
        if self.baseline is None:
            return
        if self.baseline not in names:
            raise InputError(
                f"--baseline: expected one of the names {list(names)}, received "
                f"{self.baseline!r:.200}."
            )
        if len(names) < 2:
            raise InputError(f"--baseline {self.baseline}: there is no other source to judge.")


class JobSettings(LocalOptions):
    """Every option, and what is read from them."""

    record: Format | None
    configs: Mapping[str, Mapping[str, Any]]
    """What each scenario lays over the env's config."""
    measures: list[Measure]
    gate: Gate | None


def read_settings(given: Mapping[str, Any]) -> JobSettings:
    """What is not given takes its default."""
    settings = {name: given.get(name, option.default) for name, option in OPTIONS.items()}
    for name, option in OPTIONS.items():
        value = settings[name]
        if option.within and not (value is None and option.default is None):
            least, most = option.within
            # The last episode's seed must fit too.
            check_whole(name, value, least, most - (settings["episodes"] if name == "seed" else 0))
        if option.type is bool and not isinstance(value, bool):
            raise InputError(f"{name}: expected a bool, received {describe_value(value)}.")
    if not (isinstance(timeout := settings["step_timeout"], int | float) and timeout >= 0):
        received = describe_value(timeout)
        raise InputError(f"step_timeout: expected seconds, or 0 for none, received {received}.")
    if (record := given.get("record")) not in (None, *get_args(Format)):
        raise InputError(f"format: expected one of {get_args(Format)}, received {record!r}.")
    _check_scenarios(scenarios := {} if settings["scenarios"] is None else settings["scenarios"])
    if record == "minari":
        if not has("minari"):
            raise InputError("The minari format needs Minari: pip install minari.")
        if len(scenarios) > 1:
            raise InputError("A Minari dataset holds one scenario. Record each by itself.")
    limits = read_limits(settings["limits"])
    settings |= {
        "record": record,
        "configs": scenarios,
        "measures": read_measures(settings["info"], [it.measure for it in limits]),
        "gate": Gate.of(settings["baseline"], settings["max_regression"], limits),
        "opponents": None,  # settings go to workers, and a source as it was given may not pickle
    }
    return cast(JobSettings, settings)


def check_sources(settings: JobSettings, names: Sequence[str], opponents: bool) -> None:
    """What can be told from their names, before any is loaded."""
    if settings["record"] and len(names) != 1:
        raise InputError(f"record: expected one policy, received {len(names)}.")
    if settings["cross_play"] and opponents:
        raise InputError("--cross-play gives every side to the sources. Leave out --opponent.")
    if settings["cross_play"] and len(names) < 2:
        raise InputError("--cross-play needs at least two sources.")
    if gate := settings["gate"]:
        gate.check_among(names)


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
