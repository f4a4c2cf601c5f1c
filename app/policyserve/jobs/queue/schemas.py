"""A job as an HTTP caller asks for it and sees it, and as the server files it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator

from policyserve.jobs.report.results import Comparison, CrossPlay, Overall, Result, Verdict
from policyserve.jobs.settings import MOST_SCENARIOS, JobSettings, read_settings
from policyserve.jobs.spec import FORMAT_VERSION, Stored
from policyserve.wire.job_options import REQUIRED, SERVED_OPTIONS, Format, Option

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_PER_EPISODE = {"returns", "lengths", "agent_returns"}


Name = Annotated[str, Field(max_length=256)]


_NARROWED: dict[str, Any] = {
    "scenarios": (
        list[Name] | dict[Name, dict[Name, Any]],
        Field(
            [],
            max_length=MOST_SCENARIOS,
            description="Names that the operator configured, or configs of numbers and booleans "
            "by name. Each is laid over the env's config.",
        ),
    ),
    "info": (list[Name], Field([], description="`KEY[:sum|mean|last|max]` of each step's info.")),
    "limits": (list[Name], Field([], description="Such as `violations<=0.1`, on a key of info.")),
    "opponents": (dict[Name, Name], Field({}, max_length=32, description="Policies by agent ID.")),
}
"""Options for which Python takes more than an HTTP caller may give."""


def _field(option: Option) -> Any:
    limits: dict[str, Any] = {}
    if option.within:
        limits = {"ge": option.within[0], "le": option.most_served or option.within[1]}
    elif option.type == float | None:
        limits = {"ge": 0, "allow_inf_nan": False}
    elif option.type == str | None:
        limits = {"max_length": 256}
    default = ... if option.default is REQUIRED else option.default
    return option.type, Field(default, description=f"{option.help}.", **limits)


_Options: Any = create_model(
    "Options", **{name: _NARROWED.get(name) or _field(it) for name, it in SERVED_OPTIONS.items()}
)


class JobRequest(_Options):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    policies: list[Name] = Field(
        min_length=1,
        max_length=32,
        description="IDs of served policies, names of the operator's baselines, or `random`. All "
        "play the same seeds.",
    )
    env: Name | None = Field(
        None, description="A name that the operator configured. Default: the checkpoint's own env."
    )
    record: Format | None = Field(None, description="Also keep one policy's steps in this format.")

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

    format_version: int = FORMAT_VERSION
    created: str
    request: JobRequest
    sources: list[ServedSource | str]
    """A string is a baseline's."""
    env: str | None
    """What the operator's name for it stands for."""
    python: str | None = None
    """The operator's interpreter, if the env runs in one."""
    scenarios: dict[str, dict[str, Any]] = Field({})
    opponents: dict[str, ServedSource | str] = Field({})

    def settings(self) -> JobSettings:
        return read_settings(dict(self.request) | {"scenarios": self.scenarios})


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


_IF_ASKED: Any = Field(None, exclude_if=lambda value: value is None)


class Conclusions(BaseModel):
    """Each is there only if the request asked for it."""

    overall: list[Overall] | None = _IF_ASKED
    worst_scenarios: dict[str, str] | None = _IF_ASKED
    cross_play: list[CrossPlay] | None = _IF_ASKED
    verdicts: list[Verdict] | None = _IF_ASKED


class JobResults(Conclusions):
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
