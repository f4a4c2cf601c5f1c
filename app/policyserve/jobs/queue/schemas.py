"""A job as an HTTP caller asks for it and sees it, and as the server files it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from policyserve.jobs.report.results import Comparison, CrossPlay, Result, Verdict
from policyserve.jobs.settings import Gate, JobSettings
from policyserve.jobs.spec import MOST_SCENARIOS, Format, Stored, optional
from policyserve.rollouts.measures import read_measures

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

MOST_EPISODES = 1_000_000

_PER_EPISODE = {"returns", "lengths", "agent_returns"}


Name = Annotated[str, Field(max_length=256)]


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    policies: list[Name] = Field(
        min_length=1,
        max_length=32,
        description="IDs of served policies, names of the operator's baselines, or `random`. All "
        "play the same seeds.",
    )
    episodes: int = Field(ge=1, le=MOST_EPISODES, description="For each policy.")
    seed: int = Field(0, ge=0, le=2**53, description="Episode `i` starts from `seed + i`.")
    env: str | None = Field(
        None,
        max_length=256,
        description="A name that the operator configured. Default: the checkpoint's own env.",
    )
    max_steps: int | None = Field(
        None, ge=1, le=10_000_000, description="Default: the env's own limit, or 10,000."
    )
    explore: bool = Field(False, description="Sample actions as in training.")
    record: Format | None = Field(None, description="Also keep one policy's steps in this format.")
    scenarios: list[Name] | dict[Name, dict[Name, Any]] = optional(
        [],
        max_length=MOST_SCENARIOS,
        description="Names that the operator configured, or configs of numbers and booleans by "
        "name. Each is laid over the env's config.",
    )
    info: list[Name] = optional([], description="`KEY[:sum|mean|last|max]` of each step's info.")
    opponents: dict[Name, Name] = optional({}, max_length=32, description="Policies by agent ID.")
    cross_play: bool = optional(False, description="Play each policy against each.")
    baseline: Name | None = optional(None, description="Judge the other policies against this one.")
    max_regression: float | None = optional(
        None, ge=0, allow_inf_nan=False, description="How far below it a mean return may be."
    )
    check: bool = optional(
        True, description="Compare each checkpoint's first episodes with RLlib's own sampler's."
    )

    @property
    def matches(self) -> int:
        """How many times `episodes` are played."""
        count = len(self.policies)
        return count * (count if self.cross_play else 1) * max(len(self.scenarios), 1)


class ServedSource(Stored):
    """Where a served policy came from, and the version that was being served."""

    location: str
    module_id: str | None
    """None where all the modules of a multi-agent checkpoint are served together."""
    options: dict[str, Any]
    version: str


class PinnedRequest(Stored):
    """`request.json`. It stands for the job until a worker has probed the env and made a spec."""

    created: str
    request: JobRequest
    sources: list[ServedSource | str]
    """A string is a baseline's."""
    env: str | None
    """What the operator's name for it stands for."""
    scenarios: dict[str, dict[str, Any]] = optional({})
    opponents: dict[str, ServedSource | str] = optional({})

    def settings(self) -> JobSettings:
        request = self.request
        return JobSettings(
            episodes=request.episodes,
            seed=request.seed,
            max_steps=request.max_steps,
            explore=request.explore,
            record=request.record,
            scenarios=self.scenarios,
            measures=read_measures(request.info),
            cross_play=request.cross_play,
            gate=Gate.of(request.baseline, request.max_regression),
            check=request.check,
        )


class Progress(BaseModel):
    episodes_done: int
    episodes: int = Field(description="Of all the policies and scenarios together.")


class Failure(BaseModel):
    code: str
    detail: str

    @field_validator("detail", mode="before")
    @classmethod
    def _as_utf8(cls, text: Any) -> Any:
        """An env's error may quote a file name that is not UTF-8, which no answer can carry."""
        return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text


class Conclusions(BaseModel):
    """Each is there only if the request asked for it."""

    worst_scenarios: dict[str, str] | None = optional(None)
    cross_play: list[CrossPlay] | None = optional(None)
    verdicts: list[Verdict] | None = optional(None)


class Outcome(Conclusions):
    """What a job shows of its `summary.json`."""

    model_config = ConfigDict(allow_inf_nan=False)

    results: list[Result]
    comparisons: list[Comparison]
    notes: list[str]

    def brief(self) -> dict[str, Any]:
        return self.model_dump(exclude={"results": {"__all__": _PER_EPISODE}})


class JobFacts(Conclusions):
    id: str
    status: Status
    created: str
    request: JobRequest
    progress: Progress
    uri: str = Field(description="The job's folder.")
    error: Failure | None = None
    comparisons: list[Comparison] | None = None
    notes: list[str] | None = None
    dataset: str | None = None


class Job(JobFacts):
    results: list[Result] | None = None


class BriefJob(JobFacts):
    results: list[dict[str, Any]] | None = Field(
        None, description="Without `returns`, `lengths` and `agent_returns`."
    )
