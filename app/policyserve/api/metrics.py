"""The `policyserve_*` metrics. A replica adds up plain numbers, which are exported now and then."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

Series = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name and its labels."""
Samples = dict[Series, float]

_SAMPLES_A_TURN = 250  # about a millisecond's work


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kind: str
    help: str
    bounds: tuple[float, ...] = ()


FAMILIES: dict[str, Family] = {}
"""By the name of each of their samples."""


def _define(name: str, kind: str, help: str, bounds: tuple[float, ...] = ()) -> Family:
    family = Family(f"policyserve_{name}", kind, help, bounds)
    for suffix in ("_bucket", "_sum", "_count") if bounds else ("",):
        FAMILIES[family.name + suffix] = family
    return family


_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_ROWS = tuple(2**power for power in range(13))

REQUESTS = _define("requests_total", "counter", "Action requests, by `ok` or the error's code.")
LATENCY = _define("request_seconds", "histogram", "An action request in its replica.", _SECONDS)
QUEUE_WAIT = _define("queue_wait_seconds", "histogram", "A request's wait for a batch.", _SECONDS)
FORWARD = _define("forward_seconds", "histogram", "One batch through the policy.", _SECONDS)
BATCH_SIZE = _define("batch_size", "histogram", "Observations in one batch.", _ROWS)
OBSERVATIONS = _define("observations_total", "counter", "Observations that were acted on.")
OUT_OF_RANGE = _define(
    "observations_out_of_range_total", "counter", "Those outside the training range."
)
WRONG_AGENT = _define(
    "wrong_agent_total", "counter", "Observations of an agent that another module plays."
)
INTERVENTIONS = _define(
    "guard_interventions_total", "counter", "Actions that a guard changed, by its kind."
)
REPLICAS = _define("policy_replicas", "gauge", "Running replicas of each version.")
READY = _define("policy_ready", "gauge", "Whether the policy can answer.")
UPDATE_FAILED = _define("policy_update_failed", "gauge", "Whether its last deployment failed.")
LOG_WRITTEN = _define("log_written_total", "counter", "Rows of the decision log that were stored.")
LOG_DROPPED = _define("log_dropped_total", "counter", "Those that it had no room for, or gave up.")
LOG_QUEUE = _define("log_queue_bytes", "gauge", "What the decision log holds in memory.")
LOG_LIMIT = _define("log_queue_limit_bytes", "gauge", "The most that it may hold.")
JOB_BACKLOG = _define("job_backlog_shards", "gauge", "Shards of unfinished jobs yet to be played.")
JOB_STEPS = _define("job_steps_total", "counter", "Env steps that jobs have played.")
JOB_BYTES = _define("job_bytes_total", "counter", "Bytes that jobs have written.")

WATCHED_OUTCOMES = (
    "ok",
    "unavailable",
    "action_failed",
    "internal_error",
    "state_version_mismatch",
)
"""The outcomes of requests that the alert rules read."""


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Meter:
    """One replica's numbers since it started. Use it from the event loop only."""

    def __init__(self, **labels: str) -> None:
        self._labels = labels
        self._values: defaultdict[Series, float] = defaultdict(float)
        self._histograms: dict[str, Histogram] = {}

    def count(self, family: Family, amount: float = 1, **labels: str) -> None:
        self._values[family.name, tuple(labels.items())] += amount

    def set(self, family: Family, value: float, **labels: str) -> None:
        self._values[family.name, tuple(labels.items())] = value

    def clear(self, family: Family) -> None:
        for series in [series for series in self._values if series[0] == family.name]:
            del self._values[series]

    def histogram(self, family: Family) -> Histogram:
        return self._histograms.setdefault(family.name, Histogram(family.bounds))

    def samples(self) -> Samples:
        own = tuple(self._labels.items())
        samples = {(name, own + labels): value for (name, labels), value in self._values.items()}
        for name, histogram in self._histograms.items():
            edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            for edge, count in zip(edges, accumulate(histogram.counts), strict=True):
                samples[f"{name}_bucket", (*own, ("le", edge))] = count
            samples[f"{name}_sum", own] = histogram.sum
            samples[f"{name}_count", own] = sum(histogram.counts)
        return samples


async def render(samples: Iterable[tuple[Series, float]]) -> str:
    """Prometheus's text format. Actions are answered meanwhile, so give the samples lazily."""
    families: defaultdict[Family, list[str]] = defaultdict(list)
    for count, ((name, labels), value) in enumerate(samples, 1):
        pairs = ",".join([f'{label}="{_escaped(text)}"' for label, text in sorted(labels)])
        series = f"{name}{{{pairs}}}" if pairs else name
        families[FAMILIES[name]].append(f"{series} {float(value)}\n")
        if count % _SAMPLES_A_TURN == 0:
            await asyncio.sleep(0)
    return "".join(
        f"# HELP {it.name} {it.help}\n# TYPE {it.name} {it.kind}\n{''.join(lines)}"
        for it, lines in families.items()
    )


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
