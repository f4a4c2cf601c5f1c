"""What a finished job reports: in `summary.json`, as `--json`, over HTTP and to Python.

A field that is not required is there only if the job asked for what it holds.
"""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

Word = Literal["pass", "fail", "inconclusive"]


class Conditions(TypedDict):
    """Only what was played under the same conditions is compared."""

    scenario: NotRequired[str]
    opponent: NotRequired[str]


class InfoResult(TypedDict):
    mean: float | None
    confidence_interval: list[float] | None
    reduction: str
    episodes: int
    """How many have a value."""


class InfoDifference(TypedDict):
    difference: float | None
    confidence_interval: list[float] | None
    significant: bool


class Result(Conditions):
    """One policy's score. Lists are in episode order."""

    policy: str
    source: str
    version: str
    episodes: int
    explore: bool
    mean_return: float
    confidence_interval: list[float] | None
    interquartile_mean: float
    std_return: float | None
    min_return: float
    max_return: float
    percentiles: dict[str, float]
    mean_length: float
    steps: int
    truncated_share: float
    capped_episodes: int
    best_seeds: list[int]
    worst_seeds: list[int]
    returns: list[float]
    lengths: list[int]
    mean_agent_returns: dict[str, float] | None
    agent_returns: dict[str, list[float | None]] | None
    checked: NotRequired[Literal["episodes", "actions"] | None]
    """What agreed with RLlib's own sampler. Only the summaries of earlier releases lack it."""
    checked_reason: NotRequired[str | None]
    """Why it is not `episodes`, or what that comparison left out."""
    info: NotRequired[dict[str, InfoResult]]
    mean_opponent_return: NotRequired[float]
    win_rate: NotRequired[float]
    draw_rate: NotRequired[float]
    interventions: NotRequired[dict[str, float]]


class Comparison(Conditions):
    """`policy`, which has the higher mean, against `baseline`."""

    policy: str
    baseline: str
    paired: bool
    difference: float
    confidence_interval: list[float] | None
    confidence: float
    probability_of_improvement: float
    significant: bool
    info: NotRequired[dict[str, InfoDifference]]


class LimitVerdict(TypedDict):
    """Whether the mean of `measure` for each episode keeps `limit`."""

    limit: str
    measure: str
    verdict: Word
    reason: str
    mean: float | None
    confidence_interval: list[float] | None
    episodes: int


class Verdict(TypedDict):
    """Whether `policy` is at most `max_regression` worse than `baseline`, and keeps its limits."""

    policy: str
    baseline: str | None
    """None where only limits are judged. There is then no `difference`."""
    scenario: str | None
    opponent: NotRequired[str]
    verdict: Word
    difference: float | None
    confidence_interval: list[float] | None
    max_regression: float
    paired: bool
    episodes_needed: int | None
    limits: NotRequired[list[LimitVerdict]]


class Overall(TypedDict):
    """One policy's score over all the scenarios, each of which counts the same."""

    policy: str
    mean_return: float
    confidence_interval: list[float] | None
    best_in: list[str]
    """The scenarios in which no other has a higher mean return."""
    behind: InfoDifference | None
    """How far it is below the best policy, for which this is None."""


class CrossPlay(TypedDict):
    """A row's policy plays the env's first agent, and a column's plays the others."""

    scenario: str | None
    policies: list[str]
    mean_returns: list[list[float]]
    mean_opponent_returns: list[list[float]]
    win_rates: list[list[float]]
    draw_rates: list[list[float]]


class Summary(TypedDict):
    results: list[Result]
    comparisons: list[Comparison]
    notes: list[str]
    env: str
    seed: int
    max_steps: int
    repeatable: bool
    uri: str | None
    dataset: str | None
    overall: NotRequired[list[Overall]]
    worst_scenarios: NotRequired[dict[str, str]]
    cross_play: NotRequired[list[CrossPlay]]
    verdicts: NotRequired[list[Verdict]]
