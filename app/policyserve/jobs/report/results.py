"""What a finished job reports: in `summary.json`, as `--json`, over HTTP and to Python."""

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


class Result(TypedDict):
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


class Comparison(TypedDict):
    """`policy`, which has the higher mean, against `baseline`."""

    policy: str
    baseline: str
    paired: bool
    difference: float
    confidence_interval: list[float] | None
    confidence: float
    probability_of_improvement: float
    significant: bool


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
