"""A job's options, each declared once.

Python's keywords, the flags, the HTTP body, the client's `submit` and `spec.json` are all made from
these lines. They import nothing heavy, since `--help` reads them.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict, TypeVar, get_args

Function = TypeVar("Function", bound=Callable[..., Any])
Format = Literal["columns", "episodes", "minari"]

REQUIRED: Any = inspect.Parameter.empty
MOST_SERVED_EPISODES = 1_000_000


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    metavar: str | None = None
    """With `=` in it, the flag is repeated to build a dict."""
    within: tuple[int, int] | None = None
    """The range of a whole number."""
    most_served: int | None = None
    """The most that a server takes."""
    in_spec: bool = False
    """It decides the job's data, so a folder that holds another value is another job's."""
    flag: str | None = None
    """Where it does not follow from the name."""
    group: str = "playing"
    """The heading in `--help`."""
    compares: bool = False
    """It needs several sources, so only `evaluate` has the flag."""
    type: Any = None
    """Taken from the annotation."""


_CONDITIONS = "conditions and measures"
_GATE = "a gate, which exits with 1 unless all pass"


# fmt: off
class JobOptions(TypedDict, total=False):
    """What every job takes, here or on a server."""

    episodes: Annotated[int, Option(
        100, "How many each policy plays",
        "N", within=(1, 10**9), most_served=MOST_SERVED_EPISODES, in_spec=True)]
    seed: Annotated[int, Option(
        0, "Episode i starts from seed + i",
        "S", within=(0, 2**63 - 1), most_served=2**53, in_spec=True)]
    max_steps: Annotated[int | None, Option(
        None, "Cut episodes here (default: the env's own limit, or 10000)",
        "N", within=(1, 2**62), most_served=10_000_000, in_spec=True)]
    explore: Annotated[bool, Option(False, "Sample actions as in training", in_spec=True)]
    scenarios: Annotated[Mapping[str, Mapping[str, Any]] | Sequence[str] | None, Option(
        None, "Play with each named config laid over the env's",
        "NAME=JSON", flag="--scenario", group=_CONDITIONS)]
    info: Annotated[str | Sequence[str] | Mapping[str, str] | None, Option(
        None, "Measure these keys of each step's info (default: a key's sum in an episode)",
        "KEY[:sum|mean|last|max]", group=_CONDITIONS)]
    opponents: Annotated[Mapping[Any, Any] | None, Option(
        None, "Sources by the agent that each plays; a return is then that of the other agents",
        "AGENT=SOURCE", flag="--opponent", group=_CONDITIONS)]
    cross_play: Annotated[bool, Option(
        False, "Play each source against each", in_spec=True, compares=True)]
    baseline: Annotated[str | None, Option(
        None, "Judge every other source against this one", "NAME", group=_GATE, compares=True)]
    max_regression: Annotated[float | None, Option(
        None, "How far below the baseline's a mean return may be (default: 0)",
        "X", group=_GATE, compares=True)]
    limits: Annotated[str | Sequence[str] | None, Option(
        None, "Bound an episode's mean of a key of info, as in 'violations<=0.1' or 'charge>=5'",
        "LIMIT", flag="--limit", group=_GATE, compares=True)]
    check: Annotated[bool, Option(
        True, "Compare with RLlib's own sampler, which needs a simulator that can run twice")]


class LocalOptions(JobOptions, total=False):
    """With those that only a job in the caller's own process takes."""

    agents: Annotated[Mapping[Any, str] | None, Option(
        None, "Modules by the agent that each plays, in place of the checkpoint's mapping",
        "AGENT=MODULE", flag="--agent")]
    workers: Annotated[int, Option(
        1, "1 plays in this process; more play on Ray, at RAY_ADDRESS if it is set",
        "N", within=(1, 100_000))]
    device: Annotated[str, Option(
        "auto", "Where networks run: auto (CUDA if there is a GPU), cpu, cuda or cuda:N")]
    python: Annotated[str | None, Option(
        None, "Run the env in this interpreter, whose RLlib also opens and checks what it trained",
        "PATH")]
    envs_per_worker: Annotated[int | None, Option(
        None, "Most envs stepped side by side (default: up to 64, 4 for exec:, 1 with --python)",
        "N", within=(1, 2**62))]
    step_timeout: Annotated[float, Option(
        30, "Seconds until an env call counts as hung; 0 waits for ever", "SECONDS")]
    video: Annotated[bool, Option(False, "Put clips of the best and worst episodes in the report")]
# fmt: on


def _declared(options: type) -> dict[str, Option]:
    pairs = {name: get_args(hint) for name, hint in options.__annotations__.items()}
    return {name: replace(option, type=kind) for name, (kind, option) in pairs.items()}


OPTIONS = _declared(LocalOptions)
SERVED_OPTIONS = _declared(JobOptions) | {
    "episodes": replace(OPTIONS["episodes"], default=REQUIRED)
}
SPEC_OPTIONS = {name: option for name, option in OPTIONS.items() if option.in_spec}


def documenting(options: Mapping[str, Option]) -> Callable[[Function], Function]:
    """Make `help` and `inspect.signature` show each option."""

    def document(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        added = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=it.default, annotation=it.type)
            for name, it in options.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added, rest])  # type: ignore[attr-defined]
        lines = "".join(f"\n    {name}: {it.help}." for name, it in options.items())
        function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{lines}"
        return function

    return document
